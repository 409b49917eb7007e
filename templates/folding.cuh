// ---- Folding chunks of keys ---------------------------------------------------------------------

// An `outer` that counts for nothing may hold anything.
INLINE float folded(float outer, float earlier, float x, float own) {
  return fmaf(earlier == 0 ? 0 : outer, earlier, __fmul_rn(x, own));
}

// A tile in local memory. NVRTC would put it in registers, if it could follow the address.
template <class Sums> struct Spilled {
  float4 runs[Sums::kWords / 4];

  INLINE float4* hidden() {
    float4* address = runs;
    asm volatile("" : "+l"(address));
    return address;
  }
};

template <class Sums, class Rows>
INLINE Sums foldInto(Spilled<Sums>& outer, Sums sums, const Rows& earlier, const Rows& own) {
  const float4* const runs = outer.hidden();
  UNROLL for (int i = 0; i < Sums::kWords; i += 4) {
    const float4 run = runs[i / 4];
    const float x[]{run.x, run.y, run.z, run.w};
    UNROLL for (int n = 0; n < 4; ++n) {
      const int r = i / (2 * Sums::C) * 2 + n / 2;
      sums.x[i + n] = folded(x[n], earlier.x[r], sums.x[i + n], own.x[r]);
    }
  }
  return sums;
}

template <class Sums, class Rows>
INLINE Sums foldInto(Spilled<Sums>& outer, Sums sums, const Rows& earlier, const Rows& own,
                     bool isDue) {
  if (!isDue)
    return map<Sums>([](float x, float factor) { return __fmul_rn(x, factor); }, sums, own);
  sums = foldInto(outer, sums, earlier, own);
  float4* const runs = outer.hidden();
  UNROLL for (int i = 0; i < Sums::kWords; i += 4)
    runs[i / 4] = {sums.x[i], sums.x[i + 1], sums.x[i + 2], sums.x[i + 3]};
  return filled<Sums>(0);
}
