// Compact, row-major tensors in host memory.
#pragma once

#include "runtime/launch/Binding.h"

#include <cstdint>
#include <random>
#include <string>
#include <vector>

namespace attnc::cli {

using Shape = std::vector<std::int64_t>;

/// As in `[1, 8, 512, 64]`.
std::string formatShape(const Shape& shape);

/// A double, so that an absurd shape can be measured and refused.
double elementCount(const Shape& shape);

constexpr bool isFloat(DType type) {
  return type == DType::F16 || type == DType::BF16 || type == DType::F32;
}

struct HostTensor {
  std::string name;
  DType type = DType::F32;
  Shape shape;
  std::vector<char> bytes;

  /// Filled with NaN, so that an element that nothing writes shows.
  static HostTensor unwritten(std::string name, DType type, Shape shape);

  [[nodiscard]] std::size_t count() const { return bytes.size() / byteSize(type); }
  [[nodiscard]] std::string describe() const; ///< as in `q: [1, 8, 512, 64] bf16`
  [[nodiscard]] TensorArgument argument() { return compactTensor(type, shape, bytes.data()); }

  // The rest are for floating-point and 8-bit types.
  [[nodiscard]] float get(std::size_t index) const;
  void set(std::size_t index, float value);

  /// Draws from a normal distribution, alike under every standard library.
  void fillNormal(std::mt19937_64& random, float deviation = 1);

  /// Throws Error if a finite value would overflow.
  [[nodiscard]] HostTensor roundedTo(DType narrower) const;
};

} // namespace attnc::cli
