// Random attention variants, made of all that the compiler fuses.
#pragma once

#include "tests/compiler/Generated.h"

namespace attnc::test {

struct RandomGraph : Generated {
  /// With `cached`, keys and values are gathered, and the outputs may be scattered.
  explicit RandomGraph(int seed, bool cached = false);

  std::string recipe;     ///< the names of its parts
  std::int64_t width = 0; ///< of `out`
  double tolerance = 0;   ///< for a row of `out`, or an element of `lse`
};

} // namespace attnc::test
