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

/// Not a step of the pipeline: it makes another graph, which goes on from stage 2.
mlir::LogicalResult differentiate(attn::GraphOp graph, std::span<const std::string> inputs,
                                  bool deterministic);

/// Folds, merges equal ops and drops unused ones. It never changes control flow.
void simplify(attn::GraphOp graph);

/// Equal outputs of a fused graph are one value after `simplify`. This gives each its own.
void copyRepeatedOutputs(attn::GraphOp graph);

} // namespace attnc
