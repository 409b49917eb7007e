#include "runtime/launch/Binding.h"

#include "compiler/Condition.h"
#include "compiler/Refuse.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

namespace attnc {
namespace {

/// Of a tensor's elements, and of the distance between two. Far more than any memory holds, and far
/// from overflowing.
constexpr double kMaxElements = 0x1p46;

std::span<const std::int64_t> sizesOf(const TensorArgument& tensor) {
  return std::span(tensor.view.sizes).first(tensor.rank);
}

[[noreturn]] void refuseShape(const Signature& signature, std::size_t index,
                              const TensorArgument& given, std::string_view reason) {
  refuse("tensor '{}' is [{}] {}, but the graph declares {}{}", signature.tensors[index].name,
         fmt::join(sizesOf(given), ", "), nameOf(given.type), declarationOf(signature, index),
         reason);
}

/// Accepts the layouts in which each stride steps over all the smaller ones.
void checkDistinctElements(const Signature::Tensor& tensor, const TensorView& view) {
  const std::size_t rank = tensor.shape.size();
  for (std::size_t outer = 0; outer < rank; ++outer) {
    if (view.sizes[outer] == 1) continue;
    const std::int64_t stride = std::abs(view.strides[outer]);
    std::int64_t covered = 0;
    for (std::size_t inner = 0; inner < rank; ++inner)
      if (inner != outer && view.sizes[inner] > 1 && std::abs(view.strides[inner]) <= stride)
        covered += (view.sizes[inner] - 1) * std::abs(view.strides[inner]);
    if (stride <= covered)
      refuse("{} '{}' overlaps itself: its sizes are [{}] and its strides [{}]; give each "
             "element memory of its own",
             tensor.isOutput ? "output" : "updated tensor", tensor.name,
             fmt::join(std::span(view.sizes).first(rank), ", "),
             fmt::join(std::span(view.strides).first(rank), ", "));
  }
}

double checkedScalar(const Signature::Scalar& scalar, std::optional<double> value) {
  if (!value) refuse("scalar '{}' has no default, so it must be passed", scalar.name);
  const bool isInteger = scalar.type == DType::I32;
  if (isInteger && !(*value == std::trunc(*value) && *value >= INT32_MIN && *value <= INT32_MAX))
    refuse("scalar '{}' is {}, but the graph declares it i32", scalar.name, *value);
  using Limits = std::numeric_limits<float>;
  if (scalar.positive && !(*value >= Limits::min() && *value <= Limits::max()))
    refuse("scalar '{}' is {}, but the graph declares it positive and so finite; build the graph "
           "for this value",
           scalar.name, *value);
  return *value;
}

} // namespace

std::string declarationOf(const Signature& signature, std::size_t tensor) {
  std::vector<std::string> sizes;
  for (const Extent& extent : signature.tensors[tensor].shape) {
    if (extent.symbol < 0) {
      sizes.push_back(std::to_string(extent.factor));
      continue;
    }
    const std::string& name = signature.symbols[extent.symbol].name;
    sizes.push_back(extent.factor == 1 ? name : fmt::format("{}*{}", extent.factor, name));
  }
  return fmt::format("[{}] {}", fmt::join(sizes, ", "), nameOf(signature.tensors[tensor].type));
}

TensorArgument compactTensor(DType type, std::span<const std::int64_t> sizes, void* data) {
  if (sizes.size() > kMaxRank)
    refuse("a tensor has {} dimensions; the limit is {}", sizes.size(), kMaxRank);
  TensorArgument tensor{type, static_cast<int>(sizes.size()), {data}};
  std::uint64_t stride = 1; // wraps only for sizes that Binding refuses
  for (int d = tensor.rank - 1; d >= 0; --d) {
    tensor.view.sizes[d] = sizes[d];
    tensor.view.strides[d] = static_cast<std::int64_t>(stride);
    stride *= std::max<std::int64_t>(sizes[d], 1);
  }
  return tensor;
}

TensorArgument compactTensor(const Signature::Tensor& tensor, std::span<const std::int64_t> symbols,
                             void* data) {
  std::vector<std::int64_t> sizes;
  sizes.reserve(tensor.shape.size());
  for (const Extent& extent : tensor.shape)
    sizes.push_back(extent.factor * (extent.symbol < 0 ? 1 : symbols[extent.symbol]));
  return compactTensor(tensor.type, sizes, data);
}

void checkTensorCount(const Signature& signature, std::size_t count) {
  if (count == signature.tensors.size()) return;
  std::vector<std::string_view> names;
  names.reserve(signature.tensors.size());
  for (const Signature::Tensor& tensor : signature.tensors) names.push_back(tensor.name);
  refuse("got {} tensors, but the graph has {}: {}", count, names.size(), fmt::join(names, ", "));
}

SymbolValues inferSymbols(const Signature& signature, std::span<const TensorArgument> tensors) {
  if (tensors.size() > signature.tensors.size()) checkTensorCount(signature, tensors.size());
  SymbolValues values{};
  std::array<const Signature::Tensor*, kMaxArguments> sources{};
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const TensorArgument& given = tensors[index];
    const Signature::Tensor& declared = signature.tensors[index];
    if (given.type != declared.type || given.rank != static_cast<int>(declared.shape.size()))
      refuseShape(signature, index, given, "");
    for (int d = 0; d < given.rank; ++d) {
      const std::int64_t size = given.view.sizes[d];
      const auto [factor, symbol] = declared.shape[d];
      if (size < 0 || size > kMaxSize)
        refuse("tensor '{}' has size {} in dimension {}; sizes must be from 0 to {}", declared.name,
               size, d, kMaxSize);
      if (symbol < 0) {
        if (size != factor) refuseShape(signature, index, given, "");
      } else if (sources[symbol] == nullptr) {
        if (factor != 1 && size % factor != 0)
          refuseShape(signature, index, given,
                      fmt::format(", and {} is not a multiple of {}", size, factor));
        values[symbol] = factor == 1 ? size : size / factor; // dividing is slow
        sources[symbol] = &declared;
      } else if (size != factor * values[symbol]) {
        refuseShape(signature, index, given,
                    fmt::format(", and '{}' makes {} = {}", sources[symbol]->name,
                                signature.symbols[symbol].name, values[symbol]));
      }
    }
  }
  return values;
}

Binding::Binding(const Signature& signature, std::span<const TensorArgument> tensors,
                 std::span<const double> scalars)
    : signature_(&signature) {
  checkTensorCount(signature, tensors.size());
  symbols_ = inferSymbols(signature, tensors);
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const Signature::Tensor& tensor = signature.tensors[index];
    tensors_.push_back(tensors[index].view);
    reaches_.push_back(reachOf(tensor, tensors_[index]));
    if ((tensor.isOutput || tensor.isUpdated) && reaches_[index].end != 0)
      checkDistinctElements(tensor, tensors_[index]);
  }
  if (scalars.size() > signature.scalars.size())
    refuse("got {} scalars, but the graph has {}", scalars.size(), signature.scalars.size());
  for (std::size_t index = 0; index < signature.scalars.size(); ++index) {
    const Signature::Scalar& scalar = signature.scalars[index];
    scalars_.push_back(
        checkedScalar(scalar, index < scalars.size() ? scalars[index] : scalar.defaultValue));
  }
  checkConditions(signature, symbols_, arguments().scalars);
}

Binding::Reach Binding::reachOf(const Signature::Tensor& tensor, const TensorView& view) {
  double elements = 1;
  double lowest = 0;
  double highest = 0;
  for (std::size_t d = 0; d < tensor.shape.size(); ++d) {
    const auto size = static_cast<double>(view.sizes[d]);
    const double distance = (size - 1) * static_cast<double>(view.strides[d]);
    (distance < 0 ? lowest : highest) += distance;
    elements *= size;
  }
  if (elements == 0) return {0, 0};
  if (std::max(elements, highest - lowest) > kMaxElements)
    refuse("tensor '{}' spans more than 2^46 elements; check its sizes and strides", tensor.name);
  const int bytes = byteSize(tensor.type);
  return {static_cast<std::int64_t>(lowest) * bytes,
          (static_cast<std::int64_t>(highest) + 1) * bytes};
}

void Binding::setData(void* const* data) {
  for (std::size_t index = 0; index < signature_->tensors.size(); ++index)
    tensors_[index].data = data[index];
}

void Binding::checkAddresses(const void* workspace, std::size_t workspaceBytes) const {
  const std::vector<Signature::Tensor>& declared = signature_->tensors;
  const auto address = [&](std::size_t index) {
    return reinterpret_cast<std::uintptr_t>(tensors_[index].data);
  };
  const auto meets = [&](std::size_t index, std::uintptr_t begin, std::uintptr_t bytes) {
    const auto [first, last] = reaches_[index];
    const std::uintptr_t own = address(index) + first;
    if (bytes == 0 || first == last) return false;
    return own < begin ? begin - own < static_cast<std::uintptr_t>(last - first)
                       : own - begin < bytes;
  };
  for (std::size_t index = 0; index < declared.size(); ++index) {
    const auto [first, last] = reaches_[index];
    if (first == last) continue;
    const std::string& name = declared[index].name;
    if (address(index) == 0) refuse("tensor '{}' is not empty, but its address is null", name);
    if (const int bytes = byteSize(declared[index].type); (address(index) & (bytes - 1)) != 0)
      refuse("the address of tensor '{}' must be a multiple of {}, its element size", name, bytes);
    if (workspace != nullptr &&
        meets(index, reinterpret_cast<std::uintptr_t>(workspace), workspaceBytes))
      refuse("the workspace overlaps tensor '{}'; give it memory of its own", name);
    if (!declared[index].isOutput) continue;
    for (std::size_t other = 0; other < index; ++other)
      if (meets(other, address(index) + first, last - first))
        refuse("output '{}' overlaps the address range of '{}'; give it memory of its own", name,
               declared[other].name);
  }
}

Arguments Binding::arguments() const {
  return {std::span(symbols_).first(signature_->symbols.size()),
          {tensors_.data(), tensors_.size()},
          {scalars_.data(), scalars_.size()},
          isPlanned_};
}

} // namespace attnc
