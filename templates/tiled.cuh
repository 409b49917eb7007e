// ---- Tiled buffers of sums ----------------------------------------------------------------------

// Each 8 rows hold their 16 columns at a time as a warp's registers do: four floats for each lane.
// Those lie together where one atomic can add four, and otherwise a warp's width apart. So an
// instruction covers whole sectors in two stretches, from any first row.
constexpr bool kAddsFour = __CUDA_ARCH__ >= 900;

// Where a thread's own row `row` begins; its other lies 8 rows on.
INLINE float* tiledAddress(const View<float, 4>& sums, int batch, int head, int row, int column) {
  const int lane = (row & 7) * 4 + laneIndex() % 4;
  return sums.rowAt(batch, head, row & ~7) + (lane * (kAddsFour ? 4 : 1) + column * 8);
}

// A row's floats in a 16x16 square are x[0], x[1], x[4] and x[5].
INLINE void addFour(float* own, const float* x) {
  if constexpr (kAddsFour) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(own), "f"(x[0]), "f"(x[1]),
                 "f"(x[4]), "f"(x[5])
                 : "memory");
  } else {
    UNROLL for (int i = 0; i < 4; ++i)
      asm volatile("red.global.add.f32 [%0], %1;" ::"l"(own + 32 * i), "f"(x[i / 2 * 4 + i % 2])
                   : "memory");
  }
}

template <int Columns>
INLINE void addToTiled(const Tile<float, 64, Columns>& in, const View<float, 4>& sums, int batch,
                       int head, int row, int column, int end) {
  row += rowOf(0);
  float* const first = tiledAddress(sums, batch, head, row, column);
  UNROLL for (int r = 0; r < 2; ++r) {
    if (row + 8 * r >= end) continue;
    UNROLL for (int k = 0; k < Columns / 16; ++k)
      addFour(first + 8 * r * sums.strides[2] + 128 * k, in.x + 8 * k + 2 * r);
  }
}

// By a warpgroup. The 64 rows lie in one stretch.
template <int Columns>
INLINE void clearTiled(const View<float, 4>& sums, int batch, int head, int row) {
  const u32 zeros[4]{};
  float* const own = sums.rowAt(batch, head, row) + threadIdx.x % 128 * 4;
  UNROLL for (int n = 0; n < 64 * Columns; n += 128 * 4)
    store16Bytes(own + n, zeros);
}

template <class Out>
INLINE Out collectTiled(const View<float, 4>& sums, int batch, int head, int row) {
  Out out;
  UNROLL for (int i = 0; i < Out::C / 2; ++i) {
    float* const x = out.x + i / 2 * 8 + i % 2 * 2;
    const float* const own = tiledAddress(sums, batch, head, row + rowOf(i % 2), 0) + i / 2 * 128;
    if constexpr (kAddsFour) {
      asm volatile("ld.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(x[0]), "=f"(x[1]), "=f"(x[4]), "=f"(x[5])
                   : "l"(own));
    } else {
      UNROLL for (int n = 0; n < 4; ++n)
        asm volatile("ld.global.f32 %0, [%1];" : "=f"(x[n / 2 * 4 + n % 2]) : "l"(own + 32 * n));
    }
  }
  return out;
}
