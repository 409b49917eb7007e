// Into how many work items the query heads that share a tile of keys are cut, in a gradient. Each
// cut fills more SMs, and leaves partial sums of dK and dV to add up. Free of MLIR.
#pragma once

#include <algorithm>
#include <cstdint>

namespace attnc {

/// Sizes that only a launch knows. `Int` is a number, or the code that gives one.
template <typename Int> struct SummedWork {
  Int batches, heads; ///< of the keys
  Int keys, queries;  ///< of each batch, or where they are packed, of all
};

struct HeadSplitRule {
  int group = 1, blockM = 0;
  int ctas = 0;            ///< that run at once
  bool triangular = false; ///< a tile sees about half of its batch's queries
  bool packed = false;
  bool mayDrift = false; ///< so wide a causal gradient depends on the L2 cache

  static constexpr int kMost = 32;

  /// 1 or 0: whether a launch has so many waves that they would drift apart. Its items then take
  /// fewer heads each, so that those which run at once fit the L2 cache anyway.
  template <typename Int> Int drifts(const SummedWork<Int>& work) const {
    using std::min;
    constexpr int kManyWaves = 10, kFewestTiles = 12, kMostBatches = 4096, kMostHeads = 1024;
    const Int zero = work.heads * 0, one = zero + 1;
    const auto reaches = [&](Int x, int least) { return min(x / least, one); };
    const Int tiles = min((work.keys + (blockM - 1)) / blockM, zero + ctas);
    const Int items =
        min(work.batches, zero + kMostBatches) * min(work.heads, zero + kMostHeads) * tiles;
    // The tiles of a longer sequence are one wave by themselves.
    return reaches(items, kManyWaves * ctas) * reaches(tiles, kFewestTiles) *
           (one - reaches(tiles, ctas / 2));
  }

  /// The number that should finish first, from 1 to the group's size. Times count steps of 32
  /// queries of one head, and sizes are capped where they no longer matter, to stay within 31 bits.
  template <typename Int> Int splitsFor(const SummedWork<Int>& work) const {
    using std::max, std::min;
    constexpr int kStep = 32, kLongest = 512, kMostHeads = 128, kMostWaves = 16, kMostItems = 30000;
    constexpr int kItem = 3, kPartialSums = 5, kLaunch = 4;
    const auto number = [&](int x) { return work.heads * 0 + x; };
    const auto ceilDiv = [](Int a, int b) { return (a + (b - 1)) / b; };
    const Int most = number(min(kMostWaves * ctas, kMostItems)), batches = min(work.batches, most);
    const Int tiles = min(ceilDiv(work.keys, blockM), most);
    const Int items = min(
        min(packed ? tiles + batches / 2 : tiles * batches, most) * min(work.heads, most), most);

    // Packed lengths are skewed: most tiles belong to sequences above the mean, and a few to much
    // longer ones.
    const Int all = ceilDiv(work.queries, kStep), mean = all / max(work.batches, number(1));
    const Int longest = min(packed ? min(mean * 4, all) : all, number(kLongest));
    const Int usual = packed ? min(mean + mean / 2, longest) : longest;
    const Int seen = triangular ? (usual + blockM / kStep) / 2 : usual;

    const int heads = min(group, kMostHeads);
    Int best = number(INT32_MAX);
    for (int splits = 1; splits <= min(heads, kMost); ++splits) {
      const int each = (heads + splits - 1) / splits;
      if ((splits - 1) * each >= heads) continue; // fewer are as short
      const int extra = kItem + (splits > 1 ? kPartialSums : 0);
      const Int item = longest * each + extra;
      const Int time = triangular || packed
                           ? max(item, items * (seen * heads + splits * extra) / ctas + 2 * each)
                           : ceilDiv(items * splits, ctas) * item;
      best = min(best, (time + (splits > 1 ? kLaunch : 0)) * kMost + (splits - 1));
    }
    const Int fastest = best - best / kMost * kMost + 1;
    return mayDrift ? max(fastest, drifts(work) * std::clamp(group / 4 - 1, 1, 3) + 1) : fastest;
  }
};

} // namespace attnc
