// A tensor's view in the forms that kernels take: aligned, packed, and as a tensor map.
#pragma once

#include "compiler/Plan.h"

#include <array>
#include <cstddef>

namespace attnc {

/// Room for any one kernel parameter.
struct alignas(128) ParameterBytes {
  std::array<std::byte, 128> bytes;
};

/// What a view doesn't say about its tensor.
struct TensorKind {
  DType type;
  int rank;

  // NOLINTBEGIN(google-explicit-constructor): each is a tensor's kind, and more
  TensorKind(const Signature::Tensor& tensor)
      : type(tensor.type), rank(static_cast<int>(tensor.shape.size())) {}
  TensorKind(const Temporary& tensor)
      : type(tensor.type), rank(static_cast<int>(tensor.sizes.size())) {}
  // NOLINTEND(google-explicit-constructor)
};

std::int64_t elementCount(TensorKind tensor, const TensorView& view);

/// Whether the view is not empty and not aligned, as Staging defines that.
bool needsStaging(TensorKind tensor, const TensorView& view);

/// The aligned, row-major view with `view`'s sizes at `data`.
TensorView alignedCopyOf(TensorKind tensor, const TensorView& view, void* data);

std::size_t alignedCopyBytes(TensorKind tensor, const TensorView& view);

/// Writes a Parameter::Kind::View.
void packView(TensorKind tensor, const TensorView& view, ParameterBytes& parameter);

/// Writes a Parameter::Kind::TensorMap or PackedMap of an aligned view. An empty view is placed at
/// `spare`, an address in any allocation. Needs a current context.
void packTensorMap(TensorKind tensor, const TensorView& view, const Parameter& map, void* spare,
                   ParameterBytes& parameter);

} // namespace attnc
