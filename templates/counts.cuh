// ---- Counts, by which the CTAs of one launch tell each other of their work ----------------------

template <bool Releases> INLINE void signalCount(const View<int, 1>& counts, int index) {
  __syncwarp();
  if constexpr (Releases)
    asm volatile(
        "{ .reg .pred p; setp.eq.b32 p, %1, 0; @p red.release.gpu.global.add.s32 [%0], 1; }" ::"l"(
            counts.data + index),
        "r"(laneIndex())
        : "memory");
  else
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %1, 0; @p red.global.add.s32 [%0], 1; }" ::"l"(
                     counts.data + index),
                 "r"(laneIndex())
                 : "memory");
}

INLINE int countAt(const View<int, 1>& counts, int index) {
  int count;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
               : "=r"(count)
               : "l"(counts.data + index)
               : "memory");
  return uniform(count);
}

// ptxas keeps a warp's values in uniform registers only behind a loop with a bound.
INLINE int awaitCount(const View<int, 1>& counts, int index, int least, int passed) {
  NO_UNROLL for (u32 tries = 0; least > 0 && countAt(counts, index) < least;) {
    if (++tries == 1u << 31) __trap();
    asm volatile("nanosleep.u32 100;");
  }
  asm volatile("" : "+r"(passed)::"memory");
  return passed;
}
