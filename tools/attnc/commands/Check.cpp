#include "tools/attnc/commands/Check.h"

#include "runtime/tune/Comparison.h"
#include "tools/attnc/measure/Execution.h"
#include "tools/attnc/report/Messages.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace attnc::cli {
namespace {

/// A cache's unused slots may hold NaN, which the unfused math would multiply by its weight of 0.
/// One in a slot that is used still shows, in the result.
void zeroNonFinite(HostTensor& input) {
  if (input.name != "k" && input.name != "v" && input.name != "k_scales" &&
      input.name != "v_scales")
    return;
  if (!isFloat(input.type) && input.type != DType::E4M3 && input.type != DType::E5M2) return;
  for (std::size_t index = 0, count = input.count(); index < count; ++index)
    if (!std::isfinite(input.get(index))) input.set(index, 0);
}

/// Zeroes the rows that both runs left as they were, so that what they wrote is compared alone.
void keepWrittenRows(const HostTensor& before, HostTensor& result, HostTensor& wanted) {
  HostTensor beforeReference = before;
  zeroNonFinite(beforeReference);
  const std::size_t width = before.shape.back() * byteSize(before.type);
  for (std::size_t at = 0; at < before.bytes.size(); at += width) {
    const auto same = [&](const HostTensor& a, const HostTensor& b) {
      return std::memcmp(&a.bytes[at], &b.bytes[at], width) == 0;
    };
    if (same(result, before) && (same(wanted, before) || same(wanted, beforeReference)))
      for (HostTensor* after : {&result, &wanted}) std::memset(&after->bytes[at], 0, width);
  }
}

/// A row is the last dimension if `rowsAreVectors`, and otherwise one element.
bool checkNumbers(const HostTensor& result, const HostTensor& wanted, double tolerance,
                  bool rowsAreVectors, std::string& report) {
  const Distance error =
      distanceOf(result.type, result.bytes, wanted.bytes, rowsAreVectors ? result.shape.back() : 1);
  Shape place(result.count() == 0 ? 0 : result.shape.size() - (rowsAreVectors ? 1 : 0));
  for (std::size_t dimension = place.size(), row = error.worstRowIndex; dimension-- > 0;) {
    place[dimension] = static_cast<std::int64_t>(row) % result.shape[dimension];
    row /= result.shape[dimension];
  }
  report += fmt::format("  {}, relative error {:.2e}, worst row {:.2e} at {}\n", result.describe(),
                        error.whole, error.worstRow, formatShape(place));
  return error.isWithin(tolerance);
}

/// Rounding moves a few of a row's codes to the next one. A wrong row differs nearly everywhere.
bool checkCodes(const HostTensor& result, const HostTensor& wanted, std::string& report) {
  const std::size_t width = result.shape.back();
  std::size_t worst = 0;
  for (std::size_t row = 0; row < result.bytes.size(); row += width) {
    std::size_t differing = 0;
    for (std::size_t at = row; at < row + width; ++at)
      if (result.bytes[at] != wanted.bytes[at]) ++differing;
    worst = std::max(worst, differing);
  }
  report +=
      fmt::format("  {}, worst row differs in {} of {} bytes\n", result.describe(), worst, width);
  return 2 * worst <= width;
}

} // namespace

std::vector<HostTensor> updatedAmong(const std::vector<HostTensor>& inputs,
                                     const Signature& signature) {
  std::vector<HostTensor> updated;
  for (std::size_t index = 0; index < inputs.size(); ++index)
    if (signature.tensors[index].isUpdated) updated.push_back(inputs[index]);
  return updated;
}

bool check(const Program& reference, const Problem& problem, std::vector<HostTensor> inputs,
           const std::vector<HostTensor>& before, const std::vector<HostTensor>& results,
           std::optional<double> tolerance, std::string& report) {
  const auto inputLike = [&](const HostTensor& tensor) -> HostTensor& {
    return *std::ranges::find(inputs, tensor.name, &HostTensor::name);
  };
  for (const HostTensor& original : before) inputLike(original) = original;
  if (RequestSymbols(problem.signature()).batch >= 0) std::ranges::for_each(inputs, zeroNonFinite);

  const double allowed = tolerance.value_or(usualTolerance(problem.signature()));
  bool passed = true;
  auto result = results.begin();
  for (const HostTensor& wanted : interpret(reference, problem, inputs))
    passed &= checkNumbers(*result++, wanted, allowed,
                           wanted.shape.size() >= inputs[0].shape.size(), report);
  for (const HostTensor& original : before) {
    HostTensor after = *result++;
    HostTensor& wanted = inputLike(original);
    keepWrittenRows(original, after, wanted);
    after.name = "updated " + after.name;
    passed &= isFloat(after.type) ? checkNumbers(after, wanted, allowed, true, report)
                                  : checkCodes(after, wanted, report);
  }
  report += fmt::format("check {} against the unfused graph (tolerance {:g}, and {:g} for a row)\n",
                        passed ? "passed" : "FAILED", allowed, Distance::kRowFactor * allowed);
  return passed;
}

} // namespace attnc::cli
