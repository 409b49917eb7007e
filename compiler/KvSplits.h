// The split-KV rule of templates/splits.cuh, on the host. Free of MLIR.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace attnc {

namespace splits {
inline float fastReciprocal(float x) { return 1 / x; }
#define INLINE inline
#include "templates/splits.cuh"
#undef INLINE
} // namespace splits

/// The waves of work items that a plan has room for, where tiles have any number of splits, and
/// where they have one for each chunk of keys.
inline constexpr int kMostWaves = 4, kMostWavesOfChunks = 8;

/// Up to this many requests, a kernel plans its own work: one for each lane.
inline constexpr int kPlannedBatches = splits::kChoices;

/// What the splits of one head must fit.
struct SplitRoom {
  float wave = 0; ///< the items that run at once; 0 gives each tile all that it can have
  float items = 0, partials = 0;
  bool whole = false; ///< a tile has its most splits or none
};

/// The KV splits of each request's tiles.
inline std::vector<int> kvSplitsOf(std::span<const splits::Demand> requests, SplitRoom room) {
  using namespace splits;
  const auto splitsOf = room.whole ? &Demand::splitsAt<true> : &Demand::splitsAt<false>;
  float tiles = 0, work = 0;
  for (const Demand& demand : requests) tiles += demand.tiles, work += demand.tiles * demand.blocks;
  float fastest = INFINITY, chosen = 0;
  for (int choice = 0; choice < kChoices; ++choice) {
    const float perBlock = splitsPerBlock(choice, tiles, work, room.wave);
    Workload load;
    for (const Demand& demand : requests) load.add(demand, (demand.*splitsOf)(perBlock));
    if (const float time = load.timeIn(room.wave, room.items, room.partials); time < fastest)
      fastest = time, chosen = perBlock;
  }
  std::vector<int> result;
  for (const Demand& demand : requests)
    result.push_back(static_cast<int>((demand.*splitsOf)(chosen)));
  return result;
}

} // namespace attnc
