// ---- Codes of 8 bits and fewer ------------------------------------------------------------------

template <class T> INLINE u32 fmaOfPairs(u32 a, u32 b, u32 c) {
  u32 d;
  if constexpr (kSame<T, f16>)
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// Two 8-bit floats as two f16, which hold them exactly.
template <class Code> INLINE u32 widenPair(u32 word, int half) {
  const u32 spread = __byte_perm(word, 0, half ? 0x3424 : 0x1404);
  if constexpr (kSame<Code, e5m2>) return spread;
#if __CUDA_ARCH__ >= 890
  if constexpr (kCapability >= 89) {
    u32 pair;
    if (half)
      asm("{ .reg .b16 x, y; mov.b32 {x, y}, %1; cvt.rn.f16x2.e4m3x2 %0, y; }"
          : "=r"(pair)
          : "r"(word));
    else
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(word)));
    return pair;
  }
#endif
  // A size of all ones carries into the exponent's top bit, and so stays NaN.
  const u32 size = spread >> 1 & 0x3f803f80, nan = (size + 0x00800080) & 0x40004000;
  return fmaOfPairs<f16>(size | nan | (spread & 0x80008000), 0x5c005c00, 0x80008000);
}

// Code n of a run of signed integers. Under this exponent, a float's last place is 1.
template <int Bits> INLINE float widenInteger(const u32* words, int n) {
  constexpr u32 kSign = 1 << (Bits - 1);
  if constexpr (Bits == 8)
    return __uint_as_float(__byte_perm(words[n / 4] ^ 0x80808080, 0x4b000000, 0x7440 + n % 4)) -
           (0x1p23f + kSign);
  const int word = n * Bits / 32, shift = n * Bits % 32;
  const u32 bits = __funnelshift_r(words[word], words[word + (shift + Bits > 32)], shift);
  return __uint_as_float((bits & (2 * kSign - 1)) ^ (0x4b000000 | kSign)) - (0x1p23f + kSign);
}

// Codes 2 n and 2 n + 1 of a run, as a pair of T.
template <class T, class Code, int Bits, bool Scaled>
INLINE u32 decodePair(const u32* words, int n, float scale) {
  float low, high;
  if constexpr (kSame<Code, e4m3> || kSame<Code, e5m2>) {
    const u32 pair = widenPair<Code>(words[n / 2], n % 2);
    if constexpr (kSame<T, f16> && !Scaled) return pair;
    low = Format<f16>::unpack(pair, 0), high = Format<f16>::unpack(pair, 1);
  } else {
    low = widenInteger<Bits>(words, 2 * n), high = widenInteger<Bits>(words, 2 * n + 1);
  }
  return Scaled ? Format<T>::pack(low * scale, high * scale) : Format<T>::pack(low, high);
}

// (x & Mask) ^ Flip, in both halves. ptxas would take two instructions for two constants.
template <u32 Mask, u32 Flip> INLINE u32 maskAndFlip(u32 x) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "n"(Mask * 0x10001), "n"(Flip * 0x10001));
  return x;
}

// The integer codes at the low ends of both halves, as a pair of T. The sign of a byte lies past a
// bf16's fraction, where it doubles what is subtracted.
template <class T, int Bits> INLINE u32 integersOf(u32 both) {
  constexpr u32 kSign = 1 << (Bits - 1), kOnes = kSame<T, f16> ? 0x3c003c00 : 0x3f803f80;
  constexpr u32 kBase = kSame<T, f16> ? 0x6400 : 0x4300; // whose last place is 1
  if constexpr (kSame<T, bf16> && Bits == 8)
    return fmaOfPairs<T>(maskAndFlip<kSign - 1, kBase>(both), kOnes,
                         maskAndFlip<kSign, kBase | 0x8000>(both));
  return fmaOfPairs<T>(maskAndFlip<2 * kSign - 1, kBase | kSign>(both), kOnes,
                       (kBase | kSign | 0x8000) * 0x10001);
}

// The same for codes 2 n and 2 n + 1 of a run.
template <class T, int Bits> INLINE u32 widenIntegers(const u32* words, int n) {
  const auto alignedAt = [&](int bit) { // the word in which the code at that bit begins a byte
    return __funnelshift_r(words[bit / 32], words[min(bit / 32 + 1, Bits / 2 - 1)], bit % 8);
  };
  const int low = 2 * n * Bits, high = low + Bits;
  return integersOf<T, Bits>(
      __byte_perm(alignedAt(low), alignedAt(high), low / 8 % 4 | (4 + high / 8 % 4) << 8));
}

// A run of 16 codes as eight pairs of T, each rounded once. Integers with a 16-bit scale are
// multiplied in pairs: an f16 is a bf16 plus three bits, whose product with a code is exact.
template <class T, class Code, int Bits, class Scale, bool Scaled>
INLINE void decodeRun(u32* pairs, const u32* words, float scale) {
  constexpr bool kIsInteger = !kSame<Code, e4m3> && !kSame<Code, e5m2>;
  if constexpr (kIsInteger && Scaled && Format<Scale>::kPaired &&
                (kSame<T, f16> ? kSame<Scale, f16> : Bits < 8)) {
    const float head = kSame<T, Scale> ? scale : __uint_as_float(__float_as_uint(scale) & ~0xffff);
    const u32 heads = Format<T>::pack(head, head), zeros = 0x80008000;
    const u32 tails = Format<T>::pack(scale - head, scale - head);
    UNROLL for (int n = 0; n < 8; ++n) {
      const u32 codes = widenIntegers<T, Bits>(words, n);
      pairs[n] =
          fmaOfPairs<T>(codes, heads, kSame<T, Scale> ? zeros : fmaOfPairs<T>(codes, tails, zeros));
    }
  } else {
    UNROLL for (int n = 0; n < 8; ++n)
      pairs[n] = decodePair<T, Code, Bits, Scaled>(words, n, scale);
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
  static constexpr int kTail = 0;
};
template <int Bits, int Group, class Code, class Scale = float>
INLINE auto dequantized(const View<Code, 4>& codes, const View<Scale, 4>& scales = {}) {
  return Dequantized<Bits, Group, Code, Scale>{codes, scales};
}

// Each row goes on with Tail numbers.
template <class Codes, int Tail, class T> struct WithTail : Codes {
  View<T, 4> tail;
  static constexpr int kTail = Tail;
};
template <int Bits, int Group, int Tail, class Code, class Scale, class T>
INLINE auto dequantized(const View<Code, 4>& codes, const View<Scale, 4>& scales,
                        const View<T, 4>& tail) {
  return WithTail<Dequantized<Bits, Group, Code, Scale>, Tail, T>{{codes, scales}, tail};
}

// From the low bits of a word. A byte is e8m0.
template <class Scale> INLINE float scaleFrom(u32 bits) {
  if constexpr (Format<Scale>::kPaired) return Format<Scale>::unpack(bits, 0);
  if constexpr (kSame<Scale, u8>) bits = bits << 23 | u32(bits == 0 || bits == 255) << 22;
  return __uint_as_float(bits);
}
