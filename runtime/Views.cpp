#include "runtime/Views.h"

#include "runtime/Driver.h"

#include <llvm/Support/MathExtras.h>

#include <algorithm>
#include <cstring>

namespace attnc {
namespace {

constexpr int kMapRank = 4;
constexpr std::uintptr_t kAlignment = Staging::kAlignment;

} // namespace

std::int64_t elementCount(TensorKind tensor, const TensorView& view) {
  std::uint64_t count = 1; // an empty tensor's other sizes may wrap
  for (int d = 0; d < tensor.rank; ++d) count *= view.sizes[d];
  return static_cast<std::int64_t>(count);
}

bool needsStaging(TensorKind tensor, const TensorView& view) {
  if (elementCount(tensor, view) == 0) return false;
  if (reinterpret_cast<std::uintptr_t>(view.data) % kAlignment != 0) return true;
  for (int d = 0; d < tensor.rank; ++d) {
    if (view.sizes[d] == 1) continue;
    const std::int64_t stride = view.strides[d];
    const bool isAligned = d + 1 == tensor.rank
                               ? stride == 1
                               : stride >= 0 && stride * byteSize(tensor.type) % kAlignment == 0;
    if (!isAligned) return true;
  }
  return false;
}

TensorView alignedCopyOf(TensorKind tensor, const TensorView& view, void* data) {
  TensorView copy{.data = data, .sizes = view.sizes};
  std::int64_t stride = 1;
  for (int d = tensor.rank - 1; d >= 0; --d) {
    copy.strides[d] = stride;
    stride = llvm::alignTo(stride * view.sizes[d], kAlignment / byteSize(tensor.type));
  }
  return copy;
}

std::size_t alignedCopyBytes(TensorKind tensor, const TensorView& view) {
  const std::int64_t elements =
      tensor.rank == 0 ? 1 : view.sizes[0] * alignedCopyOf(tensor, view, nullptr).strides[0];
  return llvm::alignTo(elements * byteSize(tensor.type), kAlignment);
}

void packView(TensorKind tensor, const TensorView& view, ParameterBytes& parameter) {
  std::byte* at = parameter.bytes.data();
  const auto put = [&](auto value) {
    std::memcpy(at, &value, sizeof value);
    at += sizeof value;
  };
  const int rank = tensor.rank;
  const bool isEmpty = elementCount(tensor, view) == 0;
  put(isEmpty ? nullptr : view.data);
  for (int d = 0; d < rank; ++d) {
    // A stride that reaches no element may be anything, so the kernel gets an aligned one.
    const bool counts = !isEmpty && view.sizes[d] != 1;
    put(counts ? view.strides[d] : std::int64_t{d + 1 == rank && !isEmpty});
  }
  for (int d = 0; d < rank; ++d) put(static_cast<std::int32_t>(view.sizes[d]));
  put(std::int32_t{0});
}

void packTensorMap(TensorKind tensor, const TensorView& view, int boxRows, void* spare,
                   ParameterBytes& parameter) {
  const bool isEmpty = elementCount(tensor, view) == 0;
  const std::uint64_t elementBytes = byteSize(tensor.type);
  std::array<std::uint64_t, kMapRank> sizes{};
  std::array<std::uint64_t, kMapRank - 1> strides{};
  for (int d = 0; d < kMapRank; ++d) sizes[d] = isEmpty ? 1 : view.sizes[kMapRank - 1 - d];
  const std::uint64_t rowBytes = llvm::alignTo(sizes[0] * elementBytes, kAlignment);
  for (int d = 1; d < kMapRank; ++d)
    strides[d - 1] = sizes[d] == 1 ? rowBytes : view.strides[kMapRank - 1 - d] * elementBytes;
  void* data = view.data;
  if (isEmpty)
    data = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(spare) & ~(kAlignment - 1));
  const std::array<std::uint32_t, kMapRank> box{Parameter::kBoxColumns,
                                                static_cast<std::uint32_t>(boxRows), 1, 1};
  const std::array<std::uint32_t, kMapRank> steps{1, 1, 1, 1};
  cuda::check(cuda::driver().tensorMapEncodeTiled(
                  &parameter, tensor.type == DType::F16 ? cuda::kMapFloat16 : cuda::kMapBFloat16,
                  kMapRank, data, sizes.data(), strides.data(), box.data(), steps.data(),
                  cuda::kMapNoInterleave, cuda::kMapSwizzle128, cuda::kMapPromote128,
                  cuda::kMapZeroFill),
              "describe a tensor as a tensor map");
}

} // namespace attnc
