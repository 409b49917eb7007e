// Tensor cores add 8-bit floats up in 14 bits, and cut the rest off. So every few blocks the bulk
// of a softmax's output moves to a reserve, which holds it as a share of the row's total.
#pragma once

#include "compiler/schedule/Schedule.h"
#include "compiler/support/Builder.h"

namespace attnc {

/// What the loop carries for it.
struct Reserve {
  Value worth;  ///< by row: the reserve's unit, which shrinks as the output does
  Value blocks; ///< whose products the output has taken

  /// Comes before a block's product is added. `total` are the weights' partial sums.
  Value prepare(Builder& b, const Schedule& schedule, Value output, Value total);
  /// The whole output, after the loop.
  [[nodiscard]] Value restore(Builder& b, const Schedule& schedule, Value output) const;
};

} // namespace attnc
