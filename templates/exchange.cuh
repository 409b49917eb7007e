// ---- Ampere: weights that a gradient's warps pass to each other ---------------------------------

template <class Matrix, class T, int Rows, int Columns>
INLINE void writePart(Matrix whole, int row, int column, const Tile<T, Rows, Columns>& part) {
  UNROLL for (int i = 0; i < part.kWords; ++i) {
    const int m = i / (Columns / 4), k = column / 16 + i / 4 % (Columns / 16);
    const u32 unit = whole.unitAddress(laneIndex() / 4, i / 2 % 2, row + 16 * m + i % 2 * 8, k);
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(unit + laneIndex() % 4 * 4), "r"(part.x[i])
                 : "memory");
  }
}

// Into how many bands the warps cut a product of so many 16x16 squares, so that the busiest has the
// fewest to multiply and to read.
__device__ constexpr int bandsFor(int warps, int down, int across) {
  int best = 1, least = 1 << 30;
  for (int bands = 1; bands <= warps && down % bands == 0; bands *= 2) {
    const int rows = down / bands, columns = (across * bands + warps - 1) / warps;
    if (const int cost = 2 * rows * columns + rows + columns; cost < least)
      best = bands, least = cost;
  }
  return best;
}

// By all of a CTA's warps: adds transpose(a) b to sums that are Width wide.
template <int Warps, int Width, class T, int Depth, int Rows, int Columns>
INLINE void addProduct(Shared<T, Depth, Rows> a, Shared<T, Depth, Columns> b,
                       const View<float, 4>& sums, int batch, int head, int row, int end) {
  constexpr int kAcross = (Width + 15) / 16, kBands = bandsFor(Warps, Rows / 16, kAcross);
  constexpr int kM = Rows / 16 / kBands, kN = (kAcross * kBands + Warps - 1) / Warps;
  const int lane = laneIndex(), warp = uniform(threadIdx.x / 32);
  const int firstM = warp % kBands * kM, firstN = warp / kBands * kN;
  const auto exists = [&](int n) { return kN * Warps == kAcross * kBands || firstN + n < kAcross; };
  if (!exists(0)) return;
  float d[kM][kN][8]{};
  UNROLL for (int k = 0; k < Depth / 16; ++k) {
    u32 left[kM][4], right[4];
    UNROLL for (int m = 0; m < kM; ++m)
      loadFlipped(left[m],
                  a.unitAddress(lane % 8 + lane / 16 * 8, lane / 8 % 2, 16 * k, firstM + m));
    UNROLL for (int n = 0; n < kN; ++n) {
      fragmentsOfB<false>(right, b, firstN + (exists(n) ? n : 0), k);
      UNROLL for (int i = 0; i < 2 * kM; ++i)
        Mma<T>::run(d[i / 2][n] + i % 2 * 4, left[i / 2], right + i % 2 * 2);
    }
  }
  row += 16 * firstM + lane / 4;
  float* const first = tiledAddress(sums, batch, head, row, 16 * firstN);
  UNROLL for (int r = 0; r < 2 * kM; ++r) {
    if (row + 8 * r >= end) continue;
    UNROLL for (int n = 0; n < kN; ++n)
      if (exists(n)) addFour(first + 128 * (r * kAcross + n), d[r / 2][n] + r % 2 * 2);
  }
}
