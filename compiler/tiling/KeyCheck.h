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

  /// `tile`, with NaN in the rows that see a key that fails. In a long reach, each lane tests
  /// `runsAtOnce` pages at a time, so that their look-ups overlap.
  Value poison(Value tile, int64_t runsAtOnce);

private:
  Value runCount();
  /// The first of `groups`, each of so many `runs`, in which a key fails; else their number.
  Value firstFailure(Value groups, int64_t runs);
  /// Whether one look-up by each lane shows that all keys pass. Short decoding counts instructions.
  Value isPlainlySound();
  /// A key before which none fails.
  Value firstSuspect(int64_t runsAtOnce);
  Value holdsAt(mlir::ValueRange terms, Value key);
  /// For each row, 0 if it sees a key of these that fails, and else minus infinity.
  Value failuresAmong(Value key, int64_t count);

  ItemKernel& kernel_;
  Builder& b_;
  attn::AttentionOp op_;
  KeyBlocks& blocks_;
  Values byRequest_, byKey_; ///< the terms
  Value isSound_;
};

} // namespace attnc
