// ---- Rows of a packed result that belong to no batch --------------------------------------------

// By one warp.
template <class T, int Rank>
INLINE void fillRow(const View<T, Rank>& tensor, int row, bool withNan) {
  const typename Stored<T>::Element x = !withNan ? 0 : Format<T>::kPaired ? 0x7fff : infinity() * 0;
  if constexpr (Rank == 3) {
    NO_UNROLL for (int head = laneIndex(); head < tensor.sizes[1]; head += 32)
      *tensor.rowAt(0, head, row) = x;
  } else {
    NO_UNROLL for (int head = 0; head < tensor.sizes[1]; ++head)
      for (int c = laneIndex(); c < tensor.sizes[3]; c += 32)
        tensor.rowAt(0, head, row)[c * tensor.strides[3]] = x;
  }
}

// By the CTAs of a tile scheduler after its first. They take turns with runs of 32 rows, 256 runs
// at a time, and each marks the rows that any batch covers. Batches that overlap may not all get
// their work listed, so then every row starts as NaN.
template <class First, class Count, class... Tensors>
INLINE void clearSpareRows(int batches, int rows, First firstOf, Count countOf,
                           const Tensors&... tensors) {
  __shared__ u32 covered[256];
  __shared__ u64 total;
  const i64 stride = 32 * (gridDim.x - 1);
  NO_UNROLL for (i64 base = 32 * (blockIdx.x - 1); base < rows; base += 256 * stride) {
    __syncthreads();
    covered[threadIdx.x] = 0, total = 0;
    __syncthreads();
    u64 own = 0;
    NO_UNROLL for (int batch = threadIdx.x; batch < batches; batch += 256) {
      const i64 begin = firstOf(batch) - base, end = begin + countOf(batch);
      own += end - begin;
      NO_UNROLL for (int run = u32(max(begin, i64(0))) / u32(stride); run < 256; ++run) {
        const i64 low = max(begin - run * stride, i64(0)), high = min(end - run * stride, i64(32));
        if (high <= 0) break;
        if (low < high) atomicOr(covered + run, ~0u >> (32 - (high - low)) << low);
      }
    }
    UNROLL for (int lanes = 16; lanes > 0; lanes /= 2) // this atomic is a loop, so few may try it
      own += __shfl_xor_sync(~0u, own, lanes);
    if (laneIndex() == 0 && own != 0) atomicAdd(&total, own);
    __syncthreads();
    NO_UNROLL for (int run = 0; run < 256 && base + run * stride < rows; ++run) {
      const u32 spare = total > rows ? ~0u : ~covered[run];
      NO_UNROLL for (int r = threadIdx.x / 32; spare != 0 && r < 32; r += 8)
        if (const i64 row = base + run * stride + r; (spare >> r & 1) && row < rows)
          (fillRow(tensors, row, total > rows), ...);
    }
  }
}

// By the warps of a merge, a row at a time. They take turns from the last, which are the likeliest
// to have nothing to merge. A row that only batches after the `listed` ones cover becomes NaN.
template <class First, class Count, class... Tensors>
INLINE void clearUnlistedRows(int batches, int listed, int rows, First firstOf, Count countOf,
                              const Tensors&... tensors) {
  const u32 warps = gridDim.x * blockDim.x / 32, own = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  NO_UNROLL for (u32 row = warps - 1 - own; row < rows; row += warps) {
    int earliest = batches;
    NO_UNROLL for (int first = 0; first < batches && earliest == batches; first += 32) {
      const int batch = min(first + laneIndex(), batches - 1);
      const i64 place = i64(row) - firstOf(batch);
      if (const u32 covering = __ballot_sync(~0u, place >= 0 && place < countOf(batch)))
        earliest = first + __ffs(covering) - 1;
    }
    if (earliest >= listed) (fillRow(tensors, row, earliest < batches), ...);
  }
}
