// ---- Tensors in global memory -------------------------------------------------------------------

template <class T> struct Stored {
  using Element = T;
};
template <> struct Stored<f16> {
  using Element = u16;
};
template <> struct Stored<bf16> {
  using Element = u16;
};

template <> struct Stored<e4m3> {
  using Element = u8;
};
template <> struct Stored<e5m2> {
  using Element = u8;
};

struct Place {
  int batch, head, row;
};

// Strides count elements. The axes are batch, head, row and column.
template <class T, int Rank> struct View {
  typename Stored<T>::Element* data;
  i64 strides[Rank];
  int sizes[Rank];

  INLINE bool holds(int, int, int row) const { return row < sizes[2]; }
  INLINE auto* rowAt(int batch, int head, int row) const {
    return data + batch * strides[0] + head * strides[1] + row * strides[2];
  }
};

// Into an aligned tensor, or a gather of one, that is Width wide, less what lies outside it.
template <int Width, class Target, class T, int Rows, int Columns>
INLINE void store(const Target& target, int batch, int head, int row, int column,
                  const Tile<T, Rows, Columns>& in) {
  column += firstColumn();
  UNROLL for (int r = 0; r < in.R; ++r) {
    if (!target.holds(batch, head, row + rowOf(r))) continue;
    auto* const out = target.rowAt(batch, head, row + rowOf(r)) + column;
    UNROLL for (int c = 0; c < in.C; c += 2) {
      const int at = columnOf(c), i = in.index(r, c), room = Width - column - at;
      if constexpr (Format<T>::kPaired) {
        if (room > 1)
          *reinterpret_cast<u32*>(out + at) = in.x[i / 2];
        else if (Width % 2 != 0 && room == 1)
          out[at] = u16(in.x[i / 2]);
      } else {
        if (room > 1)
          *reinterpret_cast<float2*>(out + at) = {in.x[i], in.x[i + 1]};
        else if (Width % 2 != 0 && room == 1)
          out[at] = in.x[i];
      }
    }
  }
}

INLINE void store16Bytes(void* address, const u32* x) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(x[0]), "r"(x[1]),
               "r"(x[2]), "r"(x[3])
               : "memory");
}
INLINE void store16Bytes(void* address, const float* x) {
  *static_cast<float4*>(address) = {x[0], x[1], x[2], x[3]};
}

// As `store`, for a tile whose threads have runs of eight columns.
template <int Width, class Target, class T, int Rows, int Columns>
INLINE void storeWide(const Target& target, int batch, int head, int row, int column,
                      const Tile<T, Rows, Columns>& in) {
  constexpr int kPerWord = Format<T>::kPaired ? 2 : 1;
  column += firstColumn<8>();
  UNROLL for (int r = 0; r < in.R; ++r) {
    if (!target.holds(batch, head, row + rowOf(r))) continue;
    auto* const out = target.rowAt(batch, head, row + rowOf(r)) + column;
    UNROLL for (int c = 0; c < in.C; c += 4 * kPerWord) {
      const int at = columnOf<8>(c), room = Width - column - at;
      typename Format<T>::Word run[4];
      UNROLL for (int n = 0; n < 4; ++n)
        run[n] = in.x[in.index(r, c + n * kPerWord) / kPerWord];
      if (room >= 4 * kPerWord) store16Bytes(out + at, run);
      UNROLL for (int n = 0; n < Width % (4 * kPerWord); ++n) {
        if (room != Width % (4 * kPerWord)) break;
        if constexpr (kPerWord == 2)
          out[at + n] = u16(run[n / 2] >> n % 2 * 16);
        else
          out[at + n] = run[n];
      }
    }
  }
}

template <class Target, int Rows>
INLINE void store(const Target& target, int batch, int head, int row,
                  const Tile<float, Rows, 1>& in) {
  UNROLL for (int r = 0; r < in.R; r += 2) {
    const int second = laneIndex() % 2; // two of a row's four lanes write the thread's two rows
    const int own = row + rowOf(r) + 8 * second;
    if (laneIndex() % 4 < 2 && target.holds(batch, head, own))
      *target.rowAt(batch, head, own) = second ? in.x[r + 1] : in.x[r];
  }
}

// Between views of any strides, by the whole grid: a warp takes a row at a time.
template <class T> INLINE void copyElements(const View<T, 4>& from, const View<T, 4>& to) {
  const i64 rows = i64(from.sizes[0]) * from.sizes[1] * from.sizes[2], warps = blockDim.x / 32;
  NO_UNROLL for (i64 n = blockIdx.x * warps + threadIdx.x / 32; n < rows; n += gridDim.x * warps) {
    const i64 heads = n / from.sizes[2];
    const int row = n - heads * from.sizes[2];
    const int batch = u32(heads) / from.sizes[1], head = u32(heads) % from.sizes[1];
    NO_UNROLL for (int c = laneIndex(); c < from.sizes[3]; c += 32)
      to.rowAt(batch, head, row)[c * to.strides[3]] =
          from.rowAt(batch, head, row)[c * from.strides[3]];
  }
}

// ---- Matrices in shared memory ------------------------------------------------------------------

// A matrix is a row of panels, each of Pitch rows of 128 bytes. The 16-byte unit u of row r
// lies at unit u ^ (r % 8), so that neither rows nor columns meet in a bank.

INLINE u32 sharedBase() {
  extern __shared__ __align__(1024) char sharedMemory[];
  return u32(__cvta_generic_to_shared(sharedMemory));
}

template <class T, int Rows, int Columns, int Pitch = Rows> struct Shared {
  static constexpr int kRows = Rows, kColumns = Columns;
  u32 address;

  template <int FewerRows, int FewerColumns>
  INLINE Shared<T, FewerRows, FewerColumns, Pitch> slice(int row, int column) const {
    return {address + row * 128 + column / kPanel<T> * Pitch * 128 +
            (kIsByte<T> ? column % 128 : 0)};
  }
  // Of unit `unit` (0 or 1) in the k-th 16 columns of a row. `row` may differ from lane to lane,
  // and `moreRows`, a multiple of 8, doesn't.
  INLINE u32 unitAddress(int row, int unit, int moreRows, int k) const {
    const u32 offset = row * 128 + (unit ^ row % 8) * 16;
    return address + (offset ^ k % 4 * 32) + moreRows * 128 + k / 4 * Pitch * 128;
  }
  // For this warp's m-th 16 rows and the k-th 16 columns, in the order of an A operand.
  INLINE u32 fragmentAddress(int m, int k) const {
    return unitAddress(warpInRole() * 16 + laneIndex() % 16, laneIndex() / 16, m * 16 * kRoleWarps,
                       k);
  }
};

INLINE void storeShared(u32 address, const u32* x) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x[0]), "r"(x[1]),
               "r"(x[2]), "r"(x[3])
               : "memory");
}

// From an address that is a multiple of any power of two that divides `Alignment`, up to 16.
template <int Count, int Alignment> INLINE void loadWords(u32* x, u32 address) {
  constexpr int kAtOnce = Alignment % 16 == 0 ? 4 : Alignment % 8 == 0 ? 2 : 1;
  UNROLL for (int n = 0; n < Count; n += kAtOnce, x += kAtOnce, address += 4 * kAtOnce) {
    if constexpr (kAtOnce == 4)
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                   : "r"(address)
                   : "memory");
    else if constexpr (kAtOnce == 2)
      asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                   : "=r"(x[0]), "=r"(x[1])
                   : "r"(address)
                   : "memory");
    else
      asm volatile("ld.shared.u32 %0, [%1];" : "=r"(x[0]) : "r"(address) : "memory");
  }
}

INLINE void loadFragment(u32* x, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(address)
               : "memory");
}

template <class T, int Rows, int Columns, int Pitch>
INLINE Tile<T, Rows, Columns> toRegisters(Shared<T, Rows, Columns, Pitch> in) {
  Tile<T, Rows, Columns> out;
  UNROLL for (int i = 0; i < out.kWords / 4; ++i)
    loadFragment(out.x + 4 * i,
                 in.fragmentAddress(i / (Columns / kStep<T>), i % (Columns / kStep<T>)));
  return out;
}

// On Hopper: until the stream's previous kernel has finished, and its writes are visible.
INLINE void awaitPreviousKernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
// The next kernel may begin its own set-up, once all CTAs have said so or ended.
INLINE void admitNextKernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Publishes the rings' barriers, and does both of those.
template <bool Waits = true, bool Releases = true> INLINE void startCta() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if (Waits) awaitPreviousKernel();
  if (Releases) admitNextKernel();
}

// The same for a kernel that needs nothing of the previous one. It must still not end first.
struct OverlappingCta {
  INLINE OverlappingCta() { startCta<false>(); }
  INLINE ~OverlappingCta() {
    if (blockIdx.x == 0 && threadIdx.x == 0) awaitPreviousKernel();
  }
};

// A buffer of a ring, by its number.
using Slot = u32;

// Where a ring's buffers lie: Banks rings of Depth slots of Bytes each, from Offset on.
template <int Depth, int Bytes, int Offset> struct Buffers {
  u32 first;

  INLINE explicit Buffers(int bank) : first(sharedBase() + Offset + bank * Depth * Bytes) {}
  INLINE u32 addressOf(Slot slot) const { return first + slot * Bytes; }
  template <class Matrix> INLINE Matrix view(Slot slot) const { return {addressOf(slot)}; }
};
