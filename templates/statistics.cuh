// ---- A gradient's row statistics, on their way through shared memory ----------------------------

// Where the producer has four warps, the first starts the copies, and each row falls to another. So
// all wait for memory at the same time.
template <int Index, class Ring> INLINE bool tabulates(const Ring& ring) {
  return Ring::kWritingWarps == 1 || ring.warp == 1 + Index % 3;
}

// A row's columns lie so that each thread finds its own in runs of four.
template <int Columns, int Index, class Ring, class F>
INLINE void tabulate(const Ring& ring, Slot slot, int first, F f) {
  if constexpr (kRoleWarps > 1)
    if (!tabulates<Index>(ring)) return;
  UNROLL for (int n = 0; n < Columns; n += 32) {
    // Warps in lockstep take turns.
    if (kRoleWarps == 1 &&
        threadIdx.x / 32 != (Index * ((Columns + 31) / 32) + n / 32) % Ring::kWritingWarps)
      continue;
    const int column = Columns % 32 == 0 ? n + laneIndex() : min(n + laneIndex(), Columns - 1);
    const int place = column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2;
    const auto x = f(first + column);
    asm volatile(
        "st.shared.b32 [%0], %1;" ::"r"(ring.addressOf(slot) + 4 * (Index * Columns + place)),
        "r"(reinterpret_cast<const u32&>(x)));
  }
  __syncwarp();
}

template <class Out> INLINE Out rowFrom(u32 address) {
  Out out;
  u32* const x = reinterpret_cast<u32*>(out.x);
  UNROLL for (int i = 0; i < Out::C; i += 4)
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[i]), "=r"(x[i + 1]), "=r"(x[i + 2]), "=r"(x[i + 3])
                 : "r"(address + 16 * i)
                 : "memory");
  return out;
}

template <class Out, int Index, class Ring> INLINE Out tabulated(const Ring& ring, Slot slot) {
  return rowFrom<Out>(ring.addressOf(slot) + 16 * (Index * Out::C + ring.thread % 4));
}

template <class Out, int Index, class Ring>
INLINE Out tabulated(const Ring& ring, Slot slot, int half) {
  return rowFrom<Out>(ring.addressOf(slot) + 16 * ((2 * Index + half) * Out::C + ring.thread % 4));
}
