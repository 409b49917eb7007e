#include "tools/attnc/inputs/RandomInputs.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace attnc::cli {
namespace {

constexpr double kRotaryBase = 10000;
constexpr std::uint64_t kIntegerValues = 8;
constexpr float kInt8Deviation = 32;

/// 2^(-8 (h + 1) / heads) for a power of two of heads. Further heads take the slopes in between.
void fillSlopes(HostTensor& slopes) {
  const std::size_t first = std::bit_floor(slopes.count());
  for (std::size_t head = 0; head < slopes.count(); ++head) {
    const double step = head < first ? head + 1.0 : head - first + 0.5;
    slopes.set(head, std::exp2(-8 * step / first));
  }
}

/// Row p and column c of `pairs` have the angle p / base^(c / pairs).
void fillAngles(HostTensor& table) {
  const std::size_t pairs = table.shape.back();
  for (std::size_t index = 0; index < table.count(); ++index) {
    const std::size_t position = index / pairs;
    const double angle = position * std::pow(kRotaryBase, -1.0 * (index % pairs) / pairs);
    table.set(index, table.name == "cos" ? std::cos(angle) : std::sin(angle));
  }
}

template <typename Integer> void fillRising(HostTensor& table, std::mt19937_64& random) {
  std::vector<Integer> row(table.shape.back());
  const std::size_t rowBytes = row.size() * sizeof(Integer);
  for (std::size_t offset = 0; offset < table.bytes.size(); offset += rowBytes) {
    std::ranges::generate(row, [&] { return random() % kIntegerValues; });
    std::ranges::sort(row);
    std::memcpy(&table.bytes[offset], row.data(), rowBytes);
  }
}

/// Of the random codes that `scales` are for.
float codeDeviation(const Signature& signature, const std::string& scales) {
  const auto named = [&](std::string_view name) -> const Signature::Tensor* {
    const auto found = std::ranges::find(signature.tensors, name, &Signature::Tensor::name);
    return found == signature.tensors.end() || found->shape.empty() ? nullptr : &*found;
  };
  const Signature::Tensor *keys = named("k"), *queries = named("q");
  const Signature::Tensor* codes = named(scales.substr(0, 1));
  if (codes == nullptr) codes = keys; // MLA's values
  if (codes == nullptr || keys == nullptr || queries == nullptr) return 1;
  if (codes->type != DType::U8) return codes->type == DType::I8 ? kInt8Deviation : 1;
  const bool hasFourBits = 2 * keys->shape.back().factor == queries->shape.back().factor;
  return (hasFourBits ? 16.0F : 64.0F) / std::sqrt(12.0F); // they are uniform
}

void fillScales(HostTensor& scales, float typical, std::mt19937_64& random) {
  for (std::size_t index = 0; index < scales.count(); ++index)
    scales.set(index, typical * (0.5F + static_cast<float>(random() >> 40) * 0x1p-24F));
}

} // namespace

bool hasUsualValues(const Signature::Tensor& input) {
  if (!isFloat(input.type)) return false;
  if (input.name == "slopes") return input.shape.size() == 1;
  return (input.name == "cos" || input.name == "sin") && input.shape.size() == 2;
}

void fillLists(HostTensor& lists, std::int64_t slots, std::mt19937_64& random) {
  std::vector<std::int32_t> entries(lists.count(), -1);
  if (slots > 0) std::ranges::generate(entries, [&] { return random() % slots; });
  std::ranges::copy(std::as_bytes(std::span(entries)),
                    reinterpret_cast<std::byte*>(lists.bytes.data()));
}

HostTensor makeInput(const Signature& signature, const Signature::Tensor& input, const Shape& shape,
                     std::mt19937_64& random) {
  HostTensor tensor = HostTensor::unwritten(input.name, input.type, shape);
  if (hasUsualValues(input))
    shape.size() == 1 ? fillSlopes(tensor) : fillAngles(tensor);
  else if (input.type == DType::Bool)
    std::ranges::generate(tensor.bytes, [&] { return random() % 2; });
  else if (input.type == DType::I32)
    fillRising<std::int32_t>(tensor, random);
  else if (input.type == DType::I64)
    fillRising<std::int64_t>(tensor, random);
  else if (input.type == DType::U8)
    std::ranges::generate(tensor.bytes, [&] { return static_cast<char>(random()); });
  else if (input.name == "q_scales" || input.name == "k_scales" || input.name == "v_scales")
    fillScales(tensor, 1 / codeDeviation(signature, input.name), random);
  else
    tensor.fillNormal(random, input.type == DType::I8 ? kInt8Deviation : 1);
  return tensor;
}

} // namespace attnc::cli
