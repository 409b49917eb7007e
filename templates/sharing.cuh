// ---- Hopper: what a gradient's roles pass to each other -----------------------------------------

// Where the producer has four warps, the first starts the copies, and each row falls to another. So
// all wait for memory at the same time.
template <int Index, class Ring> INLINE bool tabulates(const Ring& ring) {
  return Ring::kWritingWarps == 1 || ring.warp == 1 + Index % 3;
}

// A row's columns lie so that each thread finds its own in runs of four.
template <int Columns, int Index, class Ring, class F>
INLINE void tabulate(const Ring& ring, Slot slot, int first, F f) {
  if (!tabulates<Index>(ring)) return;
  UNROLL for (int n = 0; n < Columns; n += 32) {
    const int column = Columns % 32 == 0 ? n + laneIndex() : min(n + laneIndex(), Columns - 1);
    const int place = column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2;
    const auto x = f(first + column);
    asm volatile(
        "st.shared.b32 [%0], %1;" ::"r"(ring.addressOf(slot) + 4 * (Index * Columns + place)),
        "r"(reinterpret_cast<const u32&>(x)));
  }
  __syncwarp();
}

template <class Out, int Index, class Ring> INLINE Out tabulated(const Ring& ring, Slot slot) {
  Out out;
  u32* const x = reinterpret_cast<u32*>(out.x);
  UNROLL for (int i = 0; i < Out::C; i += 4)
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[i]), "=r"(x[i + 1]), "=r"(x[i + 2]), "=r"(x[i + 3])
                 : "r"(ring.addressOf(slot) + 16 * (Index * Out::C + i + ring.thread % 4))
                 : "memory");
  return out;
}

// A column of addends has 16 bytes: for each of two numbers, three bf16 that add up to it exactly.
// The producer's few registers make its look-ups wait for each other, so a lane's columns lie
// together, and the first step brings them all into the L1 cache. Their order spreads the banks.
template <int Columns, int Index, class Ring, class F>
INLINE void tabulateAddend(const Ring& ring, Slot slot, int first, F f) {
  if (!tabulates<Index>(ring)) return;
  constexpr int kSteps = Columns / 32, kOrders = kSteps & -kSteps;
  UNROLL for (int n = 0; n < kSteps; ++n) {
    const auto rest = [](float x) { return x - __uint_as_float(__float_as_uint(x) & 0xffff0000); };
    const int column = laneIndex() * kSteps + (n ^ laneIndex() * kSteps / 8 % kOrders);
    const float x = f(first + column);
    const u32 words[]{__byte_perm(__float_as_uint(x), __float_as_uint(rest(x)), 0x7632),
                      __float_as_uint(rest(rest(x))) >> 16};
    asm volatile(
        "st.shared.v2.u32 [%0], {%1, %2};" ::"r"(ring.addressOf(slot) + 16 * column + 8 * Index),
        "r"(words[0]), "r"(words[1])
        : "memory");
  }
}

template <int Index, class Ring> INLINE Addend addendIn(const Ring& ring, Slot slot) {
  return {ring.addressOf(slot), ring.thread % 4 / 2 == Index ? 0x3f803f80u : 0u};
}

// Each tile is a panel. The swizzle comes last, so that one offset serves all the stores.
template <class Ring, class... T>
INLINE void writeTiles(const Ring& ring, Slot slot, const Tile<T, 64, 64>&... tiles) {
  const u32 own = Shared<f16, 64, 64>{ring.addressOf(slot)}.unitAddress(
      ring.thread / 32 % 4 * 16 + ring.thread % 16, ring.thread / 16 % 2, 0, 0);
  const u32* const words[]{tiles.x...};
  UNROLL for (int k = 0; k < 4 * int(sizeof...(T)); ++k)
    storeFragment((own ^ k % 4 * 32) + k / 4 * 64 * 128, words[k / 4] + k % 4 * 4);
}

// Beside bf16, a residue is the low half of the float's bits, which is negative exactly where the
// high half was rounded up. One number in 2^17 is a tie that was rounded down, and comes back a
// last place too small. ptxas would keep each unpacked element for `restored`, and spill, so beside
// f16 this unpacks its negation.
template <class T, int Columns>
INLINE Tile<bf16, 64, Columns> residueOf(const Tile<float, 64, Columns>& exact,
                                         const Tile<T, 64, Columns>& rounded) {
  Tile<bf16, 64, Columns> out;
  UNROLL for (int i = 0; i < out.kWords; ++i) {
    float low = exact.x[2 * i], high = exact.x[2 * i + 1];
    if constexpr (kSame<T, f16>) {
      u32 negated;
      asm("neg.f16x2 %0, %1;" : "=r"(negated) : "r"(rounded.x[i]));
      low += Format<f16>::unpack(negated, 0), high += Format<f16>::unpack(negated, 1);
    }
    asm volatile("prmt.b32 %0, %1, %2, %3;"
                 : "=r"(out.x[i])
                 : "r"(__float_as_uint(low)), "r"(__float_as_uint(high)),
                   "n"(kSame<T, f16> ? 0x7632 : 0x5410));
  }
  return out;
}

template <class T, int Columns>
INLINE Tile<float, 64, Columns> restored(const Tile<T, 64, Columns>& rounded,
                                         const Tile<bf16, 64, Columns>& residue) {
  Tile<float, 64, Columns> out;
  UNROLL for (int i = 0; i < residue.kWords; ++i) {
    const u32 pair = rounded.x[i], rest = residue.x[i];
    if constexpr (kSame<T, f16>) {
      out.x[2 * i] = Format<f16>::unpack(pair, 0) + __uint_as_float(rest << 16);
      out.x[2 * i + 1] = Format<f16>::unpack(pair, 1) + __uint_as_float(rest);
    } else {
      out.x[2 * i] = __uint_as_float((pair << 16) + short(rest));
      out.x[2 * i + 1] = __uint_as_float((pair & 0xffff0000) + (int(rest) >> 16));
    }
  }
  return out;
}

INLINE void fenceForMatmuls() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// In a tiled buffer, each 8 rows hold their 16 columns at a time as a warp's registers do: four
// floats for each lane. So one instruction covers 512 bytes in two stretches, from any first row.
// This is where a thread's own row `row` begins; its other lies 8 rows on.
INLINE float* tiledAddress(const View<float, 4>& sums, int batch, int head, int row, int column) {
  return sums.rowAt(batch, head, row & ~7) + ((row & 7) * 16 + laneIndex() % 4 * 4 + column * 8);
}

template <int Columns>
INLINE void addToTiled(const Tile<float, 64, Columns>& in, const View<float, 4>& sums, int batch,
                       int head, int row, int column, int end) {
  row += rowOf(0);
  float* const first = tiledAddress(sums, batch, head, row, column);
  UNROLL for (int r = 0; r < 2; ++r) {
    float* const own = first + 8 * r * sums.strides[2];
    UNROLL for (int k = 0; k < Columns / 16; ++k) {
      const float* const x = in.x + 8 * k + 2 * r;
      asm volatile("{ .reg .pred p; setp.lt.s32 p, %5, %6;"
                   "  @p red.global.add.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(own + 128 * k),
                   "f"(x[0]), "f"(x[1]), "f"(x[4]), "f"(x[5]), "r"(row + 8 * r), "r"(end)
                   : "memory");
    }
  }
}

template <int Columns>
INLINE Tile<float, 64, Columns> collectTiled(const View<float, 4>& sums, int batch, int head,
                                             int row) {
  Tile<float, 64, Columns> out;
  UNROLL for (int i = 0; i < Columns / 8; ++i) {
    float* const x = out.x + i / 2 * 8 + i % 2 * 2;
    asm volatile("ld.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x[0]), "=f"(x[1]), "=f"(x[4]), "=f"(x[5])
                 : "l"(tiledAddress(sums, batch, head, row + rowOf(i % 2), 0) + i / 2 * 128));
  }
  return out;
}
