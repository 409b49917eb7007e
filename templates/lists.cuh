// ---- Listing work, by one block of 256 threads --------------------------------------------------

// The sum over the block's earlier threads, and `total`, to which all of them are then added.
INLINE i64 sumBefore(i64 own, i64& total) {
  constexpr int kWarps = 8;
  __shared__ i64 sums[kWarps];
  i64 upTo = own;
  UNROLL for (int lanes = 1; lanes < 32; lanes *= 2)
    if (const i64 earlier = __shfl_up_sync(~0u, upTo, lanes); laneIndex() >= lanes) upTo += earlier;
  __syncthreads();
  if (laneIndex() == 31) sums[threadIdx.x / 32] = upTo;
  __syncthreads();
  i64 before = total + upTo - own;
  UNROLL for (int warp = 0; warp < kWarps; ++warp) {
    before += warp < threadIdx.x / 32 ? sums[warp] : 0;
    total += sums[warp];
  }
  return before;
}

INLINE int4& entryOf(const View<int, 2>& list, int row) {
  return reinterpret_cast<int4*>(list.data)[row];
}

// What one batch adds to the two lists.
struct Share {
  int batch, tiles, pieces, firstTile, firstPiece;

  INLINE void write(const View<int, 2>& tileList, const View<int, 2>& pieceList, u32 first,
                    u32 step) const {
    const u32 count = min(i64(tiles) * pieces, i64(pieceList.sizes[0] - firstPiece));
    NO_UNROLL for (u32 n = first; n < count; n += step) {
      const int done = n / pieces, piece = n - done * pieces, tile = tiles - 1 - done;
      entryOf(pieceList, firstPiece + n) = {batch, tile, piece, pieces};
      if (pieces > 1 && piece == 0 && firstTile + done < tileList.sizes[0])
        entryOf(tileList, firstTile + done) = {batch, tile, int(firstPiece + n), pieces};
    }
  }
};

template <int Least, int Most, class Tiles, class Blocks>
INLINE void dealPieces(int batches, const View<int, 2>& tileList, const View<int, 2>& pieceList,
                       int target, Tiles tilesOf, Blocks blocksOf) {
  // Lengths that pass the host's bounds cut the lists off, and can overflow nothing.
  const auto tilesIn = [&](int batch) {
    return batch < batches ? max(min(tilesOf(batch), pieceList.sizes[0]), 0) : 0;
  };
  i64 work = 0, wanted = 0;
  if (Most > 1 && target > 0) {
    i64 ownWork = 0, ownTiles = 0, tiles = 0;
    NO_UNROLL for (int batch = threadIdx.x; batch < batches; batch += blockDim.x) {
      ownWork = min(ownWork + i64(tilesIn(batch)) * max(blocksOf(batch), 1), 1ll << 50);
      ownTiles += tilesIn(batch);
    }
    sumBefore(ownWork, work);
    sumBefore(ownTiles, tiles);
    wanted = tiles > target ? 3ll * target : target;
  }
  i64 tileRows = 1, pieceRows = 1;
  NO_UNROLL for (int first = 0; first < batches; first += blockDim.x) {
    Share own{int(first + threadIdx.x), tilesIn(first + threadIdx.x), 1, 1};
    if constexpr (Most > 1) {
      const u32 blocks = max(blocksOf(own.batch), 1);
      const u64 share = work > 0 ? u64(blocks * wanted) / u64(work) : Most;
      own.pieces = max(min(blocks / Least, u32(min(share, u64(Most)))), 1u);
      own.firstTile =
          min(sumBefore(own.pieces > 1 ? own.tiles : 0, tileRows), i64(tileList.sizes[0]));
    }
    const i64 count = i64(own.tiles) * own.pieces;
    own.firstPiece = min(sumBefore(count, pieceRows), i64(pieceList.sizes[0]));
    // A thread writes a few entries itself, and has its warp write more.
    constexpr int kFew = 8;
    if (count <= kFew) own.write(tileList, pieceList, 0, 1);
    NO_UNROLL for (u32 left = __ballot_sync(~0u, count > kFew); left != 0; left &= left - 1) {
      const auto of = [&](int x) { return __shfl_sync(~0u, x, __ffs(left) - 1); };
      Share{of(own.batch), of(own.tiles), of(own.pieces), of(own.firstTile), of(own.firstPiece)}
          .write(tileList, pieceList, laneIndex(), 32);
    }
  }
  if (threadIdx.x != 0) return;
  entryOf(tileList, 0).x = min(tileRows, i64(tileList.sizes[0])) - 1;
  entryOf(pieceList, 0).x = min(pieceRows, i64(pieceList.sizes[0])) - 1;
}

// ---- Merging pieces -----------------------------------------------------------------------------

// Four columns of a row: a sum of outputs, each weighted by exp(its LSE - top), and of the weights.
struct Mixture {
  float top = -0x1.fffffep127f, total = 0, sum[4]{};

  INLINE void raiseTo(float higher) {
    const float shrink = fastExp(top - higher);
    top = higher, total *= shrink;
    UNROLL for (int c = 0; c < 4; ++c)
      sum[c] *= shrink;
  }

  // Adds every fourth piece from `first` on, Count at a time.
  template <int Count>
  INLINE void add(const float* outputs, i64 outputStride, const float* logSums, i64 sumStride,
                  int first, int end) {
    NO_UNROLL for (; first < end; first += 4 * Count) {
      float4 x[Count];
      float logSum[Count], higher = top;
      UNROLL for (int n = 0; n < Count; ++n) {
        const int piece = first + 4 * n;
        x[n] = piece < end ? *reinterpret_cast<const float4*>(outputs + piece * outputStride)
                           : float4{};
        logSum[n] = piece < end ? logSums[piece * sumStride] : -infinity();
      }
      UNROLL for (int n = 0; n < Count; ++n)
        higher = fmaxf(higher, logSum[n]);
      raiseTo(higher);
      UNROLL for (int n = 0; n < Count; ++n) {
        const float weight = fastExp(logSum[n] - top);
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

// A warp takes 32 columns of one row at a time, and each of its quarters every fourth piece.
template <int Step, int Width, class Epilogue, class... Targets>
INLINE void mergePieces(const View<float, 4>& outputs, const View<float, 3>& logSums,
                        const View<int, 2>& tileList, int rows, Epilogue epilogue,
                        const Targets&... targets) {
  constexpr u32 kParts = (Width + 31) / 32;
  const u32 heads = outputs.sizes[1], warps = blockDim.x / 32, quarter = laneIndex() / 8;
  if (heads == 0 || rows <= 0) return;
  NO_UNROLL for (u32 n = blockIdx.x * warps + threadIdx.x / 32;; n += gridDim.x * warps) {
    const u32 line = n / kParts, r = line % rows, head = line / rows % heads;
    const u32 index = line / rows / heads + 1;
    const int4 entry = entryOf(tileList, min(index, u32(tileList.sizes[0] - 1)));
    if (index > entryOf(tileList, 0).x) return;
    const Place at{entry.x, int(head), int(entry.y * Step + r)};
    const int column = n % kParts * 32 + laneIndex() % 8 * 4;
    const int pieces = min(entry.w, outputs.sizes[0] - (entry.z - 1));
    const float* const x = outputs.rowAt(entry.z - 1, head, r) + (column < Width ? column : 0);
    const float* const logSum = logSums.rowAt(entry.z - 1, head, r);

    Mixture mixed;
    if (pieces <= 16)
      mixed.add<4>(x, outputs.strides[0], logSum, logSums.strides[0], quarter, pieces);
    else
      mixed.add<12>(x, outputs.strides[0], logSum, logSums.strides[0], quarter, pieces);
    mixed.shareAmong(8);
    mixed.shareAmong(16);
    float own = mixed.sum[0];
    UNROLL for (int c = 1; c < 4; ++c)
      own = quarter == c ? mixed.sum[c] : own;
    const float merged = mixed.top + fastLog(mixed.total);
    if (column + quarter >= Width) continue;
    const float result = epilogue(mixed.total == 0 ? 0 : own * fastReciprocal(mixed.total), merged,
                                  at.batch, at.head, at.row, column + quarter);
    (storeMerged(targets, at, column + quarter, result, merged), ...);
  }
}
