// ---- Codes of 8 bits and fewer ------------------------------------------------------------------

using i8 = signed char;
struct e4m3;
struct e5m2;
template <> struct Stored<e4m3> {
  using Element = u8;
};
template <> struct Stored<e5m2> {
  using Element = u8;
};

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

// Two 8-bit floats as two f16, which hold them exactly.
template <class Code> INLINE u32 widenPair(u32 word, int half) {
  const u32 spread = __byte_perm(word, 0, half ? 0x3424 : 0x1404);
  if constexpr (kSame<Code, e5m2>) return spread;
  u32 pair;
#if __CUDA_ARCH__ >= 890
  if constexpr (kCapability >= 89) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(word >> 16 * half)));
    return pair;
  }
#endif
  // A size of all ones carries into the exponent's top bit, and so stays NaN.
  const u32 size = spread >> 1 & 0x3f803f80, nan = (size + 0x00800080) & 0x40004000;
  asm("mul.f16x2 %0, %1, %2;"
      : "=r"(pair)
      : "r"(size | nan | (spread & 0x80008000)), "r"(0x5c005c00));
  return pair;
}

// Code n of a run of signed integers. Under this exponent, a float's last place is 1.
template <int Bits> INLINE float widenInteger(const u32* words, int n) {
  constexpr u32 kSign = 1 << (Bits - 1);
  const int word = n * Bits / 32, shift = n * Bits % 32;
  const u32 bits = __funnelshift_r(words[word], words[word + (shift + Bits > 32)], shift);
  return __uint_as_float((bits & (2 * kSign - 1)) ^ (0x4b000000 | kSign)) - (0x1p23f + kSign);
}

// 16 codes as eight pairs of T.
template <class T, class Code, int Bits, bool Scaled>
INLINE void decodeRun(u32* pairs, const u32* words, float scale) {
  UNROLL for (int n = 0; n < 8; ++n) {
    float low, high;
    if constexpr (kSame<Code, e4m3> || kSame<Code, e5m2>) {
      pairs[n] = widenPair<Code>(words[n / 2], n % 2);
      if constexpr (kSame<T, f16> && !Scaled) continue;
      low = Format<f16>::unpack(pairs[n], 0), high = Format<f16>::unpack(pairs[n], 1);
    } else {
      low = widenInteger<Bits>(words, 2 * n), high = widenInteger<Bits>(words, 2 * n + 1);
    }
    pairs[n] = Scaled ? Format<T>::pack(low * scale, high * scale) : Format<T>::pack(low, high);
  }
}

// To nearest even. An 8-bit type saturates, and an integer takes NaN as 0.
template <class T> INLINE typename Stored<T>::Element encode(float x) {
  if constexpr (kSame<T, float>) {
    return x;
  } else if constexpr (Format<T>::kPaired) {
    return u16(Format<T>::pack(x, x));
  } else if constexpr (kSame<T, i8> || kSame<T, u8>) {
    return max(min(__float2int_rn(x), kSame<T, i8> ? 127 : 255), kSame<T, i8> ? -128 : 0);
  } else {
    constexpr bool kShort = kSame<T, e4m3>;
    constexpr int kDropped = kShort ? 20 : 21; // bits of a float's fraction
    constexpr float kLeastNormal = kShort ? 0x1p-6f : 0x1p-14f;
    const float size = fminf(fabsf(x), kShort ? 448.0f : 57344.0f);
    // In a sum with this, a float's last place is the code's.
    const float anchor =
        fmaxf(__uint_as_float(__float_as_uint(size) & 0x7f800000), kLeastNormal) * (1 << kDropped);
    const float rounded = __fadd_rn(__fadd_rn(size, anchor), -anchor);
    const u32 code = __float_as_uint(rounded * (0x1p-126f / kLeastNormal)) >> kDropped;
    return (x != x ? 0x7f : code) | (__float_as_uint(x) >> 24 & 0x80);
  }
}

// Codes, with a scale for each Group of them, or with a Group of 0, none.
template <int Bits, int Group, class Code, class Scale> struct Dequantized {
  View<Code, 4> codes;
  View<Scale, 4> scales;
};
template <int Bits, int Group, class Code, class Scale = float>
INLINE auto dequantized(const View<Code, 4>& codes, const View<Scale, 4>& scales = {}) {
  return Dequantized<Bits, Group, Code, Scale>{codes, scales};
}
