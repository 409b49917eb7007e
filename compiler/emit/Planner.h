// Reads the launch plan off the ops in a scheduled graph's body.
#pragma once

#include "compiler/Gpu.h"
#include "compiler/Plan.h"
#include "compiler/support/Launches.h"

namespace attnc {

/// How a kernel gets the values that it uses from outside.
struct Captures {
  llvm::SmallVector<mlir::Value> parameters;
  /// Scalar ops that a plan can't express, and views, in order.
  llvm::SmallVector<mlir::Operation*> recomputed;
  /// The graph's attn.dim, or one in the kernel, with a parameter that has the same value.
  llvm::SmallVector<std::pair<mlir::Value, mlir::Value>> aliases;
};

/// Of what a summary stores. For floats, those are their ranks.
inline mlir::Type boundTypeOf(attn::TensorType table) {
  const mlir::Type element = table.getElementType();
  return element.isInteger() ? element : mlir::IntegerType::get(table.getContext(), 32);
}

inline constexpr int kSummaryThreads = 128;

/// How many cells a CTA of a summary's kernel takes.
inline int cellsAtOnce(tile::SummaryOp summary) {
  constexpr int64_t kSmall = 256;
  return llvm::product_of(summary.getCell()) <= kSmall ? 16 : 1;
}

class Planner {
public:
  explicit Planner(attn::GraphOp graph);

  /// Reports an output that isn't a buffer of its own, and temporaries that a plan can't hold.
  mlir::LogicalResult verifyOutputs() const;

  /// These two take any launch but a summary.
  [[nodiscard]] Captures capturesOf(mlir::Operation* kernel) const;
  /// Reports a grid or a size that the host can't compute.
  mlir::LogicalResult addStep(mlir::Operation* op, const std::string& name, const Gpu& gpu,
                              llvm::ArrayRef<mlir::Value> parameters,
                              llvm::ArrayRef<std::string> parameterNames);

  /// Adds the step that fills a summary, whose kernel takes the table and the summary.
  void addStep(tile::SummaryOp summary, const std::string& name, bool isDependentLaunch);

  Plan& plan() { return plan_; }

private:
  [[nodiscard]] std::optional<Expression> expressionOf(mlir::Value value) const;
  /// For each value that an expression has worked out, the term that gives it.
  using Ends = llvm::DenseMap<mlir::Value, size_t>;
  bool append(mlir::Value value, Expression& expression, Ends& ends, int depth) const;
  [[nodiscard]] Expression firstSizeOf(mlir::Value buffer) const;
  [[nodiscard]] std::optional<Expression> gridOf(tile::MergeOp merge) const;
  Parameter parameterOf(mlir::Value value);
  int tensorIndex(mlir::Value tensor);
  int addTemporary(mlir::Value value);
  [[nodiscard]] Expression sizeOf(attn::Dim dim) const;

  attn::GraphOp graph_;
  Plan plan_;
  llvm::DenseMap<mlir::Value, int64_t> workspaceOffsets_;
  llvm::DenseMap<mlir::Value, int> temporaries_;
};

} // namespace attnc
