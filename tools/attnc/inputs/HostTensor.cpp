#include "tools/attnc/inputs/HostTensor.h"

#include "compiler/interpreter/Floats.h"
#include "tools/attnc/report/Messages.h"

#include <fmt/ranges.h>

#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

namespace attnc::cli {
namespace {

template <typename T> T load(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <typename T> void store(char* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

} // namespace

std::string formatShape(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

double elementCount(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies());
}

HostTensor HostTensor::unwritten(std::string name, DType type, Shape shape) {
  const auto size = static_cast<std::size_t>(elementCount(shape)) * byteSize(type);
  return {std::move(name), type, std::move(shape), std::vector<char>(size, '\xFF')};
}

std::string HostTensor::describe() const {
  return fmt::format("{}: {} {}", name, formatShape(shape), nameOf(type));
}

float HostTensor::get(std::size_t index) const {
  const char* element = &bytes[index * byteSize(type)];
  switch (type) {
  case DType::F32: return load<float>(element);
  case DType::F16: return interpreter::decodeF16(load<std::uint16_t>(element));
  case DType::E4M3: return interpreter::decodeE4M3(load<std::uint8_t>(element));
  case DType::E5M2: return interpreter::decodeE5M2(load<std::uint8_t>(element));
  case DType::I8: return load<std::int8_t>(element);
  case DType::U8: return load<std::uint8_t>(element);
  default: return interpreter::decodeBf16(load<std::uint16_t>(element));
  }
}

void HostTensor::set(std::size_t index, float value) {
  char* element = &bytes[index * byteSize(type)];
  switch (type) {
  case DType::F32: return store(element, value);
  case DType::F16: return store(element, interpreter::encodeF16(value));
  case DType::E4M3: return store(element, interpreter::encodeE4M3(value));
  case DType::E5M2: return store(element, interpreter::encodeE5M2(value));
  case DType::I8: return store(element, interpreter::encodeInteger<std::int8_t>(value));
  case DType::U8: return store(element, interpreter::encodeInteger<std::uint8_t>(value));
  default: return store(element, interpreter::encodeBf16(value));
  }
}

void HostTensor::fillNormal(std::mt19937_64& random, float deviation) {
  // Box and Muller: two uniform values give two normal ones.
  const std::size_t total = count();
  for (std::size_t index = 0; index < total; index += 2) {
    const std::uint64_t bits = random();
    const float radius =
        deviation * std::sqrt(-2 * std::log(static_cast<float>((bits >> 40) + 1) * 0x1p-24F));
    const float angle =
        2 * std::numbers::pi_v<float> * static_cast<float>(bits & 0xFFFFFF) * 0x1p-24F;
    set(index, radius * std::cos(angle));
    if (index + 1 < total) set(index + 1, radius * std::sin(angle));
  }
}

HostTensor HostTensor::roundedTo(DType narrower) const {
  HostTensor result = unwritten(name, narrower, shape);
  for (std::size_t index = 0, total = count(); index < total; ++index) {
    result.set(index, get(index));
    if (std::isinf(result.get(index)) && std::isfinite(get(index)))
      refuse("tensor '{}' holds {:g}, which is too large for {}; use bf16, or scale it down",
             printable(name), get(index), nameOf(narrower));
  }
  return result;
}

} // namespace attnc::cli
