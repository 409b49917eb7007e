// The split-KV rule of templates/splits.cuh, on the host. Free of MLIR.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace attnc {

namespace splits {
using std::ceil, std::max, std::min;
#define INLINE inline
#include "templates/splits.cuh"
#undef INLINE
} // namespace splits

struct RequestTiles {
  std::int64_t tiles = 0;
  std::int64_t blocks = 1; ///< of keys, that each tile reads; at least 1
};

/// The KV splits of each request's tiles: up to `most`, of at least `least` blocks each, to fill
/// waves of `target`. A target of 0 gives each tile all that it can have.
inline std::vector<std::int64_t> kvSplitsOf(std::span<const RequestTiles> requests,
                                            std::int64_t least, std::int64_t most,
                                            std::int64_t target) {
  using namespace splits;
  double work = 0;
  std::int64_t allTiles = 0;
  if (target > 0)
    for (const auto [tiles, blocks] : requests) work += 1.0 * tiles * blocks, allTiles += tiles;

  std::vector<std::int64_t> result(requests.size(), 1);
  for (const std::int64_t aim :
       {firstAim(target, allTiles), secondAim(target, allTiles), lastAim(target, allTiles)}) {
    double room = 0;
    for (std::size_t n = 0; n < requests.size(); ++n) {
      const auto [tiles, blocks] = requests[n];
      if (tiles == 0) continue;
      const std::int64_t finest = finestSplits(blocks, least, most);
      result[n] = shareOfSplits(blocks, finest, most, aim, work);
      room += 1.0 * tiles * roomInWave(result[n], blocks, finest, target, allTiles, work);
    }
    if (room <= target) break;
  }
  return result;
}

} // namespace attnc
