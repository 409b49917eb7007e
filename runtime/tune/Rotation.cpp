#include "runtime/tune/Rotation.h"

#include "runtime/cuda/Driver.h"

#include <algorithm>
#include <cmath>

namespace attnc {
namespace {

constexpr double kL2Fills = 3; // between two uses of one copy
constexpr double kMostCopies = 1024, kShareOfFreeMemory = 0.25;
constexpr std::size_t kAlignment = 256;

cuda::Address startOf(const Binding& binding, std::size_t tensor) {
  return reinterpret_cast<cuda::Address>(binding.arguments().tensors[tensor].data) +
         binding.reach(tensor).begin;
}

/// All ones are a NaN in every floating-point type.
void fillWithNan(cuda::Address start, std::size_t bytes) {
  if (bytes != 0) cuda::check(cuda::driver().memsetD8(start, 0xFF, bytes), "fill the GPU's memory");
}

} // namespace

Rotation::Rotation(int device, const Signature& signature, const Binding& given)
    : device_(device), signature_(signature), given_(given), workspace_(device, 0) {
  addCopy();
}

std::size_t Rotation::bytesOf(std::size_t tensor) const {
  return given_.reach(tensor).end - given_.reach(tensor).begin;
}

double Rotation::bytes() const {
  double total = 0;
  for (std::size_t tensor = 0; tensor < signature_.tensors.size(); ++tensor)
    total += bytesOf(tensor);
  return total;
}

void Rotation::initialize(const Binding& copy, std::size_t tensor) const {
  const cuda::Address start = startOf(copy, tensor), source = startOf(given_, tensor);
  if (signature_.tensors[tensor].isOutput)
    fillWithNan(start, bytesOf(tensor));
  else if (start != source)
    cuda::check(cuda::driver().memcpyDtoD(start, source, bytesOf(tensor)), "copy within the GPU");
}

void Rotation::addCopy() {
  std::vector<void*> addresses;
  for (const Signature::Tensor& declared : signature_.tensors) {
    const std::size_t tensor = addresses.size();
    addresses.push_back(given_.arguments().tensors[tensor].data);
    const bool isWritten = declared.isOutput || declared.isUpdated;
    if (bytesOf(tensor) == 0 || (bindings_.empty() && !isWritten)) continue;
    const std::size_t offset = startOf(given_, tensor) % kAlignment;
    void* memory = buffers_.emplace_back(device_, offset + bytesOf(tensor)).data();
    addresses.back() = static_cast<char*>(memory) + offset - given_.reach(tensor).begin;
  }
  bindings_.emplace_back(given_).setData(addresses.data());
  for (std::size_t tensor = 0; tensor < addresses.size(); ++tensor)
    initialize(bindings_.back(), tensor);
}

bool Rotation::growToMissL2(const Gpu& card, double touchedBytes) {
  std::size_t free = 0, total = 0;
  cuda::check(cuda::driver().memGetInfo(&free, &total), "read the GPU's free memory");
  const double wanted =
      std::ceil(kL2Fills * std::ldexp(card.l2MiB, 20) / std::max(touchedBytes, 1.0));
  const double room = copies() + std::floor(kShareOfFreeMemory * free / (bytes() + 1));
  while (copies() < std::min({wanted, room, kMostCopies})) addCopy();
  return copies() >= wanted;
}

void Rotation::prepare(const Launcher& launcher) {
  launcher.load(device_);
  const std::size_t needed = launcher.workspaceBytes(bindings_[0].arguments());
  if (needed > workspace_.size()) workspace_ = DeviceBuffer(device_, needed);
}

void Rotation::reset() {
  calls_ = 0;
  for (std::size_t tensor = 0; tensor < signature_.tensors.size(); ++tensor)
    initialize(bindings_[0], tensor);
  fillWithNan(reinterpret_cast<cuda::Address>(workspace_.data()), workspace_.size());
}

void Rotation::launch(const Launcher& launcher) {
  launcher.launch(device_, bindings_[calls_++ % bindings_.size()].arguments(), workspace_.data(),
                  workspace_.size());
}

void Rotation::download(std::size_t tensor, std::vector<char>& bytes) const {
  bytes.resize(bytesOf(tensor));
  attnc::download(device_, bytes.data(), reinterpret_cast<void*>(startOf(bindings_[0], tensor)),
                  bytes.size());
}

} // namespace attnc
