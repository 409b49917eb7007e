// Turns reductions along the keys into passes that see each score once. With x free of the row's
// statistics, and R and r the same for all of a row:
//
//     max(x + r)                 = MAX[x] + r
//     sum(R exp(x + r))          = R exp(LSE[x] + r)
//     sum(R g exp(x + r) value)  = R exp(LSE[x] + r) sum(softmax(x) g value)
//
// A shift r that cancels is dropped, and with it the pass that would have found the maximum. What
// fits none of these is a plain sum, in which any statistic comes from an earlier pass.
#pragma once

#include "compiler/fusion/Algebra.h"

namespace attnc::fusion {

/// The indices of a tensor's element, with `last` along its last axis. A size of 1 has index 0.
Exprs plainIndices(Pool& pool, attn::TensorType type, Use last);

/// That of the nearest 16-bit tensor that a product's operands are computed from. It is f32 if
/// there is none, or if the graph has `products`.
mlir::Type operandTypeOf(attn::MatmulOp product);

/// Terms that were subtracted from scores, each with a value that would serve as well.
using Shifts = llvm::SmallVector<std::pair<Expr, Expr>>;

/// Replaces each of the shifts on which `e` provably doesn't depend.
Expr dropShifts(Pool& pool, Expr e, Shifts shifts);

/// Each function takes the element of `tensor`, at its plain indices and the
/// key's, and gives an expression of the plain indices.
class Streaming {
public:
  Streaming(Pool& pool, Value tensor, mlir::Location location, Shifts& shifts)
      : pool_(pool), tensor_(tensor), domain_(llvm::cast<attn::TensorType>(tensor.getType())),
        location_(location), shifts_(shifts) {}

  Expr sum(Expr e);
  Expr max(Expr e, bool ignoresNan = false);
  Expr kthLargest(Expr e, Expr rank);
  /// The pass that ranks these scores.
  RowPass selection(Expr e);
  Expr logSumExp(Expr e);
  Expr softmax(Expr e);
  /// The row of `weights` times `values`, which gives a tensor of type `output`.
  Expr times(Expr weights, Value values, attn::TensorType output, int depth = 0);

private:
  /// row * weight * indicator * exp(score + shift), or with no score, row * weight.
  struct Form {
    Factors row, weight;
    Expr score = nullptr, visible = nullptr;
    Factors shift;
  };

  Form formOf(Expr e);
  Expr rowFactor(const Form& form, Expr lse);
  RowPass passOver(attn::Reduction reduction, Expr score, Expr weight = nullptr);
  Expr statistic(const RowPass& pass);
  Expr output(RowPass pass, Expr weight, Value values, attn::TensorType type);

  Pool& pool_;
  Value tensor_;
  attn::TensorType domain_;
  mlir::Location location_;
  Shifts& shifts_;
};

} // namespace attnc::fusion
