// Lists of work, and the merging of its splits.
#pragma once

#include "compiler/interpreter/Scope.h"

namespace attnc::interpreter {

/// The rows after its first that a list says it has, as far as it can hold them.
std::int64_t lengthOfList(const Tensor& list);

void scheduleTiles(tile::SchedulerOp op, const Scope& scope);

/// Leaves out a tile whose splits didn't all fit in the buffers.
void merge(tile::MergeOp op, const Scope& scope);

} // namespace attnc::interpreter
