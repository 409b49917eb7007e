// What the parts of a work item take, before the clock sags. Free of MLIR.
#pragma once

#include "compiler/explain/Explanation.h"

namespace attnc {

/// In cycles of the GPU's nominal clock.
struct Pace {
  double block = 0;  ///< for each block of keys
  double masked = 0; ///< further ones for a block that the mask cuts
  double item = 0;   ///< further ones for each work item
};

/// Of one key, and of the row that streams beside it.
std::pair<int, int> streamedBytes(const Problem& problem, const Schedule& schedule);

/// For a kernel of so many `items`.
Pace paceOf(const AttentionFacts& facts, double items, const Gpu& gpu);

} // namespace attnc
