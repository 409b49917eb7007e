// Operations on one float, written so that loops over them vectorize.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

namespace attnc::interpreter {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

inline std::uint32_t bitsOf(float x) { return std::bit_cast<std::uint32_t>(x); }
inline float floatOf(std::uint32_t bits) { return std::bit_cast<float>(bits); }

inline float roundToBf16(float x) {
  const std::uint32_t bits = bitsOf(x);
  return std::isnan(x) ? kNan : floatOf((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

inline float roundToF16(float x) {
  const float size = std::abs(x);
  // In a sum with this, the last place of an f32 is the last place that an f16 has for `size`.
  const float anchor = std::max(floatOf(bitsOf(size) & 0x7f800000), 0x1p-14F) * 0x1p13F;
  return std::copysign(size < 65520.0F ? (size + anchor) - anchor : size * kInfinity, x);
}

/// It saturates.
inline float roundToE4M3(float x) {
  const float size = std::min(std::abs(x), 448.0F);
  const float anchor = std::max(floatOf(bitsOf(size) & 0x7f800000), 0x1p-6F) * 0x1p20F;
  return std::copysign((size + anchor) - anchor, x);
}

inline float decodeBf16(std::uint16_t bits) { return floatOf(std::uint32_t{bits} << 16); }
inline std::uint16_t encodeBf16(float x) { return bitsOf(roundToBf16(x)) >> 16; }

inline float decodeF16(std::uint16_t bits) {
  const std::int32_t rest = bits & 0x7fff;
  const float normal = floatOf((rest << 13) + (rest >= 0x7c00 ? 0x70000000 : 0x38000000));
  const float size = rest < 0x400 ? static_cast<float>(rest) * 0x1p-24F : normal;
  return floatOf(bitsOf(size) | (bits & 0x8000U) << 16);
}

inline std::uint16_t encodeF16(float x) {
  const float size = std::abs(roundToF16(x));
  std::uint32_t rest = std::isnan(x) ? 0x7e00 : 0x7c00;
  if (size < 0x1p-14F)
    rest = static_cast<std::int32_t>(size * 0x1p24F);
  else if (size < kInfinity)
    rest = (bitsOf(size) - 0x38000000) >> 13;
  return rest | (bitsOf(x) >> 16 & 0x8000);
}

inline float decodeE5M2(std::uint8_t bits) { return decodeF16(bits << 8); }
inline float decodeE4M3(std::uint8_t bits) {
  return (bits & 0x7f) == 0x7f ? kNan : decodeF16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
}

/// To nearest even, and no further than `most`, for a float whose exponent is an f16's.
inline std::uint16_t encodeShortF16(float x, int fractionBits, float most) {
  const float size = std::min(std::abs(x), most);
  const float anchor = std::max(floatOf(bitsOf(size) & 0x7f800000), 0x1p-14F) *
                       static_cast<float>(1 << (23 - fractionBits));
  return encodeF16(std::copysign((size + anchor) - anchor, x));
}

inline std::uint8_t encodeE5M2(float x) {
  return std::isnan(x) ? 0x7f : encodeShortF16(x, 2, 57344) >> 8;
}
inline std::uint8_t encodeE4M3(float x) {
  const std::uint16_t bits = encodeShortF16(x / 256, 3, 448.0F / 256);
  return std::isnan(x) ? 0x7f : (bits >> 8 & 0x80) | (bits >> 7 & 0x7f);
}

/// To the nearest integer of type `T`, with ties to even and NaN as 0.
template <typename T> T encodeInteger(float x) {
  constexpr float kLeast = std::numeric_limits<T>::min(), kMost = std::numeric_limits<T>::max();
  return std::isnan(x) ? 0 : static_cast<T>(std::nearbyint(std::clamp(x, kLeast, kMost)));
}

/// The larger or smaller of two numbers, or the one that isn't NaN.
inline float maxNumber(float a, float b) { return b > a || std::isnan(a) ? b : a; }
inline float minNumber(float a, float b) { return b < a || std::isnan(a) ? b : a; }

/// 2^x to within two units in the last place, and zero where that is subnormal.
inline float flushingExp2(float x) {
  const float clamped = minNumber(maxNumber(x, -126.0F), 128.0F);
  const float whole = std::floor(clamped + 0.5F), rest = clamped - whole;
  float power = 0; // Taylor's series: the coefficients are ln(2)^n / n!
  for (const float coefficient : {1.52527338e-5F, 1.54035304e-4F, 1.33335581e-3F, 9.61812911e-3F,
                                  5.55041087e-2F, 2.40226507e-1F, 6.93147181e-1F, 1.0F})
    power = power * rest + coefficient;
  const auto exponent = static_cast<std::uint32_t>(static_cast<std::int32_t>(whole));
  const float result = floatOf(bitsOf(power) + (exponent << 23));
  return std::isnan(x) ? x : x < -126.0F ? 0.0F : result;
}

} // namespace attnc::interpreter
