// Tensor cores add 8-bit floats up in 14 bits, and cut the rest off. So every few blocks the bulk
// of a softmax's output moves to an outer accumulator, which holds it as a share of the row's
// total.
#pragma once

#include "compiler/choose/Schedule.h"
#include "compiler/support/Builder.h"

namespace attnc {

/// What the loop carries for it. Times are counts of the blocks whose products the output has
/// taken.
struct OuterAccumulator {
  Value worth; ///< by row: its unit, which shrinks as the output does
  Value last;  ///< when it was last filled, or 0
  Value due;   ///< when it is to be filled next

  /// Comes before a block's product is added, and gives what stays in the accumulator. `total` is
  /// the sum of each row's weights.
  Value fill(Builder& b, const Schedule& schedule, Value output, Value total, Value blocks);
  /// The whole output, after the loop.
  [[nodiscard]] Value restore(Builder& b, Value output) const;
};

} // namespace attnc
