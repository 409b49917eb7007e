// ---- Hopper: two-level accumulation of 8-bit floats ---------------------------------------------

// A thread's four words for the k-th 16 columns. They lie where its warp stages rows for
// `storeAsync`, so no barrier is needed.
INLINE u32 outerAddress(u32 scratch, int k) {
  return scratch + warpInRole() * 16 * 128 + laneIndex() * 16 + (k % 4 * 512 + k / 4 * 64 * 128);
}

template <int Columns, class Rows>
INLINE Tile<float, 64, Columns> promote(Tile<float, 64, Columns> sums, const Rows& worth,
                                        const Rows& gain, const Rows& newWorth, bool filled,
                                        u32 scratch) {
  finishStores();
  __syncwarp();
  UNROLL for (int k = 0; k < Columns / 16; ++k) {
    u32 words[4]{};
    if (filled) loadWords<4, 16>(words, outerAddress(scratch, k));
    UNROLL for (int i = 0; i < 4; ++i) {
      float* const x = sums.x + 8 * k + 2 * i;
      UNROLL for (int n = 0; n < 2; ++n)
        x[n] = fmaf(worth.x[i % 2], Format<f16>::unpack(words[i], n), x[n]);
      words[i] = Format<f16>::pack(gain.x[i % 2] * x[0], gain.x[i % 2] * x[1]);
      UNROLL for (int n = 0; n < 2; ++n)
        x[n] = fmaf(-newWorth.x[i % 2], Format<f16>::unpack(words[i], n), x[n]);
    }
    storeShared(outerAddress(scratch, k), words);
  }
  return sums;
}

template <int Columns, class Rows>
INLINE Tile<float, 64, Columns> addOuter(Tile<float, 64, Columns> sums, const Rows& worth,
                                         u32 scratch) {
  UNROLL for (int k = 0; k < Columns / 16; ++k) {
    u32 words[4];
    loadWords<4, 16>(words, outerAddress(scratch, k));
    UNROLL for (int i = 0; i < 8; ++i)
      sums.x[8 * k + i] =
          fmaf(worth.x[i / 2 % 2], Format<f16>::unpack(words[i / 2], i % 2), sums.x[8 * k + i]);
  }
  return sums;
}
