// The passes, in pipeline order. Each file opens with its pass's contract.
#pragma once

#include "compiler/Compiler.h"
#include "dialect/tile/Tile.h"

namespace attnc {

mlir::LogicalResult canonicalize(attn::GraphOp graph, const LoweringOptions& options);
mlir::LogicalResult fuseAttention(attn::GraphOp graph, const LoweringOptions& options);
mlir::LogicalResult chooseSchedules(attn::GraphOp graph, const LoweringOptions& options);
mlir::LogicalResult tileAttention(attn::GraphOp graph, const LoweringOptions& options);
mlir::LogicalResult scheduleKernels(attn::GraphOp graph, const LoweringOptions& options);
mlir::LogicalResult assignSharedMemory(attn::GraphOp graph, const LoweringOptions& options);

/// Folds, merges equal ops and drops unused ones. It never changes control flow.
void simplify(attn::GraphOp graph);

} // namespace attnc
