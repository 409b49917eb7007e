// ---- The tile scheduler of KV splits ------------------------------------------------------------

// A lane has a request, and at the same time tries one of the rule's choices. So one warp plans up
// to 32 requests in its registers, and the attention's own warps do. For more, a kernel of eight
// warps writes a list.

constexpr int kMergedRows = 8; // in an entry of the list of merges

INLINE int4& entryOf(const View<int, 2>& list, int row) {
  return reinterpret_cast<int4*>(list.data)[row];
}

template <class T> INLINE T sumOfWarp(T x) {
  UNROLL for (int lanes = 16; lanes > 0; lanes /= 2)
    x += __shfl_xor_sync(~0u, x, lanes);
  return x;
}

// One request's part of a plan: where its work items, its partial results and its merges begin.
template <int Step> struct Share {
  int batch, rows, splits = 1, firstItem = 0, firstPartial = 0, firstMerge = 0;

  INLINE int tiles() const { return (u32(rows) + Step - 1) / Step; }
  INLINE int items() const { return tiles() * splits; }
  INLINE int partials() const { return splits > 1 ? items() : 0; }
  INLINE int merges() const { return splits > 1 ? (u32(rows) + kMergedRows - 1) / kMergedRows : 0; }
  INLINE int packed() const { return firstPartial << 9 | splits; }

  // A tile's rows lie at the end of its partial result.
  INLINE void listMerge(const View<int, 2>& list, u32 n) const {
    const u32 row = n * kMergedRows, tile = row / Step, end = min(u32(rows), (tile + 1) * Step);
    const int place = (firstPartial + tile * splits + 1) * Step - (end - row);
    entryOf(list, 1 + firstMerge + n) = {batch, int(row), place, splits};
  }

  // Calls `write` with each lane's share, and each number below its `count`. A lane does a few
  // itself, and has its warp do more, unless too many lanes would ask it to.
  template <class Write> INLINE void forEach(int count, Write write) const {
    constexpr int kTurn = 4; // what a lane writes in the time of one turn of its warp
    const int few = kTurn * __popc(__ballot_sync(~0u, count > kTurn) | 1);
    u32 left = __ballot_sync(~0u, count > few);
    NO_UNROLL for (bool alone = true; alone || left != 0; alone = false) {
      const int lane = alone ? laneIndex() : __ffs(left) - 1;
      const auto of = [&](int x) { return __shfl_sync(~0u, x, lane); };
      const Share taken{of(batch),     of(rows),         of(splits),
                        of(firstItem), of(firstPartial), of(firstMerge)};
      const int end = of(alone && count > few ? 0 : count);
      NO_UNROLL for (int n = alone ? 0 : laneIndex(); n < end; n += alone ? 1 : 32)
        write(taken, n);
      if (!alone) left &= left - 1;
    }
  }
};

// The operands and regions of a `tile.split`.
template <int Step, bool Whole, class Rows, class Blocks, class Finest> struct Requests {
  using Own = Share<Step>;
  int batches, workers, heads, mostPartials;
  const View<int, 2>&items, &merges;
  Rows rowsOf;
  Blocks blocksOf;
  Finest finestOf;

  INLINE Own shareOf(int batch) const {
    return {batch, batch < batches ? max(rowsOf(batch), 0) : 0};
  }
  INLINE Demand demandOf(const Own& own) const {
    const int blocks = max(blocksOf(own.batch), 1), finest = max(min(finestOf(own.batch), 256), 1);
    return {float(own.tiles()), float(own.rows > 0 ? blocks : 1), float(own.rows > 0 ? finest : 1)};
  }
  INLINE float wave() const { return workers * fastReciprocal(heads); }
  INLINE int room() const { return items.sizes[0] - 1; }

  // Lengths that pass the host's bounds cut the batches off.
  INLINE void keepThoseThatFit() {
    int kept = 0;
    NO_UNROLL for (i64 tiles = 0; kept < batches; ++kept)
      if ((tiles += shareOf(kept).tiles()) > room()) break;
    batches = kept;
  }

  // Adds the first `count` lanes' requests to this lane's choice.
  INLINE void tryOut(Workload& load, float perBlock, Demand own, int count) const {
    NO_UNROLL for (int first = 0; first < count; first += 4) {
      UNROLL for (int n = 0; n < 4; ++n) {
        const auto of = [&](float x) { return __shfl_sync(~0u, x, first + n); };
        const Demand other{of(own.tiles), of(own.blocks), of(own.finest)};
        load.add(other, other.splitsAt<Whole>(perBlock));
      }
    }
  }
  INLINE int fastestLane(const Workload& load) const {
    const u32 time = __float_as_uint(load.timeIn(wave(), room(), mostPartials));
    return -__reduce_max_sync(~0u, -int(time & 0x7fffffe0 | laneIndex())) % 32;
  }
  INLINE int splitsOf(Demand own, float perBlock) const { return own.splitsAt<Whole>(perBlock); }
};

template <int Step, bool Whole, class Rows, class Blocks, class Finest>
INLINE auto requestsOf(int batches, int workers, int heads, int mostPartials,
                       const View<int, 2>& items, const View<int, 2>& merges, Rows rowsOf,
                       Blocks blocksOf, Finest finestOf) {
  return Requests<Step, Whole, Rows, Blocks, Finest>{
      batches, workers, heads, mostPartials, items, merges, rowsOf, blocksOf, finestOf};
}

// Where a warp finds its work items: in the list, or with no list, in the lane of their request.
struct WorkPlan {
  const View<int, 2>& list;
  bool isListed;
  int count, firstItem, items, packed;

  INLINE int4 entry(int index) const {
    if (isListed) return entryOf(list, min(u32(index) + 1, u32(list.sizes[0] - 1)));
    const int lane = __ffs(__ballot_sync(~0u, u32(index - firstItem) < u32(items)) | 1u << 31) - 1;
    const auto of = [&](int x) { return __shfl_sync(~0u, x, lane); };
    return {lane, of(packed), index - of(firstItem), of(items)};
  }
};

// By every warp of the attention's kernel. The last of them lists the merges, and the next kernel
// may start only after that.
template <class All> INLINE WorkPlan planWork(All all) {
  using Own = typename All::Own;
  const bool isLast = blockIdx.x + 1 == gridDim.x;
  bool releases = true;
  WorkPlan plan{all.items, all.batches > 32};
  if (plan.isListed) {
    plan.count = entryOf(all.items, 0).x;
  } else {
    auto own = all.shareOf(laneIndex());
    Demand demand = all.demandOf(own);
    i64 tiles = sumOfWarp<i64>(own.tiles());
    if (tiles > all.room()) {
      all.keepThoseThatFit();
      if (own.batch >= all.batches) own.rows = 0, demand = {0, 1, 1};
      tiles = all.room();
    }
    const float work = sumOfWarp(demand.tiles * demand.blocks);
    float perBlock = splitsPerBlock(laneIndex(), int(tiles), work, all.wave());
    Workload load;
    all.tryOut(load, perBlock, demand, all.batches);
    own.splits = all.splitsOf(demand, __shfl_sync(~0u, perBlock, all.fastestLane(load)));

    const int rank = __float_as_int(demand.lengthAt(own.splits)) & ~31 | 31 - laneIndex();
    int merges = 0;
    NO_UNROLL for (int first = 0; first < all.batches; first += 4) {
      UNROLL for (int n = 0; n < 4; ++n) {
        const auto of = [&](int x) { return __shfl_sync(~0u, x, first + n); };
        const Own other{0, of(own.rows), of(own.splits)};
        plan.count += other.items(), merges += other.merges();
        if (of(rank) <= rank) continue;
        own.firstItem += other.items(), own.firstPartial += other.partials();
        own.firstMerge += other.merges();
      }
    }
    plan.firstItem = own.firstItem, plan.items = own.items(), plan.packed = own.packed();
    releases = !isLast || uniform(threadIdx.x / 32) + 1 == blockDim.x / 32;
    if (isLast && releases) {
      entryOf(all.merges, 0) = {merges, all.batches, 0, 0};
      own.forEach(own.merges(), [&](const Own& share, int n) { share.listMerge(all.merges, n); });
      __threadfence();
      __syncwarp();
    }
  }
  if constexpr (kCapability == 90)
    if (releases) admitNextKernel();
  plan.count = uniform(plan.count);
  return plan;
}

// By a kernel of its own. It runs once, so its time goes into fetching its code, and the passes
// share theirs. Items go in 32 classes of length, which the third pass counts.
template <class All> INLINE void listSplits(All all) {
  using Own = typename All::Own;
  enum Pass { kWeigh, kTry, kCount, kWrite };
  __shared__ float sums[8][5][32];
  __shared__ i64 allTiles[8];
  __shared__ u32 counted[32];
  __shared__ u32 placed[32];
  __shared__ u32 taken[2];
  const int warp = threadIdx.x / 32, lane = laneIndex();
  if (warp == 0) counted[lane] = placed[lane] = 0;
  if (threadIdx.x < 2) taken[lane] = 0;
  float perBlock = 0, longest = 1;
  u32 before = 0, total = 0;
  NO_UNROLL for (int pass = kWeigh; pass <= kWrite; ++pass) {
    Workload load;
    i64 tiles = 0;
    NO_UNROLL for (int first = 32 * warp; first < all.batches; first += 256) {
      auto own = all.shareOf(first + lane);
      const Demand demand = all.demandOf(own);
      if (pass == kWeigh) tiles += own.tiles(), load.lengths += demand.tiles * demand.blocks;
      if (pass == kTry) all.tryOut(load, perBlock, demand, min(all.batches - first, 32));
      if (pass < kCount) continue;

      own.splits = all.splitsOf(demand, perBlock);
      const int rank =
          31 - min(int(31 * demand.lengthAt(own.splits) * fastReciprocal(longest)), 31);
      own.firstItem = __shfl_sync(~0u, before, rank) +
                      atomicAdd((pass == kCount ? counted : placed) + rank, u32(own.items()));
      if (pass == kCount) continue;
      if (own.splits > 1) {
        own.firstPartial = atomicAdd(taken, u32(own.partials()));
        own.firstMerge = atomicAdd(taken + 1, u32(own.merges()));
      }
      own.forEach(max(own.items(), own.merges()), [&](const Own& share, int n) {
        if (n < share.merges()) share.listMerge(all.merges, n);
        if (n < share.items())
          entryOf(all.items, 1 + share.firstItem + n) = {share.batch, share.packed(), n,
                                                         share.items()};
      });
    }
    if (pass <= kTry) {
      __syncthreads();
      if (pass == kWeigh) tiles = sumOfWarp(tiles), load.lengths = sumOfWarp(load.lengths);
      if (lane == 0) allTiles[warp] = tiles;
      const float own[]{load.items, load.partials, load.lengths, load.squares, load.longest};
      UNROLL for (int n = 0; n < 5; ++n)
        sums[warp][n][lane] = own[n];
    }
    __syncthreads();
    if (pass <= kTry) {
      load = {}, tiles = 0;
      UNROLL for (int w = 0; w < 8; ++w) {
        const auto of = [&](int n) { return sums[w][n][lane]; };
        load.add({of(0), of(1), of(2), of(3), of(4)});
        tiles += allTiles[w];
      }
    }
    if (pass == kWeigh && tiles > all.room()) {
      all.keepThoseThatFit();
      --pass;
    } else if (pass == kWeigh) {
      perBlock = splitsPerBlock(lane, int(tiles), load.lengths, all.wave());
    } else if (pass == kTry) {
      const int best = all.fastestLane(load);
      perBlock = __shfl_sync(~0u, perBlock, best), longest = __shfl_sync(~0u, load.longest, best);
    } else if (pass == kCount) {
      u32 upTo = counted[lane];
      UNROLL for (int lanes = 1; lanes < 32; lanes *= 2)
        if (const u32 earlier = __shfl_up_sync(~0u, upTo, lanes); lane >= lanes) upTo += earlier;
      before = upTo - counted[lane], total = __shfl_sync(~0u, upTo, 31);
    }
  }
  if (threadIdx.x != 0) return;
  entryOf(all.items, 0).x = total;
  entryOf(all.merges, 0) = {int(taken[1]), all.batches, 0, 0};
}
