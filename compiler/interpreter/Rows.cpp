#include "compiler/interpreter/Rows.h"

#include "compiler/interpreter/Floats.h"
#include "compiler/interpreter/Vectorize.h"

#include <functional>
#include <numeric>
#include <vector>

namespace attnc::interpreter {
namespace {

constexpr int64_t kLanes = 8;
using Lanes = std::array<float, kLanes>;

/// Combines column `c` into lane `c % 8`.
template <typename Combine>
Lanes reduceToLanes(const float* row, int64_t columns, float identity, Combine combine) {
  Lanes lanes;
  lanes.fill(identity);
  vectorized([&lanes, row, columns, combine] {
    Lanes own = lanes;
    int64_t c = 0;
    for (; c + kLanes <= columns; c += kLanes)
      for (int64_t lane = 0; lane < kLanes; ++lane) own[lane] = combine(own[lane], row[c + lane]);
    lanes = own;
    for (; c < columns; ++c) lanes[c % kLanes] = combine(lanes[c % kLanes], row[c]);
  });
  return lanes;
}

template <typename Combine> Array reduceRows(const Array& input, float identity, Combine combine) {
  Array result(DType::F32, input.rows(), 1);
  for (int64_t r = 0; r < input.rows(); ++r) {
    const Lanes lanes = reduceToLanes(input.row<float>(r), input.columns(), identity, combine);
    *result.row<float>(r) = std::accumulate(lanes.begin(), lanes.end(), identity, combine);
  }
  return result;
}

/// What to take from a row before exponentiating it.
float shiftFor(float largest) { return std::isfinite(largest) ? largest : 0; }

/// Writes `exp(row - shift)`, and gives its sum.
double exponentiate(const float* row, int64_t columns, float shift, float* powers) {
  double sum = 0;
  for (int64_t c = 0; c < columns; ++c) {
    powers[c] = row[c] == -kInfinity ? 0 : std::exp(row[c] - shift);
    sum += powers[c];
  }
  return sum;
}

} // namespace

Array softmax(const Array& scores) {
  const Array maxima = rowMax(scores);
  const int64_t columns = scores.columns();
  Array result(DType::F32, scores.rows(), columns);
  for (int64_t r = 0; r < scores.rows(); ++r) {
    auto* weights = result.row<float>(r);
    const double sum =
        exponentiate(scores.row<float>(r), columns, shiftFor(*maxima.row<float>(r)), weights);
    const double factor = sum == 0 ? 0 : 1 / sum;
    for (int64_t c = 0; c < columns; ++c) weights[c] = static_cast<float>(weights[c] * factor);
  }
  return result;
}

Array logSumExp(const Array& scores) {
  Array result = rowMax(scores);
  std::vector<float> powers(scores.columns());
  for (int64_t r = 0; r < scores.rows(); ++r) {
    const float shift = shiftFor(*result.row<float>(r));
    const double sum = exponentiate(scores.row<float>(r), scores.columns(), shift, powers.data());
    *result.row<float>(r) = static_cast<float>(shift + std::log(sum));
  }
  return result;
}

Array total(const Array& scores) {
  Array result(DType::F32, scores.rows(), 1);
  for (int64_t r = 0; r < scores.rows(); ++r)
    *result.row<float>(r) =
        static_cast<float>(std::accumulate(scores.row<float>(r), scores.row<float>(r + 1), 0.0));
  return result;
}

Array largest(const Array& scores) {
  return reduceRows(scores, -kInfinity, [](float a, float b) { return maxNumber(a, b); });
}

Array largestOrNan(const Array& scores) {
  return reduceRows(scores, -kInfinity,
                    [](float a, float b) { return b > a || std::isnan(b) ? b : a; });
}

Array kthLargest(const Array& scores, int64_t k) {
  k = std::max<int64_t>(k, 1);
  if (k > scores.columns()) return Array::ofFloat(-kInfinity).broadcast(scores.rows(), 1);
  Array result(DType::F32, scores.rows(), 1);
  std::vector<float> row(scores.columns());
  for (int64_t r = 0; r < scores.rows(); ++r) {
    std::transform(scores.row<float>(r), scores.row<float>(r + 1), row.begin(),
                   [](float x) { return maxNumber(x, -kInfinity); });
    std::ranges::nth_element(row, row.begin() + k - 1, std::greater());
    *result.row<float>(r) = row[k - 1];
  }
  return result;
}

Array unpackCodes(const Array& bytes, int bits) {
  Array codes(DType::F32, bytes.rows(), bytes.columns() * 8 / bits);
  const auto* next = bytes.row<float>(); // Rows end on a byte, so they can be taken as one.
  const uint32_t sign = 1U << (bits - 1);
  uint32_t waiting = 0;
  int count = 0;
  for (float& code : std::span(codes.row<float>(), codes.size())) {
    if (count < bits) {
      waiting |= static_cast<uint32_t>(*next++) << count;
      count += 8;
    }
    code = static_cast<float>(waiting & (sign - 1)) - static_cast<float>(waiting & sign);
    waiting >>= bits;
    count -= bits;
  }
  return codes;
}

Array powersOfTwo(const Array& exponents) {
  Array result(DType::F32, exponents.rows(), exponents.columns());
  std::transform(exponents.row<float>(), exponents.row<float>() + exponents.size(),
                 result.row<float>(), [](float byte) {
                   return byte == 255 ? kNan : std::ldexp(1.0F, static_cast<int>(byte) - 127);
                 });
  return result;
}

Array scaleGroups(const Array& codes, const Array& scales) {
  Array result(DType::F32, codes.rows(), codes.columns());
  const int64_t size = codes.columns() / scales.columns();
  for (int64_t group = 0; group < scales.size(); ++group) {
    const float* first = codes.row<float>() + group * size;
    std::transform(first, first + size, result.row<float>() + group * size,
                   [scale = scales.row<float>()[group]](float code) { return code * scale; });
  }
  return result;
}

Array rowMax(const Array& tile) {
  return reduceRows(tile, kNan, [](float a, float b) { return maxNumber(a, b); });
}

Array rowSum(const Array& tile) { return reduceRows(tile, 0, std::plus()); }

Array addPartialSums(const Array& tile, const Array& addend) {
  Array result(DType::F32, addend.rows(), addend.columns());
  for (int64_t r = 0; r < tile.rows(); ++r) {
    const Lanes lanes = reduceToLanes(tile.row<float>(r), tile.columns(), 0, std::plus());
    for (int64_t sum = 0; sum < kLanes / 2; ++sum)
      result.row<float>(r)[sum] = addend.row<float>(r)[sum] + (lanes[2 * sum] + lanes[2 * sum + 1]);
  }
  return result;
}

Array keepColumns(const Array& tile, const Array* begin, const Array* end, float elsewhere) {
  const int64_t columns = tile.columns();
  Array result(DType::F32, tile.rows(), columns);
  std::fill_n(result.row<float>(), result.size(), elsewhere);
  for (int64_t r = 0; r < tile.rows(); ++r) {
    const int64_t first = begin ? std::clamp<int64_t>(*begin->row<int32_t>(r), 0, columns) : 0;
    const int64_t last = end ? std::clamp<int64_t>(*end->row<int32_t>(r), first, columns) : columns;
    std::copy(tile.row<float>(r) + first, tile.row<float>(r) + last, result.row<float>(r) + first);
  }
  return result;
}

} // namespace attnc::interpreter
