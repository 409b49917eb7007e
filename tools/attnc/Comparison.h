// How far a result is from a reference.
#pragma once

#include "tools/attnc/HostTensor.h"

namespace attnc::cli {

/// Relative errors in the 2-norm. They are infinite where either tensor has a NaN, or an infinity
/// that the other lacks.
struct Comparison {
  double whole = 0;
  /// A row counts as no smaller than the typical row over sqrt(min(width, 16)), since one whose
  /// terms cancel has a small norm and the usual rounding error.
  double worstRow = 0;
  Shape worstRowIndex;
};

/// A row is the last dimension if `rowsAreVectors`, and otherwise one element.
Comparison compare(const HostTensor& result, const HostTensor& reference, bool rowsAreVectors);

} // namespace attnc::cli
