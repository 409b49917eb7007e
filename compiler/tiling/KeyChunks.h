// A batch-invariant softmax starts anew at fixed keys, and folds the chunks between them in order.
// So its bits don't depend on whether one work item takes them all, or each is a KV split.
//
// The first eight chunks have one length. From there on, each doubling of the keys has four, which
// keeps the partial results few: 28 at 256 times that length.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

struct KeyChunks {
  int64_t shortest;

  /// Of a key that isn't negative.
  Value chunkOf(Builder& b, Value key) const;
  Value startOf(Builder& b, Value chunk) const;
};

} // namespace attnc
