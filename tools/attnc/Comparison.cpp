#include "tools/attnc/Comparison.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace attnc::cli {
namespace {

struct Squares {
  double error = 0;
  double reference = 0;
};

Squares squaresOf(const HostTensor& result, const HostTensor& reference, std::size_t begin,
                  std::size_t count) {
  Squares sums;
  for (std::size_t index = begin; index < begin + count; ++index) {
    const double got = result.get(index);
    const double wanted = reference.get(index);
    if (std::isfinite(wanted)) sums.reference += wanted * wanted;
    if (got != wanted) sums.error += (got - wanted) * (got - wanted);
  }
  if (std::isnan(sums.error)) sums.error = std::numeric_limits<double>::infinity();
  return sums;
}

double relative(double error, double reference) {
  return error == 0 ? 0 : std::sqrt(error / reference);
}

} // namespace

Comparison compare(const HostTensor& result, const HostTensor& reference, bool rowsAreVectors) {
  Comparison comparison;
  if (result.count() == 0) return comparison;
  const Squares total = squaresOf(result, reference, 0, result.count());
  comparison.whole = relative(total.error, total.reference);

  const std::size_t width = rowsAreVectors ? result.shape.back() : 1;
  const std::size_t rows = result.count() / width;
  const double floor =
      total.reference / static_cast<double>(rows * std::min<std::size_t>(width, 16));
  std::size_t worst = 0;
  for (std::size_t row = 0; row < rows; ++row) {
    const Squares sums = squaresOf(result, reference, row * width, width);
    const double error = relative(sums.error, std::max(sums.reference, floor));
    if (error <= comparison.worstRow) continue;
    comparison.worstRow = error;
    worst = row;
  }

  comparison.worstRowIndex.resize(result.shape.size() - (rowsAreVectors ? 1 : 0));
  for (std::size_t dimension = comparison.worstRowIndex.size(); dimension-- > 0;) {
    comparison.worstRowIndex[dimension] =
        static_cast<std::int64_t>(worst) % result.shape[dimension];
    worst /= result.shape[dimension];
  }
  return comparison;
}

} // namespace attnc::cli
