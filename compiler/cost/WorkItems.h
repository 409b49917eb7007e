// A kernel's work items at exact sizes, and when the tile scheduler gets them done. Free of MLIR.
#pragma once

#include "compiler/explain/Explanation.h"

namespace attnc {

/// Each of `heads` has `tiles` of rows, and each of those has `splits` of the keys.
struct WorkItems {
  WorkItems(const AttentionFacts& facts, const Gpu& gpu);

  [[nodiscard]] double count() const { return heads * tiles * splits; }

  double heads, tiles, splits;
  double headSplits; ///< which `heads` includes
};

/// In cycles.
struct ItemCosts {
  double iteration = 0;
  double masked = 0; ///< further ones for a tile that the mask cuts
  double item = 0;   ///< further ones for each work item
};

/// Whether items differ in length, so that CTAs take them from a counter.
inline bool isUneven(const Problem& problem) { return problem.triangular || problem.sparse; }

/// Of one key, and of the row that streams beside it.
std::pair<int, int> streamedBytes(const Problem& problem, const Schedule& schedule);

/// Cycles of the SM that finishes last.
double finishOf(const AttentionFacts& facts, const WorkItems& items, const ItemCosts& costs,
                const Gpu& gpu);

} // namespace attnc
