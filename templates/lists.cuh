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

// With no splits. The longest items go first, or the last of them would leave most SMs idle.
template <bool Front, class Tiles, class Blocks>
INLINE void listTiles(int batches, const View<int, 2>& tileList, const View<int, 2>& list,
                      Tiles tilesOf, Blocks blocksOf) {
  __shared__ int tiles[256];
  __shared__ int blocks[256];
  const int capacity = list.sizes[0] - 1, thread = threadIdx.x;
  i64 total = 0;
  NO_UNROLL for (int first = 0; first < batches; first += 256) {
    const int count = min(batches - first, 256), batch = first + thread;
    const int own = thread < count ? max(tilesOf(batch), 0) : 0, longest = max(blocksOf(batch), 1);
    __syncthreads();
    tiles[thread] = own, blocks[thread] = longest;
    __syncthreads();
    i64 before = total;
    _Pragma("unroll 4") for (int n = 0; n < count; ++n) {
      total += tiles[n];
      before += blocks[n] > longest - (n < thread) ? tiles[n] : 0;
    }
    NO_UNROLL for (int n = 0; n < own && before + n < capacity; ++n)
      entryOf(list, before + n + 1) = {batch, Front ? n : own - 1 - n, n, own};
  }
  if (thread == 0) entryOf(tileList, 0).x = 0, entryOf(list, 0).x = min(total, i64(capacity));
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
