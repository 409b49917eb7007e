// A gradient's LSE, delta and the like are the same down a block's columns. Each is worked out
// once, ahead of its iteration, and passed on through shared memory.
#pragma once

#include "compiler/schedule/KernelParts.h"

namespace attnc {

/// The loop's maps over a block's columns that can be, all of one width.
llvm::SmallVector<tile::MapOp> rowStatisticsOf(const KernelParts& parts);

/// Puts those of one item and iteration, as KernelParts::at gives them, in an acquired slot.
void tabulate(Builder& b, const KernelParts& parts, llvm::ArrayRef<tile::MapOp> statistics,
              const mlir::IRMapping& at, Value port, Value slot);

} // namespace attnc
