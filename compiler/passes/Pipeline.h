// The passes in order, and how far along them a graph is.
#pragma once

#include "compiler/Compiler.h"
#include "dialect/tile/Tile.h"

namespace attnc {

/// One transformation of a graph. It reports what it refuses through the context's diagnostics.
struct Pass {
  llvm::StringLiteral name;
  llvm::StringLiteral summary;
  Stage result; ///< the stage that it works towards
  /// Whether a graph has yet to go through it.
  bool (*isDue)(attn::GraphOp graph);
  mlir::LogicalResult (*run)(attn::GraphOp graph, const LoweringOptions& options);
};

llvm::ArrayRef<Pass> pipeline();

Stage stageOf(attn::GraphOp graph);

} // namespace attnc
