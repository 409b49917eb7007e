#include "runtime/launch/Views.h"

#include "runtime/cuda/Driver.h"

#include <llvm/Support/MathExtras.h>

#include <algorithm>
#include <cstring>
#include <tuple>

namespace attnc {
namespace {

constexpr int kMapRank = 4;
constexpr std::uintptr_t kAlignment = Staging::kAlignment;

/// All that a tensor map depends on.
struct MapKey {
  void* data = nullptr;
  std::array<std::uint64_t, kMapRank + 1> sizes{}; ///< the last is 0 unless the map is packed
  std::array<std::uint64_t, kMapRank> strides{};
  int type = 0;
  std::uint32_t boxRows = 0;

  bool operator==(const MapKey& other) const {
    return std::tie(data, sizes, strides, type, boxRows) ==
           std::tie(other.data, other.sizes, other.strides, other.type, other.boxRows);
  }
};

/// A program launches on the same few buffers again and again, so each thread keeps its latest
/// maps.
void encode(const MapKey& key, ParameterBytes& parameter) {
  struct Known {
    MapKey key;
    std::array<std::byte, sizeof(ParameterBytes)> map{};
  };
  constexpr int kBits = 6;
  thread_local std::array<Known, 1 << kBits> recent;
  constexpr std::uint64_t kMixer = 0x9e37'79b9'7f4a'7c15;
  Known& known =
      recent[(reinterpret_cast<std::uintptr_t>(key.data) + key.boxRows) * kMixer >> (64 - kBits)];
  if (known.key == key) {
    parameter.bytes = known.map;
    return;
  }
  const std::array<std::uint32_t, kMapRank + 1> box{
      Parameter::kBoxBytes / (key.type == cuda::kMapBytes ? 1U : 2U), key.boxRows, 1, 1, 1};
  const std::array<std::uint32_t, kMapRank + 1> steps{1, 1, 1, 1, 1};
  const std::uint32_t rank = kMapRank + (key.sizes.back() != 0 ? 1 : 0);
  cuda::check(cuda::driver().tensorMapEncodeTiled(
                  &parameter, key.type, rank, key.data, key.sizes.data(), key.strides.data(),
                  box.data(), steps.data(), cuda::kMapNoInterleave, cuda::kMapSwizzle128,
                  cuda::kMapPromote128, cuda::kMapZeroFill),
              "encode a tensor map");
  known = {key, parameter.bytes};
}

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
  TensorView copy{data, view.sizes};
  std::int64_t stride = 1;
  for (int d = tensor.rank - 1; d >= 0; --d) {
    copy.strides[d] = stride;
    stride = llvm::alignToPowerOf2(stride * view.sizes[d], kAlignment / byteSize(tensor.type));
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

void packTensorMap(TensorKind tensor, const TensorView& view, const Parameter& map, void* spare,
                   ParameterBytes& parameter) {
  const bool isEmpty = elementCount(tensor, view) == 0;
  const std::uint64_t elementBytes = byteSize(tensor.type);
  MapKey key{view.data};
  key.type = elementBytes == 1           ? cuda::kMapBytes
             : tensor.type == DType::F16 ? cuda::kMapFloat16
                                         : cuda::kMapBFloat16;
  key.boxRows = map.boxRows;
  for (int d = 0; d < kMapRank; ++d) key.sizes[d] = isEmpty ? 1 : view.sizes[kMapRank - 1 - d];
  const std::uint64_t rowBytes = llvm::alignTo(key.sizes[0] * elementBytes, kAlignment);
  for (int d = 1; d < kMapRank; ++d)
    key.strides[d - 1] =
        key.sizes[d] == 1 ? rowBytes : view.strides[kMapRank - 1 - d] * elementBytes;
  if (map.kind == Parameter::Kind::PackedMap) {
    constexpr std::uint64_t kWraps = std::uint64_t{1} << 34; // times kFarRow
    key.sizes = {key.sizes[0], Parameter::kFarRow, key.sizes[2], INT32_MAX, INT32_MAX};
    key.strides = {key.strides[0], key.strides[1], key.strides[0], -key.strides[0] % kWraps};
  }
  if (isEmpty)
    key.data = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(spare) & ~(kAlignment - 1));
  encode(key, parameter);
}

} // namespace attnc
