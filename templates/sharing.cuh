// ---- Hopper: what a gradient's roles pass to each other -----------------------------------------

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
