#include "tests/simulator/Instructions.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

namespace sim {
namespace {

struct Format {
  int exponentBits, fractionBits;

  [[nodiscard]] int bias() const { return (1 << (exponentBits - 1)) - 1; }
  [[nodiscard]] u32 signBit() const { return 1U << (exponentBits + fractionBits); }
};
constexpr Format kF16{5, 10}, kE4m3{4, 3};

/// Of a size that the format can hold, once it is rounded. The code after the largest is infinity.
u32 codeOf(Format format, float size) {
  const int exponent = std::max(size == 0 ? -127 : std::ilogb(size), 1 - format.bias());
  const auto units = static_cast<u32>(std::rint(std::ldexp(size, format.fractionBits - exponent)));
  return ((exponent + format.bias() - 1) << format.fractionBits) + units;
}

float valueOf(Format format, u32 code) {
  const int exponent = static_cast<int>((code & (format.signBit() - 1)) >> format.fractionBits);
  const u32 units = (code & ((1 << format.fractionBits) - 1)) | (exponent != 0)
                                                                    << format.fractionBits;
  const float size = std::ldexp(static_cast<float>(units),
                                std::max(exponent, 1) - format.bias() - format.fractionBits);
  return (code & format.signBit()) != 0 ? -size : size;
}

std::vector<float> tableOf(Format format, u32 firstNan) {
  std::vector<float> values(2 * format.signBit());
  for (u32 code = 0; code < values.size(); ++code) {
    const float value = valueOf(format, code);
    const bool isNan = (code & (format.signBit() - 1)) >= firstNan;
    values[code] = isNan ? NAN : std::abs(value) == 65536 ? value * INFINITY : value;
  }
  return values;
}

const std::vector<float> kF16Values = tableOf(kF16, 0x7c01), kE4m3Values = tableOf(kE4m3, 0x7f);

} // namespace

u32 encode(Type type, float x) {
  if (std::isnan(x)) return type == Type::e4m3 ? 0x7f : 0x7fff;
  const u32 bits = std::bit_cast<u32>(x);
  if (type == Type::bf16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const Format format = type == Type::f16 ? kF16 : kE4m3;
  return codeOf(format, std::min(std::abs(x), type == Type::f16 ? 65536.0F : 448.0F)) |
         (std::signbit(x) ? format.signBit() : 0);
}

float decode(Type type, u32 bits) {
  switch (type) {
  case Type::f16: return kF16Values[bits & 0xffff];
  case Type::bf16: return std::bit_cast<float>(bits << 16);
  case Type::tf32: return std::bit_cast<float>(bits & ~0x1fffU);
  case Type::e4m3: return kE4m3Values[bits & 0xff];
  case Type::s8: break;
  }
  return static_cast<signed char>(bits);
}

u32 permute(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64{high} << 32 | low;
  u32 result = 0;
  for (int n = 0; n < 4; ++n, selector >>= 4) {
    const u32 byte = bytes >> 8 * (selector & 7) & 0xff;
    result |= ((selector & 8) == 0 ? byte : byte / 0x80 * 0xff) << 8 * n;
  }
  return result;
}

} // namespace sim
