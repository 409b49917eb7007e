// The statements of a kernel, by kind of op.
#pragma once

#include "compiler/emit/Source.h"
#include "compiler/support/Tensors.h"

namespace attnc {

/// Any op in a kernel but a role or a terminator.
void emitOp(Source& out, mlir::Operation* op);
/// All of a block but its terminator.
void emitBlock(Source& out, mlir::Block& block);

/// A scalar op. An unnamed result with one use nearby becomes part of its user's expression.
void emitScalar(Source& out, mlir::Operation* op);
void emitTileOp(Source& out, mlir::Operation* op);
/// If `op` makes or goes through a gather, emits it and gives true.
bool emitLayoutOp(Source& out, mlir::Operation* op);
/// Likewise for an op on lists of work, on 8-bit operands, and on sums that many work items add to.
bool emitListOp(Source& out, mlir::Operation* op);
bool emitNarrowOp(Source& out, mlir::Operation* op);
bool emitSumOp(Source& out, mlir::Operation* op);
/// And for one that chooses keys.
bool emitSelectionOp(Source& out, mlir::Operation* op);

/// Writes `start`, a region as a lambda, and `end`.
void emitLambda(Source& out, const std::string& start, mlir::Block& body, const std::string& end);

/// The specializations of `Wgmma` that a graph's asynchronous matmuls need.
std::string wgmmaWrappers(attn::GraphOp graph);

/// What a kernel does first under programmatic dependent launch.
void emitStart(Source& out, mlir::Operation* launch, bool holds = false);

} // namespace attnc
