// Finds what a region of a selection works out for a query alone, or for a key alone.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

/// For a region that takes a product and four indices. The lists hold the last such values on the
/// way to its result, which may be indices themselves.
struct Separation {
  explicit Separation(mlir::Region& region);

  Values byQuery; ///< or by its head
  Values byKey;
  Values uniform; ///< the look-ups by the batch alone
};

} // namespace attnc
