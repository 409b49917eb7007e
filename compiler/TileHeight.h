// How many of a CTA's bands a launch's work items use. Where items are too few to fill the GPU, or
// one is far longer than the rest, lower ones finish sooner: each has the tensor cores to itself,
// and there are more of them. Free of MLIR.
#pragma once

#include <algorithm>
#include <cstdint>

namespace attnc {

/// Sizes that only a launch knows. `Int` is a number, or the code that gives one.
template <typename Int> struct TiledWork {
  Int runs, rows;    ///< so many runs of so many rows, each of which is cut into items
  Int longest, mean; ///< the keys that an item sees
};

struct TileHeightRule {
  int bands = 1, bandRows = 64;
  int ctas = 0; ///< that run at once

  /// Beyond these, sizes no longer matter, and are capped to stay within 31 bits.
  static constexpr int kMostWaves = 8, kMostKeys = 1 << 16;

  /// With items of `used` bands, in a unit of its own. Fewer bands leave gaps between their GEMMs,
  /// so a step of 64 keys costs that of one and a half bands more.
  template <typename Int> Int timeOf(const TiledWork<Int>& work, int used) const {
    using std::max, std::min;
    const Int zero = work.runs * 0, items = itemsOf(work, used);
    auto item = [&](Int keys) {
      return (min(keys, zero + kMostKeys) + 63) / 64 * (2 * used + 3) + 2 * (2 * bands + 3);
    };
    const Int mean = min(work.mean, zero + kMostKeys);
    const Int shortest = max(mean * 2 - min(work.longest, zero + kMostKeys), zero);
    return max(max(item(work.longest), items * item(mean) / ctas),
               (items + (ctas - 1)) / ctas * item(shortest));
  }

  /// From 1 to `bands`. Fewer must gain a ninth.
  template <typename Int> Int bandsFor(const TiledWork<Int>& work) const {
    using std::min;
    constexpr int kNever = 1 << 20, kRadix = 8;
    const Int isFull = min(itemsOf(work, bands) / (kMostWaves * ctas), work.runs * 0 + 1);
    Int best = timeOf(work, bands) * kRadix + bands;
    for (int used = 1; used < bands; ++used)
      best = min(best, (timeOf(work, used) * 9 / 8 + isFull * kNever) * kRadix + used);
    return best - best / kRadix * kRadix;
  }

private:
  template <typename Int> Int itemsOf(const TiledWork<Int>& work, int used) const {
    using std::min;
    const Int most = work.runs * 0 + kMostWaves * ctas;
    const Int each =
        (min(work.rows, most * (bands * bandRows)) + (used * bandRows - 1)) / (used * bandRows);
    return min(min(work.runs, most) * each, most * bands);
  }
};

} // namespace attnc
