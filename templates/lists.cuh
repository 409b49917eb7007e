// ---- The tile scheduler of whole tiles: one CTA of 256 threads ----------------------------------

// The longest items go first, or the last of them would leave most SMs idle. So a
// first pass counts the tiles in each class of length, and a second gives each batch its place.
// Where they don't all fit, one thread lists them in order, so that a wrong batch displaces none
// before it.
template <bool Front, class Tiles, class Blocks, class... Facts>
INLINE void listTiles(int batches, const View<int, 2>& list, Tiles tilesOf, Blocks blocksOf,
                      Facts... factsOf) {
  constexpr int kClasses = 64, kWords = (7 + sizeof...(Facts)) / 4 * 4;
  __shared__ u32 places[kClasses];
  const u32 capacity = list.sizes[0] - 1;
  // Lengths that pass the host's bounds by so much that a count could wrap get no work at all.
  constexpr u32 kTooMany = 1u << 31;
  __shared__ u32 total;
  __shared__ u32 header[4];
  if (threadIdx.x < kClasses) places[threadIdx.x] = 0, header[threadIdx.x % 4] = 0, total = 0;
  __syncthreads();
  NO_UNROLL for (bool counts = true;; counts = false) {
    const bool inOrder = !counts && total > capacity;
    if (inOrder && threadIdx.x != 0) return;
    NO_UNROLL for (int batch = threadIdx.x; batch < batches; batch += inOrder ? 1 : blockDim.x) {
      const u32 own = max(tilesOf(batch), 0);
      const int blocks = max(blocksOf(batch), 1);
      const int rank = kClasses - 1 - ((__float_as_int(blocks) >> 22) - 254);
      if (const u32 tiles = min(own, 1024u); counts && tiles > 0) {
        const u32 seen = min(blocks, 1024);
        atomicMax(header + 1, seen);
        atomicAdd(header + 2, tiles * seen), atomicAdd(header + 3, tiles * tiles);
      }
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
      if (laneIndex() > 0 && laneIndex() < 4) list.data[laneIndex()] = header[laneIndex()];
      if (laneIndex() == 31) {
        list.data[0] = upTo + total >= kTooMany ? 0 : min(u32(upTo), capacity);
        total = upTo + total >= kTooMany ? kTooMany : u32(upTo);
      }
    }
    __syncthreads();
  }
}
