// Evaluates the tensors of stages 1 and 2: the reference that the later stages are checked against.
#pragma once

#include "compiler/interpreter/Scope.h"

namespace attnc::interpreter {

struct Output {
  mlir::Value value;
  const Tensor* target = nullptr;
};

/// Writes each value to its target, from the tensors and scalars that `scope` binds. It works on a
/// band of rows of one batch and head at a time, so attention takes memory linear in the length.
void evaluateTensors(attn::GraphOp graph, llvm::ArrayRef<Output> outputs, const Scope& scope);

/// Evaluates the rows that a scatter keeps, and writes them to their places in `target`.
void evaluateScatter(attn::ScatterOp op, const Tensor& target, const Scope& scope);

/// Adds up a scatter-add's terms, one band after another, into `target`.
void evaluateScatterAdd(attn::ScatterAddOp op, const Tensor& target, const Scope& scope);

/// The bytes that `box` takes as elements of `type`. Throws Error, naming `op`, unless they fit in
/// half of the machine's memory beside `held` others.
std::int64_t checkFits(mlir::Operation* op, const Box& box, DType type, std::int64_t held = 0);

} // namespace attnc::interpreter
