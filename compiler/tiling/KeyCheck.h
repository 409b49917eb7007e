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

  /// Tests the keys of a short reach now, with one look-up for each lane, so that `poison` needn't.
  void tryAtOnce();

  /// A softmax's final `total`, with NaN in the rows that saw a key that fails.
  Value poison(Value total) { return poisonForRequest(poisonForKeys(total)); }

private:
  Value poisonForKeys(Value total);
  /// All of a request's keys fail with it, so this needn't go over the mask.
  Value poisonForRequest(Value total);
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
  Value isOpen_; ///< whether the keys are still to be tested; null if they always are
};

} // namespace attnc
