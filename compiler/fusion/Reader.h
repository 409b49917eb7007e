// Reads a stage 1 graph as expressions. Layout ops become arithmetic on indices, so nothing that
// only moves data is left.
#pragma once

#include "compiler/fusion/Streaming.h"

namespace attnc::fusion {

/// Whether a tensor is read as it is: an input, one that another tensor's rows make up, or
/// the keys that an attn.top_k has chosen.
inline bool isLeaf(Value tensor) {
  mlir::Operation* op = tensor.getDefiningOp();
  return op == nullptr ||
         llvm::isa<attn::GatherOp, attn::ScatterOp, attn::DequantizeOp, attn::TopKOp>(op);
}

class Reader {
public:
  explicit Reader(Pool& pool) : pool_(pool) {}

  /// A tensor's element at its plain indices.
  Expr element(Value tensor);
  /// The same for scores, whose last index is the key's.
  Expr score(Value tensor) { return at(tensor, plainIndices(pool_, typeOf(tensor), kKey)); }

private:
  using Scope = llvm::DenseMap<Value, Expr>;

  Expr at(Value tensor, Exprs indices);
  Expr compute(mlir::Operation* op, const Exprs& indices);
  Expr concatenated(attn::ConcatOp op, Exprs indices);
  Expr reduced(mlir::Operation* op, Exprs indices);
  Expr evaluate(mlir::Region& region, llvm::ArrayRef<Expr> arguments, const Exprs& indices);
  Expr scalar(Value value, Scope& scope);
  Expr lookup(attn::LookupOp op, Exprs indices);
  Expr size(attn::Dim dim, mlir::Operation* user);

  Pool& pool_;
  Shifts shifts_;
  std::map<std::pair<void*, Exprs>, Expr> elements_;
  llvm::DenseMap<mlir::StringAttr, Value> symbols_;
  Scope outer_;
  int depth_ = 0;
};

} // namespace attnc::fusion
