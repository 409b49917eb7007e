// ---- Hopper: the reserve of an accumulator that 8-bit floats add to -----------------------------

// Each warp keeps its rows where it stages them for `storeAsync`, so no barrier is needed.
template <int Columns> INLINE u32 reserveAddress(u32 scratch, int k) {
  return Shared<f16, 64, Columns>{scratch}.fragmentAddress(0, k);
}

template <int Columns, class Rows>
INLINE Tile<float, 64, Columns> setAside(Tile<float, 64, Columns> sums, const Rows& worth,
                                         const Rows& gain, const Rows& newWorth, bool filled,
                                         u32 scratch) {
  finishStores();
  __syncwarp();
  UNROLL for (int k = 0; k < Columns / 16; ++k) {
    u32 words[4]{};
    if (filled) loadFragment(words, reserveAddress<Columns>(scratch, k));
    UNROLL for (int i = 0; i < 4; ++i) {
      float* const x = sums.x + 8 * k + 2 * i;
      UNROLL for (int n = 0; n < 2; ++n)
        x[n] = fmaf(worth.x[i % 2], Format<f16>::unpack(words[i], n), x[n]);
      words[i] = Format<f16>::pack(gain.x[i % 2] * x[0], gain.x[i % 2] * x[1]);
      UNROLL for (int n = 0; n < 2; ++n)
        x[n] = fmaf(-newWorth.x[i % 2], Format<f16>::unpack(words[i], n), x[n]);
    }
    storeFragment(reserveAddress<Columns>(scratch, k), words);
  }
  return sums;
}

template <int Columns, class Rows>
INLINE Tile<float, 64, Columns> takeBack(Tile<float, 64, Columns> sums, const Rows& worth,
                                         u32 scratch) {
  __syncwarp();
  UNROLL for (int k = 0; k < Columns / 16; ++k) {
    u32 words[4];
    loadFragment(words, reserveAddress<Columns>(scratch, k));
    UNROLL for (int i = 0; i < 8; ++i)
      sums.x[8 * k + i] =
          fmaf(worth.x[i / 2 % 2], Format<f16>::unpack(words[i / 2], i % 2), sums.x[8 * k + i]);
  }
  return sums;
}
