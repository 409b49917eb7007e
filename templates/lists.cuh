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
  NO_UNROLL for (int pass = Most > 1 && target > 0 ? kWeigh : kWrite; pass <= kWrite; ++pass) {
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

// ---- Merging KV splits --------------------------------------------------------------------------

// Four columns of a row: a sum of outputs, each weighted by exp(its shift - top) times its total,
// and of the weights.
struct Mixture {
  float top = -0x1.fffffep127f, total = 0, sum[4]{};

  INLINE void raiseTo(float higher) {
    const float shrink = fastExp(top - higher);
    top = higher, total *= shrink;
    UNROLL for (int c = 0; c < 4; ++c)
      sum[c] *= shrink;
  }

  // Adds every `step`-th split from `first` on, eight at a time. Past the last, it takes that again
  // with no weight: a branch around each load would double the code, which is most of the time.
  INLINE void add(const float* outputs, u32 outputStride, const float* shifts, const float* totals,
                  u32 sumStride, int first, int step, int end) {
    constexpr int kAtOnce = 8;
    NO_UNROLL for (; first < end; first += step * kAtOnce) {
      float4 x[kAtOnce];
      float shift[kAtOnce], own[kAtOnce], higher = top;
      UNROLL for (int n = 0; n < kAtOnce; ++n) {
        const u64 split = u32(min(first + step * n, end - 1));
        x[n] = *reinterpret_cast<const float4*>(outputs + split * outputStride);
        shift[n] = shifts[split * sumStride], own[n] = totals[split * sumStride];
      }
      UNROLL for (int n = 0; n < kAtOnce; ++n)
        higher = fmaxf(higher, shift[n]);
      raiseTo(higher);
      UNROLL for (int n = 0; n < kAtOnce; ++n) {
        const float weight = fastExp(shift[n] - top) * (first + step * n < end ? own[n] : 0);
        total += weight;
        sum[0] += weight * x[n].x, sum[1] += weight * x[n].y;
        sum[2] += weight * x[n].z, sum[3] += weight * x[n].w;
      }
    }
  }

  INLINE void shareAmong(int lanes) {
    raiseTo(fmaxf(top, __shfl_xor_sync(~0u, top, lanes)));
    total += __shfl_xor_sync(~0u, total, lanes);
    UNROLL for (int c = 0; c < 4; ++c)
      sum[c] += __shfl_xor_sync(~0u, sum[c], lanes);
  }
};

template <class T, int Rank, class Find>
INLINE void storeMerged(const Gathered<View<T, Rank>, Find>& target, Place at, int column, float x,
                        float logSum) {
  if (!target.holds(at.batch, at.head, at.row)) return;
  auto* const row = target.rowAt(at.batch, at.head, at.row);
  if constexpr (Rank == 4)
    row[column * target.source.strides[3]] = encode<T>(x);
  else if (column == 0)
    *row = logSum;
}

// A warp takes 32 columns of one row at a time, and each of its quarters every fourth split. Where
// splits are few, the warps of a CTA take turns in doing all of its columns instead.
template <int Step, int Width, class Epilogue, class... Targets>
INLINE void mergeSplits(const View<float, 4>& outputs, const View<float, 3>& shifts,
                        const View<float, 3>& totals, const View<int, 2>& tileList, int rows,
                        int even, Epilogue epilogue, const Targets&... targets) {
  constexpr u32 kParts = (Width + 31) / 32, kTogether = kParts % 4 == 0 ? 4 : 2 - kParts % 2;
  const u32 heads = outputs.sizes[1], warps = blockDim.x / 32;
  if (heads == 0 || rows <= 0) return;
  NO_UNROLL for (u32 turn = 0;; ++turn) {
    const u32 n = (turn * gridDim.x + blockIdx.x) * warps + threadIdx.x / 32, part = n % kParts;
    const u32 line = n / kParts, r = line % rows, head = line / rows % heads;
    const u32 index = line / rows / heads + 1;
    int4 entry{0, int(index - 1), int((index - 1) * even + 1), even};
    if (even <= 0) entry = entryOf(tileList, min(index, u32(tileList.sizes[0] - 1)));
    if (even <= 0 ? index > entryOf(tileList, 0).x : index * even > outputs.sizes[0]) return;
    const int splits = min(entry.w, outputs.sizes[0] - (entry.z - 1));
    const bool few = splits <= 8;
    if (few && (part + turn) % kTogether != 0) continue;
    const int column =
        few ? part / kTogether * kTogether * 32 + laneIndex() * 4 : part * 32 + laneIndex() % 8 * 4;

    Mixture mixed;
    mixed.add(outputs.rowAt(entry.z - 1, head, r) + (column < Width ? column : 0),
              outputs.strides[0], shifts.rowAt(entry.z - 1, head, r),
              totals.rowAt(entry.z - 1, head, r), shifts.strides[0], few ? 0 : laneIndex() / 8,
              few ? 1 : 4, splits);
    NO_UNROLL for (int lanes = few ? 32 : 8; lanes < 32; lanes *= 2)
      mixed.shareAmong(lanes);
    if (laneIndex() >= (few ? 8 * kTogether : 8)) continue;
    const Place at{entry.x, int(head), int(entry.y * Step + r)};
    const float logSum = mixed.top + fastLog(mixed.total),
                factor = mixed.total == 0 ? 0 : fastReciprocal(mixed.total);
    UNROLL for (int c = 0; c < 4; ++c) {
      if (column + c >= Width) break;
      const float result =
          epilogue(mixed.sum[c] * factor, logSum, at.batch, at.head, at.row, column + c);
      (storeMerged(targets, at, column + c, result, logSum), ...);
    }
  }
}
