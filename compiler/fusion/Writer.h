// Writes expressions out as fused ops: an attn.attention or an attn.selection for each pass over
// the scores, and an attn.rows for work that none can take in.
#pragma once

#include "compiler/fusion/Reader.h"

namespace attnc::fusion {

class Writer {
public:
  /// New ops go just before the graph's return.
  Writer(Pool& pool, Reader& reader, attn::GraphOp graph);

  /// A new tensor with the elements of `tensor`.
  Value output(Value tensor);

  /// Replaces the graph's outputs that come from `op` by the results of one attn.selection.
  void selection(attn::TopKOp op);

  /// A tensor with the elements of `tensor` that kernels can read. A leaf is itself, once its
  /// operands are such tensors and it stands after them.
  Value stored(Value tensor);

private:
  /// A region's arguments, by the nodes that they stand for.
  using Arguments = llvm::SmallVector<std::pair<Expr, llvm::StringRef>>;
  /// A matmul's operand: a tensor in memory, times a factor that is the same for a head.
  struct Operand {
    Value tensor;
    Expr factor;
  };

  Value materialize(attn::TensorType type, Expr e, mlir::Location location);
  Expr ownOutput(attn::TensorType type, Expr e);
  attn::AttentionOp attention(const RowPass& pass, attn::TensorType type, Expr output,
                              Expr epilogue);
  /// An attn.selection on the terms of `pass`, with all its regions but the epilogues. `score` is
  /// a function of their sum over each group of heads, which is `total`.
  attn::SelectionOp select(const RowPass& pass, Expr total, Expr score, mlir::TypeRange results,
                           Value rank);
  Value kthLargest(const RowPass& pass);
  [[noreturn]] static void refuseUseOf(attn::TopKOp op);
  Value rows(attn::TensorType type, Expr e, mlir::Location location);
  enum class Role : std::uint8_t { Query, Key, Values };
  /// Values may be the leading columns of `key`.
  Operand operand(Value tensor, Role role, mlir::Type element, Value key = {});
  std::optional<Operand> asView(attn::TensorType type, Expr e, Role role, Value key);
  Value fresh(Value tensor, mlir::Type element);
  Value read(Builder& b, Value table, mlir::ValueRange indices, int64_t run);
  Value tensorOf(Expr node);
  Expr statisticOf(const RowPass& pass);
  Expr withResiduals(Expr e, Expr own = nullptr);
  Expr lostBy(Expr lse);

  void fill(mlir::Region& region, const Arguments& arguments, Expr e, int64_t run,
            mlir::Location location);
  Value create(Builder& b, Expr node, mlir::ValueRange operands, int64_t run);

  Pool& pool_;
  Reader& reader_;
  Builder host_;
  bool exact_; ///< scores are compared with those of another pass
  llvm::DenseMap<const RowPass*, Value> statistics_, outputs_;
  llvm::DenseMap<std::pair<Value, mlir::Type>, Value> operands_;
  llvm::DenseMap<Value, Value> stored_;
  llvm::DenseSet<Expr> shares_; ///< the scores of the passes that find residuals
  int depth_ = 0;
};

} // namespace attnc::fusion
