// Finds the blocks of keys whose weights a finite mask makes exactly zero, so that they can be
// skipped. That takes bounds on the scores, from summaries of the mask's tables and of Q and K.
//
// A gradient's weights are exp(score - LSE), which is zero where the exponent is low enough. A
// softmax doesn't know its LSE yet. But that is at least any one visible score of the row, so each
// item first tries a few keys for each of its rows.
#pragma once

#include "compiler/tiling/ItemKernel.h"

namespace attnc {

class FaintBlocks {
public:
  /// `exponent` is the op's maskedExponentOf. A head has `group` of the op's packed into it.
  FaintBlocks(ItemKernel& kernel, attn::AttentionOp op, Value exponent, const Problem& problem,
              int64_t blockSize, int64_t group);

  /// Whether any weight of the block may be other than zero. `head` is that of the keys.
  Value mayWeigh(Value key, Value head);

private:
  Interval exponentOver(RowRange rows, IndexRange keys);
  Interval productsOver(RowRange rows, Value key);
  /// At most the greatest score of a row.
  Value floorOf(Value row);

  ItemKernel& kernel_;
  Builder& b_;
  attn::AttentionOp op_;
  int64_t blockSize_, group_;
  bool summarizesOperands_;
  mlir::Region score_; ///< a copy, since a tiler may rewrite the op's
  Value exponent_, limit_;
};

} // namespace attnc
