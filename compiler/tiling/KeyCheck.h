// An attention's `check`, such as that each key lies in a page that exists. It nearly always holds,
// so it stays out of the loop: an item tests one key of each page in its reach, and only if one
// fails goes over the mask, to find the rows that see such a key.
#pragma once

#include "compiler/tiling/KeyBlocks.h"

namespace attnc {

class KeyCheck {
public:
  /// Tests what holds for all of a request's keys alike, at the kernel's position.
  KeyCheck(ItemKernel& kernel, attn::AttentionOp op, KeyBlocks& blocks);

  /// A softmax's `total`, with NaN in the rows that see a key that fails.
  Value poisonForKeys(Value total);
  /// Its final `total`, with NaN in the rows that saw any key, if the request fails.
  Value poisonForRequest(Value total);

private:
  /// Of those in the item's reach.
  Value allKeysPass();
  Value holdsAt(mlir::ValueRange terms, Value key);
  /// For each row, 0 if it sees a key that fails among a few from `key` on, and else minus
  /// infinity.
  Value failuresAmong(Value key);

  ItemKernel& kernel_;
  Builder& b_;
  attn::AttentionOp op_;
  KeyBlocks& blocks_;
  Values byRequest_, byKey_; ///< the terms
  Value isSound_;
};

} // namespace attnc
