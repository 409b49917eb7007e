// ---- Ampere: cp.async, and rings that all warps fill and read in lockstep -----------------------

template <int Depth, int Bytes, int Offset, int Threads>
struct LockstepPort : Buffers<Depth, Bytes, Offset> {
  static constexpr int kWritingWarps = Threads / 32;
  Slot writing = 0, reading = 0;
  const u32 thread = threadIdx.x;

  INLINE explicit LockstepPort(int bank) : Buffers<Depth, Bytes, Offset>(bank) {}
  static INLINE Slot advance(Slot& slot) {
    const Slot current = slot;
    slot = slot + 1 == Depth ? 0 : slot + 1;
    return current;
  }

  // The barrier in `await` is what frees a slot, so `acquire` and `release` needn't synchronize.
  INLINE Slot acquire() { return advance(writing); }
  INLINE void release(Slot) {}
  INLINE void publish(Slot) { asm volatile("cp.async.commit_group;" ::: "memory"); }
  template <int Leaving> INLINE Slot await() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Leaving) : "memory");
    __syncthreads();
    return next();
  }
  INLINE Slot next() { return advance(reading); }

  // From an aligned tensor that is Width wide. Eight threads take each row of a panel.
  template <class T, int Rows, int Columns, int Width>
  INLINE void copy(Slot slot, const View<T, 4>& source, int batch, int head, int row) const {
    constexpr int kRowsAtOnce = Threads / 8;
    const int own = threadIdx.x / 8, unit = threadIdx.x % 8;
    const int rowsLeft = source.sizes[2] - row - own;
    constexpr int kUnit = kPanel<T> / 8;
    const auto* from = source.rowAt(batch, head, row + own) + unit * kUnit;
    UNROLL for (int r = 0; r < Rows; r += kRowsAtOnce, from += kRowsAtOnce * source.strides[2]) {
      if (Rows % kRowsAtOnce != 0 && r + own >= Rows) break;
      const int swizzle = (kRowsAtOnce % 8 == 0 ? own : own + r) % 8;
      const u32 to = this->first + slot * Bytes + own * 128 + (unit ^ swizzle) * 16 + r * 128;
      UNROLL for (int column = 0; column < Columns; column += kPanel<T>) {
        if (column + kPanel<T> > Columns && column + unit * kUnit >= Columns) break;
        // What isn't read is filled with zeros.
        const int bytes = column + kPanel<T> <= Width
                              ? 16
                              : max(0, min(16, 16 / kUnit * (Width - column) - 16 * unit));
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                         to + column / kPanel<T> * 128 * Rows),
                     "l"(from + column), "r"(r < rowsLeft ? bytes : 0)
                     : "memory");
      }
    }
  }
};

// ---- mma.sync -----------------------------------------------------------------------------------

// d (16 x 8) += a (16 x 16) b (16 x 8)
template <class T> struct Mma;
#define DEFINE_MMA(type)                                                                           \
  template <> struct Mma<type> {                                                                   \
    static INLINE void run(float* d, const u32* a, const u32* b) {                                 \
      asm("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32"                          \
          " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                         \
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                     \
    }                                                                                              \
  };
DEFINE_MMA(f16)
DEFINE_MMA(bf16)
// Over 32 columns, with the bits of integers in d.
template <> struct Mma<i8> {
  static INLINE void run(float* d, const u32* a, const u32* b) {
    int sums[]{__float_as_int(d[0]), __float_as_int(d[1]), __float_as_int(d[2]),
               __float_as_int(d[3])};
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    UNROLL for (int i = 0; i < 4; ++i)
      d[i] = __int_as_float(sums[i]);
  }
};

template <class T, int Rows, int Columns>
INLINE void fragmentOf(u32* x, const Tile<T, Rows, Columns>& a, int m, int k) {
  UNROLL for (int i = 0; i < 4; ++i)
    x[i] = a.x[(m * Columns / kStep<T> + k) * 4 + i];
}
template <class T, int Rows, int Columns, int Pitch>
INLINE void fragmentOf(u32* x, Shared<T, Rows, Columns, Pitch> a, int m, int k) {
  loadFragment(x, a.fragmentAddress(m, k));
}

// As loadFragment, with each 8x8 matrix transposed.
INLINE void loadFlipped(u32* x, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(address)
               : "memory");
}

// The B operands of two mma, for the n-th 16 columns of the product and step k of the contraction.
template <bool Transposed, class Matrix> INLINE void fragmentsOfB(u32* x, Matrix b, int n, int k) {
  const int lane = laneIndex();
  if constexpr (Transposed) {
    loadFragment(x, b.unitAddress(lane % 8 + lane / 16 * 8, lane / 8 % 2, 16 * n, k));
  } else {
    loadFlipped(x, b.unitAddress(lane % 16, lane / 16, 16 * k, n));
  }
}

// a b + d, or with Transposed, a b^T + d.
template <bool Transposed, class A, class T, int BRows, int BColumns, int Pitch, int Rows,
          int Columns>
INLINE Tile<float, Rows, Columns> multiply(const A& a, Shared<T, BRows, BColumns, Pitch> b,
                                           Tile<float, Rows, Columns> d) {
  UNROLL for (int k = 0; k < (Transposed ? BColumns : BRows) / kStep<T>; ++k) {
    u32 left[Rows / 16][4];
    UNROLL for (int m = 0; m < Rows / 16; ++m)
      fragmentOf(left[m], a, m, k);
    UNROLL for (int n = 0; n < Columns / 16; ++n) {
      u32 right[4];
      fragmentsOfB<Transposed>(right, b, n, k);
      UNROLL for (int i = 0; i < Rows / 8; ++i)
        Mma<T>::run(d.x + i / 2 * Columns / 2 + 8 * n + i % 2 * 4, left[i / 2], right + i % 2 * 2);
    }
  }
  if constexpr (kSame<T, i8>)
    return map<Tile<float, Rows, Columns>>([](float x) { return float(__float_as_int(x)); }, d);
  else
    return d;
}
