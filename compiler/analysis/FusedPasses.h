// Finds the passes that can share one kernel, since they compute the same scores.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

/// Whether two regions compute the same from their arguments, of which the second's last two may be
/// `swapped`.
bool areAlike(mlir::Region& first, mlir::Region& second, bool swapped = false);

/// Adds the ops of another region to `region`, where it lacks them, and gives that one's result.
/// The other takes the leading products and the four indices.
Value mergeInto(mlir::Region& region, mlir::Region& other);

/// The other operand, if `product` multiplies `factor` by one.
Value cofactorOf(Value product, Value factor);

/// Whether an op has values, and an epilogue that is at most a factor.
bool isLinear(attn::AttentionOp op);

struct FusedPasses {
  /// Looks for at most `most` gradients to fuse with a pass that has dP, among the ops with no
  /// schedule.
  explicit FusedPasses(attn::AttentionOp pass, int most = 2);

  [[nodiscard]] int fusable() const { return (dv ? 1 : 0) + (dq ? 1 : 0); }
  /// The ops that there are, in this order.
  [[nodiscard]] llvm::SmallVector<attn::AttentionOp, 3> members() const;
  /// Whether the leader's score is dV's times something free of the first product.
  [[nodiscard]] bool isFactored() const;
  /// The one that stands last in the graph.
  [[nodiscard]] mlir::Operation* last() const;

  attn::AttentionOp leader;
  /// Has the leader's rows, keys and mask, and weighs its second keys: dV beside dK.
  attn::AttentionOp dv;
  /// Is the leader transposed, and weighs the leader's rows: dQ beside dK. Its sums run across work
  /// items, in any order. Only with dV.
  attn::AttentionOp dq;
  /// Has the leader's operands and mask, and gives a table's terms: beside dQ in a kernel of its
  /// own.
  attn::AttentionOp terms;
  /// Stands after a softmax that leads, and finds the row maxima of its scores.
  attn::AttentionOp maximum;
};

} // namespace attnc
