// ---- Hopper: roles ------------------------------------------------------------------------------

template <int N> INLINE void growRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}
template <int N> INLINE void shrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}

// Warpgroup n waits on named barrier n + 1, at which the one before it arrives.
template <int Count> struct PingPong {
  int instance;

  INLINE explicit PingPong(int instance) : instance(instance) {
    if (instance == Count - 1) signal();
  }
  INLINE ~PingPong() {
    if (instance == 0) wait(); // absorbs the last signal
  }
  INLINE void wait() const { asm volatile("bar.sync %0, 256;" ::"r"(instance + 1) : "memory"); }
  INLINE void signal() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(instance == Count - 1 ? 1 : instance + 2) : "memory");
  }
};

// ptxas keeps a warp's values in uniform registers only if it can prove that the warp stays
// together. So one lane acts and all get the result.
INLINE u64 addAsWarp(u64* word, u64 x) {
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; @p atom.global.add.u64 %0, [%1], %0; }"
               : "+l"(x)
               : "l"(word), "r"(laneIndex())
               : "memory");
  return __shfl_sync(~0u, x, 0);
}
INLINE u64 swapAsWarp(u64* word, u64 from, u64 to) {
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; @p atom.global.cas.b64 %0, [%1], %0, %3; }"
               : "+l"(from)
               : "l"(word), "r"(laneIndex()), "l"(to)
               : "memory");
  return __shfl_sync(~0u, from, 0);
}

// Work indices 0 to total - 1, from a word that may hold anything at launch. While a launch runs,
// the word counts down from kKey + total to kKey. Any other value means that no CTA has set it up,
// and that is also how a launch leaves it. Garbage passes for a count by a chance of total / 2^64.
// For ptxas's proof, the loops have a bound, which is never reached.
INLINE int nextWorkIndex(u64* word, int total) {
  constexpr u64 kKey = 0x9e37'79b9'7f4a'7c15;
  constexpr u32 kMostTries = 1u << 30;
  for (u32 tries = 0; ++tries < kMostTries;) {
    u64 seen = addAsWarp(word, ~0ull) - 1;
    if (seen - kKey < u64(total)) return total - 1 - int(seen - kKey);
    while (++tries < kMostTries && seen - kKey - 1 >= u64(total)) {
      const u64 found = swapAsWarp(word, seen, kKey + total);
      if (found == seen) break;
      seen = found;
    }
  }
  __trap();
  return 0;
}

// For a warpgroup. Its first warp spells the index out, five bits at a time, in a barrier's count.
INLINE int nextWorkIndexTogether(u64* word, int total) {
  const int own = uniform(warpInRole()) == 0 ? nextWorkIndex(word, total) : 0;
  int workIndex = 0;
  NO_UNROLL for (int shift = 0; shift < 31 && total >> shift != 0; shift += 5) {
    int digit;
    asm volatile("{ .reg .pred p; setp.lt.s32 p, %1, %2; bar.red.popc.u32 %0, 15, 128, p; }"
                 : "=r"(digit)
                 : "r"(laneIndex()), "r"(own >> shift & 31));
    workIndex |= digit << shift;
  }
  return uniform(workIndex);
}

// ---- Rings with barriers ------------------------------------------------------------------------

// Each slot has 32 bytes of control: a barrier for "full", one for "empty", and a message.
template <int Slots, int Control, int Readers, int WritingWarps = 1> INLINE void setUpRing() {
  for (u32 slot = threadIdx.x; slot < Slots; slot += blockDim.x) {
    const u32 full = sharedBase() + Control + 32 * slot;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(full), "n"(WritingWarps)
                 : "memory");
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(full + 8),
                 "n"(Readers * kRoleWarps)
                 : "memory");
  }
}

template <bool Writes, class Tile> INLINE void exchange(u32& address, Tile& tile) {
  UNROLL for (int i = 0; i < Tile::kWords; i += 2, address += 128 * 8) {
    u32* const x = reinterpret_cast<u32*>(tile.x + i);
    const u32 own = address + threadIdx.x % 128 * 8;
    if constexpr (Writes)
      asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(own), "r"(x[0]), "r"(x[1]) : "memory");
    else
      asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                   : "=r"(x[0]), "=r"(x[1])
                   : "r"(own)
                   : "memory");
  }
}

// threadIdx.x, in a register. ptxas would otherwise ask for it anew, and queue behind the matmuls.
INLINE u32 keptThreadIndex() {
  u32 own;
  asm("shfl.sync.bfly.b32 %0, %1, 0, 31, -1;" : "=r"(own) : "r"(threadIdx.x));
  return own;
}

struct Message {
  int words[4];
};

template <int Depth, int Bytes, int Offset, int Control, int WritingWarps = 1>
struct Port : Buffers<Depth, Bytes, Offset> {
  static constexpr int kWritingWarps = WritingWarps;
  struct Position {
    u32 slot, phase;
  };
  u32 control, copied = 0, thread = keptThreadIndex();
  int warp = WritingWarps == 1 ? 0 : uniform(warpInRole()); // among the writer's
  Position writing{0, 1}, reading{0, 0};                    // the writer's first lap doesn't wait

  INLINE explicit Port(int bank)
      : Buffers<Depth, Bytes, Offset>(bank), control(sharedBase() + Control + bank * Depth * 32) {}
  INLINE u32 full(Slot slot) const { return control + 32 * slot; }
  INLINE u32 empty(Slot slot) const { return full(slot) + 8; }
  static INLINE Slot advance(Position& position, u32 barrier) {
    asm volatile(
        "{ .reg .pred p;"
        "  RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra RETRY; }" ::"r"(
            barrier),
        "r"(position.phase)
        : "memory");
    const Slot current = position.slot;
    if (++position.slot == Depth) position = {0, position.phase ^ 1};
    return current;
  }

  // One lane acts for each warp of the writer. What only one of them must do falls to the first.
  INLINE bool leads() const { return warp == 0; }
  INLINE Slot acquire() { return advance(writing, empty(writing.slot)); }
  INLINE Slot upcoming() const { return writing.slot; } // what that will give
  template <class T, int Rows, int Columns, class Map>
  INLINE void copy(Slot slot, const Map& map, int batch, int head, int row) {
    const Place at[]{{batch, head, row}};
    if (leads()) copyBoxes<Rows, Columns, Rows, kPanel<T>>(slot, 0, map, at);
  }
  // BoxRows rows from each place, to a matrix's rows from `first` on.
  template <int Rows, int Columns, int BoxRows, int Panel, int Boxes, class Map>
  INLINE void copyBoxes(Slot slot, int first, const Map& map, const Place (&at)[Boxes]) {
    copied += Boxes * ((Columns + Panel - 1) / Panel) * BoxRows * 128;
    if (!electOne()) return;
    UNROLL for (int n = 0; n < Boxes; ++n) {
      const u32 to = this->first + slot * Bytes + (first + n * BoxRows) * 128;
      UNROLL for (int column = 0; column < Columns; column += Panel)
        loadBox(to + column / Panel * 128 * Rows, map, at[n], column, full(slot));
    }
  }
  INLINE void post(Slot slot, int a, int b, int c, int d) const {
    if (electOne())
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(full(slot) + 16), "r"(a),
                   "r"(b), "r"(c), "r"(d)
                   : "memory");
  }
  INLINE void publish(Slot slot) {
    if (electOne())
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full(slot)),
                   "r"(copied)
                   : "memory");
    copied = 0;
  }

  INLINE Slot await() { return advance(reading, full(reading.slot)); }
  // One lane reads, as one releases. Its words spread by a reduction, which unlike a shuffle
  // doesn't queue behind the matmuls.
  INLINE Message fetch(Slot slot) const {
    int a = 0, b = 0, c = 0, d = 0;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff;"
                 "  @p ld.shared.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(a), "+r"(b), "+r"(c), "+r"(d)
                 : "r"(full(slot) + 16)
                 : "memory");
    const auto spread = [](int x) { return int(__reduce_add_sync(~0u, u32(x))); };
    return {{spread(a), spread(b), spread(c), spread(d)}};
  }
  // A warpgroup's tiles pass through a slot as they lie in its threads, in runs of words.
  template <class... Tiles> INLINE void put(Slot slot, const Tiles&... tiles) const {
    u32 address = this->first + slot * Bytes;
    (exchange<true>(address, const_cast<Tiles&>(tiles)), ...);
    __syncwarp();
  }
  template <class... Tiles> INLINE void get(Slot slot, Tiles&... tiles) const {
    u32 address = this->first + slot * Bytes;
    (exchange<false>(address, tiles), ...);
    __syncwarp();
  }
  // One lane arrives for each warp.
  INLINE void release(Slot slot) const {
    asm volatile(
        "{ .reg .pred p; setp.eq.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            empty(slot)),
        "r"(laneIndex())
        : "memory");
  }
  // The same, where no register is left to remember the lane in.
  INLINE void releaseByElection(Slot slot) const {
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff;"
                 "  @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(empty(slot))
                 : "memory");
  }
};

INLINE void storeFragment(u32 address, const u32* x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(x[0]),
               "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(address)
               : "memory");
}

INLINE void finishStores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Each warp writes and stores its own 16 rows, so the warpgroup needs no barrier. A warp's rows
// have the same place in the scratch area whatever the tile's width.
template <class T, int Columns, class Map>
INLINE void storeAsync(const Map& map, int batch, int head, int row, int column,
                       const Tile<T, 64, Columns>& in, u32 scratch) {
  const Shared<T, 64, Columns> copy{scratch};
  finishStores();
  __syncwarp();
  UNROLL for (int k = 0; k < Columns / 16; ++k)
    storeFragment(copy.fragmentAddress(0, k), in.x + 4 * k);
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
  const int own = uniform(warpInRole()) * 16;
  if (electOne()) {
    UNROLL for (int panel = 0; panel < Columns; panel += 64)
      storeBox(map, {batch, head, row + own}, column + panel, scratch + (panel + own) * 128);
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
}

// ---- wgmma --------------------------------------------------------------------------------------

// d (64 x N) = a (64 x kStep) b (kStep x N), plus d if `add`. `a` is a descriptor or four
// registers. The emitter writes out the shapes that a kernel uses.
template <class T, int N, bool AInRegisters, bool Transposed, bool FlipsA = false> struct Wgmma;

template <class T> struct SumOf {
  using Type = float;
};
template <> struct SumOf<i8> {
  using Type = int;
};

// A product in flight.
template <int Columns, class Sum = float> struct Pending {
  Tile<Sum, 64, Columns> tile;
};

// Keeps the C++ compiler from moving reads or writes of a tile across a fence or a wait.
template <int Columns> INLINE void pin(Tile<float, 64, Columns>& tile) {
  UNROLL for (int i = 0; i < tile.kWords; ++i)
    asm volatile("" : "+f"(tile.x[i])::"memory");
}

template <int Columns> INLINE void pin(Tile<int, 64, Columns>& tile) {
  UNROLL for (int i = 0; i < tile.kWords; ++i)
    asm volatile("" : "+r"(tile.x[i])::"memory");
}

// The low word of the descriptor for step k of a contraction along a matrix's columns, or down its
// rows. The high word is always 0x40000040: the 128-byte swizzle, and 1024 bytes for eight rows.
template <bool AlongColumns, class T, int Rows, int Columns, int Pitch>
INLINE u32 descriptorOf(Shared<T, Rows, Columns, Pitch> matrix, int k) {
  constexpr u32 kLeading = AlongColumns ? 16 : Pitch * 128;
  const u32 step = AlongColumns ? k / 4 * Pitch * 128 + k % 4 * 32 : k * 16 * 128;
  return matrix.address / 16 + (step / 16 + (kLeading / 16 << 16));
}

template <class T, int Columns> INLINE const u32* operandA(const Tile<T, 64, Columns>& a, int k) {
  return a.x + 4 * k;
}
template <class T, int Columns, int Pitch>
INLINE u32 operandA(Shared<T, 64, Columns, Pitch> a, int k) {
  return descriptorOf<true>(a, k);
}

// The transpose of a square `a`.
template <class Matrix> struct Flipped {
  Matrix matrix;
};
template <class Matrix> INLINE Flipped<Matrix> flipped(Matrix a) { return {a}; }
template <class Matrix> INLINE u32 operandA(Flipped<Matrix> a, int k) {
  return descriptorOf<false>(a.matrix, k);
}
template <class A> constexpr bool kIsFlipped = false;
template <class Matrix> constexpr bool kIsFlipped<Flipped<Matrix>> = true;

template <bool Transposed, class A, class T, int Rows, int Columns, int Pitch, int N, class Sum>
INLINE void startSteps(const A& a, Shared<T, Rows, Columns, Pitch> b, Pending<N, Sum>& d,
                       bool keep) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int k = 0; k < (Transposed ? Columns : Rows) / kStep<T>; ++k)
    Wgmma<T, N, sizeof(A) != sizeof(u32), Transposed, kIsFlipped<A>>::run(
        d.tile.x, operandA(a, k), descriptorOf<Transposed>(b, k), k > 0 || keep);
}

// Starts a b + d, or with Transposed, a b^T + d. Where `keep` is false, d counts as zero.
template <bool Transposed, class A, class B, int N, class Sum>
INLINE Pending<N, Sum> multiplyAsync(const A& a, B b, Pending<N, Sum> d, bool keep = true) {
  startSteps<Transposed>(a, b, d, keep);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  return d;
}
template <bool Transposed, class A, class B, int N>
INLINE Pending<N> multiplyAsync(const A& a, B b, Tile<float, 64, N> d) {
  pin(d);
  return multiplyAsync<Transposed>(a, b, Pending<N>{d});
}
template <bool Transposed, class A, class T, int Rows, int Columns, int Pitch>
INLINE auto multiplyAsync(const A& a, Shared<T, Rows, Columns, Pitch> b) {
  Pending<Transposed ? Rows : Columns, typename SumOf<T>::Type> garbage;
  return multiplyAsync<Transposed>(a, b, garbage, false);
}

// A row that a further step adds to a product: its terms in shared memory, and this thread's share
// of the ones that pick them out. That step comes last, so the others round as they do without it.
struct Addend {
  u32 address, ones;
};
template <bool Transposed, class A, class T, int Rows, int Columns, int Pitch>
INLINE auto multiplyAsync(const A& a, Shared<T, Rows, Columns, Pitch> b, Addend row) {
  constexpr int N = Transposed ? Rows : Columns;
  Pending<N> d;
  u32 ones[]{row.ones, row.ones, 0, 0};
  asm volatile("" : "+r"(ones[0]), "+r"(ones[1]), "+r"(ones[2]), "+r"(ones[3]));
  startSteps<Transposed>(a, b, d, false);
  Wgmma<Addend, N, true, true>::run(d.tile.x, ones, row.address / 16, true);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  return d;
}

template <int Leaving, int Columns, class Sum>
INLINE Tile<float, 64, Columns> waitFor(Pending<Columns, Sum> product) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Leaving) : "memory");
  pin(product.tile);
  if constexpr (kSame<Sum, float>)
    return product.tile;
  else
    return map<Tile<float, 64, Columns>>([](int x) { return float(x); }, product.tile);
}
