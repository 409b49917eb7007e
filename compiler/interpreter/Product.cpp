#include "compiler/interpreter/Product.h"

#include "compiler/interpreter/Vectorize.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

namespace attnc::interpreter {
namespace {

// The result is made in patches of kPatchRows rows by two vectors, whose sums stay in registers.
constexpr int64_t kPatchRows = 4, kVectorBytes = 32;
template <typename Sum> constexpr int64_t kPatchColumns = 2 * kVectorBytes / sizeof(Sum);

/// Lays out the columns of `b` that one patch needs in the order in which it reads them.
template <typename Sum>
[[gnu::always_inline]] inline void packPanel(const Product& product, int64_t column, int64_t width,
                                             Sum* __restrict panel) {
  constexpr int64_t kWidth = kPatchColumns<Sum>;
  const int64_t depth = product.depth;
  const int64_t down = product.transposeB ? 1 : product.columns;
  const int64_t across = product.transposeB ? depth : 1;
  const float* b = product.b + column * across;
  for (int64_t k = 0; k < depth; ++k, b += down, panel += kWidth) {
    if (width == kWidth && across == 1)
      std::copy_n(b, kWidth, panel);
    else if (width == kWidth)
      for (int64_t c = 0; c < kWidth; ++c) panel[c] = b[c * across];
    else
      for (int64_t c = 0; c < kWidth; ++c) panel[c] = c < width ? b[c * across] : 0;
  }
}

template <typename Sum>
[[gnu::always_inline]] inline void multiplyPatch(const Product& product, const Sum* a,
                                                 const Sum* panel, int64_t row, int64_t column,
                                                 int64_t width) {
  using Vector [[gnu::vector_size(kVectorBytes)]] = Sum;
  constexpr int64_t kWidth = kPatchColumns<Sum>;
  const int64_t height = std::min(kPatchRows, product.rows - row), depth = product.depth;
  const Sum* rows[kPatchRows];
  for (int64_t r = 0; r < kPatchRows; ++r) rows[r] = a + (row + std::min(r, height - 1)) * depth;

  Vector sums[kPatchRows][2] = {};
  for (int64_t k = 0; k < depth; ++k, panel += kWidth) {
    Vector left, right;
    std::memcpy(&left, panel, kVectorBytes);
    std::memcpy(&right, panel + kWidth / 2, kVectorBytes);
    for (int64_t r = 0; r < kPatchRows; ++r) {
      sums[r][0] += rows[r][k] * left;
      sums[r][1] += rows[r][k] * right;
    }
  }

  Sum patch[kPatchRows][kWidth];
  std::memcpy(patch, sums, sizeof(patch));
  for (int64_t r = 0; r < height; ++r) {
    const int64_t offset = (row + r) * product.columns + column;
    float* __restrict result = product.result + offset;
    const float* addend = product.addend ? product.addend + offset : nullptr;
    auto finish = [&](int64_t count) {
      for (int64_t c = 0; c < count; ++c)
        result[c] = static_cast<float>(addend ? patch[r][c] + addend[c] : patch[r][c]);
    };
    if (width == kWidth)
      finish(kWidth); // a constant count unrolls
    else
      finish(width);
  }
}

template <typename Sum> void multiply(const Product& product, const Sum* a) {
  constexpr int64_t kWidth = kPatchColumns<Sum>;
  const auto panel = std::make_unique_for_overwrite<Sum[]>(product.depth * kWidth);
  for (int64_t column = 0; column < product.columns; column += kWidth) {
    const int64_t width = std::min(kWidth, product.columns - column);
    vectorized([&] { packPanel(product, column, width, panel.get()); });
    for (int64_t row = 0; row < product.rows; row += kPatchRows)
      vectorized([&] { multiplyPatch(product, a, panel.get(), row, column, width); });
  }
}

} // namespace

void Product::computeInFloat() const { multiply(*this, a); }

void Product::computeInDouble() const {
  const std::vector<double> wide(a, a + rows * depth);
  multiply(*this, wide.data());
}

} // namespace attnc::interpreter
