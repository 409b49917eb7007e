#include "runtime/tune/Comparison.h"

#include "compiler/interpreter/Floats.h"

#include <cstring>

namespace attnc {
namespace {

struct Squares {
  double error = 0;
  double reference = 0;
};

struct Rows {
  std::span<const char> result, reference;
  std::size_t width;
  bool skipsUndefined;

  template <typename Stored, typename Decode>
  std::vector<Squares> squares(std::size_t& compared, Decode decode) const {
    const auto at = [&](std::span<const char> bytes, std::size_t index) -> double {
      Stored stored;
      std::memcpy(&stored, &bytes[index * sizeof stored], sizeof stored);
      return decode(stored);
    };
    const std::size_t count = result.size() / sizeof(Stored);
    std::vector<Squares> rows;
    for (std::size_t begin = 0; begin < count; begin += width) {
      Squares sums;
      std::size_t defined = 0;
      for (std::size_t index = begin, end = std::min(begin + width, count); index < end; ++index) {
        const double got = at(result, index), wanted = at(reference, index);
        if (skipsUndefined && std::isnan(wanted)) continue;
        ++defined;
        if (std::isfinite(wanted)) sums.reference += wanted * wanted;
        if (got != wanted) sums.error += (got - wanted) * (got - wanted);
      }
      if (std::isnan(sums.error)) sums.error = std::numeric_limits<double>::infinity();
      compared += defined;
      rows.push_back(sums);
    }
    return rows;
  }

  std::vector<Squares> squares(DType type, std::size_t& compared) const {
    using namespace interpreter;
    const std::identity same;
    switch (type) {
    case DType::F16: return squares<std::uint16_t>(compared, [](auto x) { return decodeF16(x); });
    case DType::BF16: return squares<std::uint16_t>(compared, [](auto x) { return decodeBf16(x); });
    case DType::E4M3: return squares<std::uint8_t>(compared, decodeE4M3);
    case DType::E5M2: return squares<std::uint8_t>(compared, decodeE5M2);
    case DType::F32: return squares<float>(compared, same);
    case DType::I64: return squares<std::int64_t>(compared, same);
    case DType::I32: return squares<std::int32_t>(compared, same);
    case DType::I8: return squares<std::int8_t>(compared, same);
    default: return squares<std::uint8_t>(compared, same);
    }
  }
};

double relative(double error, double reference) {
  return error == 0 ? 0 : std::sqrt(error / reference);
}

} // namespace

Distance distanceOf(DType type, std::span<const char> result, std::span<const char> reference,
                    std::size_t width, bool skipsUndefined) {
  Distance distance;
  if (result.empty()) return distance;
  const std::vector<Squares> rows =
      Rows{result, reference, width, skipsUndefined}.squares(type, distance.compared);
  Squares total;
  for (const Squares& row : rows)
    total = {total.error + row.error, total.reference + row.reference};
  distance.whole = relative(total.error, total.reference);

  const double typical = total.reference * width / std::max<double>(distance.compared, 1);
  const double floor = typical / std::min<double>(width, 16);
  for (std::size_t index = 0; index < rows.size(); ++index) {
    const double error = relative(rows[index].error, std::max(rows[index].reference, floor));
    if (error <= distance.worstRow) continue;
    distance.worstRow = error;
    distance.worstRowIndex = index;
  }
  return distance;
}

double usualTolerance(const Signature& signature) {
  if (signature.tensors.front().type == DType::E4M3) return 4e-2; // so are the weights
  const bool hasBf16 =
      std::ranges::count(signature.tensors, DType::BF16, &Signature::Tensor::type) != 0;
  return hasBf16 ? 8e-3 : 1e-3;
}

} // namespace attnc
