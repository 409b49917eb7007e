// The joining of KV splits, and of chunks of keys.
#pragma once

#include "compiler/interpreter/Scope.h"

namespace attnc::interpreter {

Array scaledRows(const Array& matrix, const Array& factors);

/// As tile.fold's `x`. `outer` needs no elements where all of `earlier` is 0.
Array folded(const Array& outer, const Array& earlier, const Array& input, const Array& own);

/// Leaves out an entry whose splits don't all lie in the buffers.
void merge(tile::MergeOp op, const Scope& scope);

} // namespace attnc::interpreter
