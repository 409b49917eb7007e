// How far a result is from a reference.
#pragma once

#include "compiler/Signature.h"

#include <span>

namespace attnc {

/// Relative errors in the 2-norm. They are infinite where either has a NaN, or an infinity that the
/// other lacks.
struct Distance {
  /// A row may be this many times as far off as the whole.
  static constexpr double kRowFactor = 4;

  double whole = 0;
  /// A row counts as no smaller than the typical row over sqrt(min(width, 16)), since one whose
  /// terms cancel has a small norm and the usual rounding error.
  double worstRow = 0;
  std::size_t worstRowIndex = 0;
  std::size_t compared = 0; ///< elements

  [[nodiscard]] bool isWithin(double tolerance) const {
    return whole <= tolerance && worstRow <= kRowFactor * tolerance;
  }
};

/// Of rows of `width` elements. With `skipsUndefined`, anything may stand where the reference has a
/// NaN.
Distance distanceOf(DType type, std::span<const char> result, std::span<const char> reference,
                    std::size_t width, bool skipsUndefined = false);

/// A few roundings of the coarsest type among the graph's 16-bit tensors.
double usualTolerance(const Signature& signature);

} // namespace attnc
