// ---- Ampere: products of f32 --------------------------------------------------------------------

// A number is a bf16 and a bf16 remainder, and a product is three of their four products. With
// kRoundsToTf32 it is one of TF32.

// Two numbers' leading parts and remainders, or their roundings.
INLINE void splitPair(u32& first, u32& second, float a, float b) {
  using Half = Format<bf16>;
  if constexpr (kRoundsToTf32) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(first) : "f"(a));
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(second) : "f"(b));
  } else {
    first = Half::pack(a, b);
    second = Half::pack(a - Half::unpack(first, 0), b - Half::unpack(first, 1));
  }
}

// By all of a CTA's threads. Eight numbers become their leading parts, and then their remainders.
template <int Threads, int Rows, int Columns>
INLINE Shared<float, Rows, Columns> splitFloats(Shared<float, Rows, Columns> matrix) {
  UNROLL for (int first = 0; first < Rows * Columns / 8; first += Threads) {
    const u32 n = first + threadIdx.x;
    if (first + Threads > Rows * Columns / 8 && n >= Rows * Columns / 8) break;
    const u32 address = matrix.unitAddress(n % Rows, 0, 0, n / Rows);
    u32 in[8], out[8];
    loadWords<4, 16>(in, address), loadWords<4, 16>(in + 4, address ^ 16);
    UNROLL for (int i = 0; i < 4; ++i)
      splitPair(out[kRoundsToTf32 ? 2 * i : i], out[kRoundsToTf32 ? 2 * i + 1 : i + 4],
                __uint_as_float(in[2 * i]), __uint_as_float(in[2 * i + 1]));
    storeShared(address, out), storeShared(address ^ 16, out + 4);
  }
  __syncthreads();
  return matrix;
}

// A thread's four elements of a row or a column, for one step of 16 along the contraction: two
// pairs of leading parts and two of remainders, or four of TF32.
struct FourFloats {
  u32 x[4];

  INLINE void set(float a, float b, float c, float d) {
    splitPair(x[0], x[kRoundsToTf32 ? 1 : 2], a, b);
    splitPair(x[kRoundsToTf32 ? 2 : 1], x[3], c, d);
  }

  // Of the n-th eight rows.
  template <class Matrix> INLINE void readRow(Matrix from, int n, int k) {
    const int lane = laneIndex();
    loadFragment(x, from.unitAddress(lane % 8, lane / 8 % 2 * 2 + lane / 16, 8 * n, 2 * k));
  }

  // Of the n-th eight columns, in the order of a tile's columns.
  template <class Matrix> INLINE void readColumn(Matrix from, int n, int k) {
    const int lane = laneIndex();
    if constexpr (!kRoundsToTf32)
      return loadFlipped(x, from.unitAddress(lane % 16, lane / 16, 16 * k, n));
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 unit = from.unitAddress(firstColumn() + i % 2, lane / 16, 16 * k + i / 2 * 8, n);
      loadWords<1, 4>(x + i, unit + lane / 4 % 4 * 4);
    }
  }
};

// d (16 x 8) += a b, where `a` has the thread's two rows. The small terms go first.
template <bool Mirrored = false>
INLINE void addFloats(float* d, const FourFloats* a, const FourFloats& b) {
  const u32 first[]{a[0].x[0], a[1].x[0], a[0].x[1], a[1].x[1]};
  const u32 second[]{a[0].x[2], a[1].x[2], a[0].x[3], a[1].x[3]};
  if constexpr (kRoundsToTf32) {
    UNROLL for (int step = 0; step < 2; ++step) {
      const u32* const left = step == 0 ? first : second;
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
          " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(b.x[2 * step]),
            "r"(b.x[2 * step + 1]));
    }
  } else {
    if constexpr (!Mirrored) Mma<bf16>::run(d, second, b.x);
    Mma<bf16>::run(d, first, b.x + 2);
    if constexpr (Mirrored) Mma<bf16>::run(d, second, b.x);
    Mma<bf16>::run(d, first, b.x);
  }
}

// a b^T + d
template <bool Transposed, bool Mirrored = false, int Rows, int Columns, int Depth, int APitch,
          int BPitch>
INLINE Tile<float, Rows, Columns> multiply(const Shared<float, Rows, Depth, APitch>& a,
                                           Shared<float, Columns, Depth, BPitch> b,
                                           Tile<float, Rows, Columns> d) {
  UNROLL for (int k = 0; k < Depth / 16; ++k) {
    FourFloats left[Rows / 8], right;
    UNROLL for (int r = 0; r < Rows / 8; ++r)
      left[r].readRow(a, r, k);
    UNROLL for (int n = 0; n < Columns / 8; ++n) {
      right.readRow(b, n, k);
      UNROLL for (int m = 0; m < Rows / 16; ++m)
        addFloats<Mirrored>(d.x + m * Columns / 2 + 4 * n, left + 2 * m, right);
    }
  }
  return d;
}

// a b + d. The tensor cores round toward zero, which would shrink a long sum. So they start anew.
template <bool Transposed, int Rows, int Columns, int Depth, int Pitch>
INLINE Tile<float, Rows, Columns> multiply(const Tile<float, Rows, Depth>& a,
                                           Shared<float, Depth, Columns, Pitch> b,
                                           Tile<float, Rows, Columns> d) {
  FourFloats left[Depth / 16][Rows / 8], right;
  UNROLL for (int i = 0; i < Depth / 16 * a.R; ++i) {
    const int r = i % a.R, c = i / a.R * 4;
    left[c / 4][r].set(a.at(r, c), a.at(r, c + 1), a.at(r, c + 2), a.at(r, c + 3));
  }
  UNROLL for (int first = 0; first < Columns / 8; first += 2) {
    float sums[Rows / 16][8]{};
    UNROLL for (int i = 0; i < Depth / 8; ++i) {
      right.readColumn(b, first + i % 2, i / 2);
      UNROLL for (int m = 0; m < Rows / 16; ++m)
        addFloats(sums[m] + i % 2 * 4, left[i / 2] + 2 * m, right);
    }
    UNROLL for (int i = 0; i < Rows / 2; ++i)
      d.x[i / 8 * Columns / 2 + 4 * first + i % 8] += sums[i / 8][i % 8];
  }
  return d;
}
