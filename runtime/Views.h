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

std::int64_t elementCount(const Signature::Tensor& tensor, const TensorView& view);

/// Whether the view is not empty and not aligned, as Staging defines that.
bool needsStaging(const Signature::Tensor& tensor, const TensorView& view);

/// The aligned, row-major view with `view`'s sizes at `data`.
TensorView alignedCopyOf(const Signature::Tensor& tensor, const TensorView& view, void* data);

std::size_t alignedCopyBytes(const Signature::Tensor& tensor, const TensorView& view);

/// Writes a Parameter::Kind::View.
void packView(const Signature::Tensor& tensor, const TensorView& view, ParameterBytes& parameter);

/// Writes a Parameter::Kind::TensorMap of an aligned view. An empty view is placed at `spare`, an
/// address in any allocation. Needs a current context.
void packTensorMap(const Signature::Tensor& tensor, const TensorView& view, int boxRows,
                   void* spare, ParameterBytes& parameter);

} // namespace attnc
