// ---- The tile scheduler: one CTA of 256 threads -------------------------------------------------

// Doubles hold every count that a list has room for, and overflow with none.
struct Counts {
  double first, second;

  INLINE void add(Counts other) { first += other.first, second += other.second; }
};

// The sum over the earlier threads of `warps` warps, and `total`, to which all are then added.
INLINE Counts sumBefore(Counts own, Counts& total, int warps) {
  __shared__ Counts sums[8];
  Counts upTo = own;
  UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) {
    const Counts earlier{__shfl_up_sync(~0u, upTo.first, lanes),
                         __shfl_up_sync(~0u, upTo.second, lanes)};
    if (laneIndex() >= lanes) upTo.add(earlier);
  }
  __syncthreads();
  if (laneIndex() == 31) sums[threadIdx.x / 32] = upTo;
  __syncthreads();
  Counts before{upTo.first - own.first, upTo.second - own.second};
  NO_UNROLL for (int warp = 0; warp < warps; ++warp) {
    if (warp == threadIdx.x / 32) before.add(total);
    total.add(sums[warp]);
  }
  return before;
}

INLINE int4& entryOf(const View<int, 2>& list, int row) {
  return reinterpret_cast<int4*>(list.data)[row];
}

// The row after `count` entries. Lengths that pass the host's bounds cut a list off.
INLINE int rowIn(const View<int, 2>& list, double count) {
  return min(int(count), list.sizes[0] - 1) + 1;
}

// What one batch adds to the two lists.
struct Share {
  int batch, tiles, splits, firstTile, firstSplit;

  INLINE void write(const View<int, 2>& tileList, const View<int, 2>& splitList, u32 first,
                    u32 step) const {
    const u32 count = min(i64(tiles) * splits, i64(splitList.sizes[0] - firstSplit));
    NO_UNROLL for (u32 n = first; n < count; n += step) {
      const int done = n / splits, split = n - done * splits, tile = tiles - 1 - done;
      entryOf(splitList, firstSplit + n) = {batch, tile, split, splits};
      if (splits > 1 && split == 0 && firstTile + done < tileList.sizes[0])
        entryOf(tileList, firstTile + done) = {batch, tile, int(firstSplit + n), splits};
    }
  }
};

// With no splits. The longest items go first, or the last of them would leave most SMs idle. So a
// first pass counts the tiles in each class of length, and a second gives each batch its place.
// Where they don't all fit, one thread lists them in order, so that a wrong batch displaces none
// before it.
template <bool Front, class Tiles, class Blocks, class... Facts>
INLINE void listTiles(int batches, const View<int, 2>& tileList, const View<int, 2>& list,
                      Tiles tilesOf, Blocks blocksOf, Facts... factsOf) {
  constexpr int kClasses = 64, kWords = (7 + sizeof...(Facts)) / 4 * 4;
  __shared__ u32 places[kClasses];
  const u32 capacity = list.sizes[0] - 1;
  // Lengths that pass the host's bounds by so much that a count could wrap get no work at all.
  constexpr u32 kTooMany = 1u << 31;
  __shared__ u32 total;
  if (threadIdx.x < kClasses) places[threadIdx.x] = 0, total = 0;
  __syncthreads();
  NO_UNROLL for (bool counts = true;; counts = false) {
    const bool inOrder = !counts && total > capacity;
    if (inOrder && threadIdx.x != 0) return;
    NO_UNROLL for (int batch = threadIdx.x; batch < batches; batch += inOrder ? 1 : blockDim.x) {
      const u32 own = max(tilesOf(batch), 0);
      const int rank = kClasses - 1 - ((__float_as_int(max(blocksOf(batch), 1)) >> 22) - 254);
      int words[kWords]{batch, 0, 0, int(own), factsOf(batch)...};
      const u32 first = atomicAdd(places + (inOrder ? 0 : rank), own);
      if (counts && first + own >= kTooMany) total = kTooMany;
      NO_UNROLL for (u32 n = 0; !counts && n < own && first + n < capacity; ++n) {
        words[1] = Front ? n : own - 1 - n, words[2] = n;
        int4* const entry = reinterpret_cast<int4*>(list.data + (first + n + 1) * list.strides[0]);
        UNROLL for (int i = 0; i < kWords; i += 4)
          entry[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
      }
    }
    if (!counts) return;
    __syncthreads();
    if (threadIdx.x < 32) {
      const u32 one = places[2 * laneIndex()], other = places[2 * laneIndex() + 1];
      u64 upTo = u64(one) + other;
      UNROLL for (int lanes = 1; lanes < 32; lanes *= 2)
        if (const u64 earlier = __shfl_up_sync(~0u, upTo, lanes); laneIndex() >= lanes)
          upTo += earlier;
      places[2 * laneIndex()] = upTo - other - one, places[2 * laneIndex() + 1] = upTo - other;
      if (laneIndex() == 31) {
        entryOf(tileList, 0).x = 0;
        entryOf(list, 0).x = upTo + total >= kTooMany ? 0 : min(u32(upTo), capacity);
        total = upTo + total >= kTooMany ? kTooMany : u32(upTo);
      }
    }
    __syncthreads();
  }
}

// It runs once, so its time goes into fetching its code. The three passes therefore share theirs.
template <int Least, int Most, class Tiles, class Blocks>
INLINE void scheduleTiles(int batches, const View<int, 2>& tileList, const View<int, 2>& splitList,
                          int target, Tiles tilesOf, Blocks blocksOf) {
  enum Pass { kWeigh, kTry, kWrite };
  const int warps = min(max((batches + 31) / 32, 1), 8);
  if (threadIdx.x >= 32 * warps) return;
  double work = 0;
  int tiles = 0, wanted = 0, fewer = 0;
  Counts total;
  NO_UNROLL for (int pass = target > 0 ? kWeigh : kWrite; pass <= kWrite; ++pass) {
    total = {0, 0};
    NO_UNROLL for (int first = 0; first < batches; first += blockDim.x) {
      const int batch = first + threadIdx.x, blocks = max(blocksOf(batch), 1);
      const double own = batch < batches ? max(tilesOf(batch), 0) : 0;
      const int finest = finestSplits(blocks, Least, Most);
      const auto splitsFor = [&](int aim) {
        return shareOfSplits(blocks, finest, Most, aim, work);
      };
      const auto roomFor = [&](int splits) {
        return own * roomInWave(splits, blocks, finest, target, tiles, work);
      };
      const int splits = splitsFor(wanted);
      Counts counts{own * splits, splits > 1 ? own : 0};
      if (pass == kWeigh) counts = {own * blocks, own};
      if (pass == kTry) counts = {roomFor(splits), roomFor(splitsFor(fewer))};
      const Counts before = sumBefore(counts, total, warps);
      if (pass != kWrite) continue;

      const Share share{batch, int(own), splits, rowIn(tileList, before.second),
                        rowIn(splitList, before.first)};
      // A thread writes a few entries itself, and has its warp write more.
      constexpr int kFew = 8;
      u32 left = __ballot_sync(~0u, counts.first > kFew);
      NO_UNROLL for (bool alone = true; alone || left != 0; alone = false) {
        const int lane = alone ? laneIndex() : __ffs(left) - 1;
        const auto of = [&](int x) { return __shfl_sync(~0u, x, lane); };
        const Share taken{of(share.batch), of(share.tiles), of(share.splits), of(share.firstTile),
                          of(share.firstSplit)};
        if (!alone || counts.first <= kFew)
          taken.write(tileList, splitList, alone ? 0 : laneIndex(), alone ? 1 : 32);
        if (!alone) left &= left - 1;
      }
    }
    if (pass == kWeigh) {
      work = total.first, tiles = int(fmin(total.second, 3.0 * target));
      wanted = firstAim(target, tiles), fewer = secondAim(target, tiles);
      if (tiles <= 1) pass = kTry; // its splits are sure to fit
    } else if (pass == kTry && total.first > target) {
      wanted = total.second <= target ? fewer : lastAim(target, tiles);
    }
  }
  if (threadIdx.x != 0) return;
  entryOf(tileList, 0).x = rowIn(tileList, total.second) - 1;
  entryOf(splitList, 0).x = rowIn(splitList, total.first) - 1;
}
