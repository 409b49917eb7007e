#include "runtime/cuda/Device.h"

#include "compiler/Refuse.h"
#include "runtime/cuda/Driver.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <mutex>
#include <utility>

namespace attnc {
namespace {

using cuda::check;
using cuda::driver;

int handleOf(int device) {
  const int count = deviceCount();
  if (device < 0 || device >= count)
    refuse("there is no CUDA device {}; use one from 0 to {}", device, count - 1);
  int handle = 0;
  check(driver().deviceGet(&handle, device), "find the device");
  return handle;
}

int attributeOf(int handle, int which) {
  int value = 0;
  check(driver().deviceGetAttribute(&value, which, handle), "read the device's attributes");
  return value;
}

const Gpu& describeDevice(int device) {
  const DeviceInfo info = deviceInfo(device);
  const Gpu* listed = listedCard(info.name, info.capability);
  if (listed != nullptr && listed->processors == info.processors &&
      listed->sharedPerBlock == info.sharedPerBlock)
    return *listed;
  const Gpu& like = listed != nullptr ? *listed : findGpu(architectureName(info.capability));
  const int handle = handleOf(device);
  const double transfers = 2e3 * attributeOf(handle, cuda::kMemoryKilohertz); // two in a cycle
  const double bytes = transfers * attributeOf(handle, cuda::kMemoryBusBits) / 8;
  return withLimits(like,
                    {.sharedPerBlock = info.sharedPerBlock,
                     .registersPerProcessor = attributeOf(handle, cuda::kRegistersPerProcessor),
                     .processors = info.processors,
                     .l2MiB = std::max(attributeOf(handle, cuda::kL2Bytes) >> 20, 1),
                     .gigabytesPerSecond = static_cast<int>(std::lround(bytes / 1e9))});
}

cuda::Address addressOf(const void* data) { return reinterpret_cast<cuda::Address>(data); }

} // namespace

int driverVersion() {
  int version = 0;
  check(driver().driverGetVersion(&version), "read the driver's version");
  return version;
}

std::string versionText(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

std::optional<std::string> driverMismatch(int nvrtcVersion) {
  // A cubin runs on every driver of its major version, and on newer ones.
  const int driver = driverVersion();
  if (nvrtcVersion / 1000 <= driver / 1000) return std::nullopt;
  return fmt::format("kernels from NVRTC {} need a driver for CUDA {}, and this one supports CUDA "
                     "{}; update the driver, or compile and bundle with NVRTC {} (set ATTNC_NVRTC "
                     "to its path)",
                     versionText(nvrtcVersion), nvrtcVersion / 1000, versionText(driver),
                     driver / 1000);
}

int deviceCount() {
  int count = 0;
  cuda::Result result = driver().init(0);
  if (result == 0) result = driver().deviceGetCount(&count);
  if (result != 0 || count == 0)
    throw Error(Error::Kind::Unavailable,
                fmt::format("the driver finds no GPU ({}); check nvidia-smi and "
                            "CUDA_VISIBLE_DEVICES",
                            result != 0 ? cuda::describe(result) : "none is visible"));
  return std::min(count, kMaxDevices);
}

bool hasDevice() {
  try {
    return deviceCount() > 0;
  } catch (const Error&) {
    return false;
  }
}

DeviceInfo deviceInfo(int device) {
  const int handle = handleOf(device);
  const auto attribute = [&](int which) { return attributeOf(handle, which); };
  std::array<char, 256> name{};
  check(driver().deviceGetName(name.data(), name.size() - 1, handle), "read the device's name");
  std::size_t memory = 0;
  check(driver().deviceTotalMem(&memory, handle), "read the device's memory size");
  return {.name = name.data(),
          .capability = 10 * attribute(cuda::kCapabilityMajor) + attribute(cuda::kCapabilityMinor),
          .processors = attribute(cuda::kProcessorCount),
          .sharedPerBlock = attribute(cuda::kSharedPerBlockOptIn),
          .memoryBytes = memory};
}

const Gpu& gpuOfDevice(int device) {
  static std::array<std::atomic<const Gpu*>, kMaxDevices>
      gpus{}; // the memory's clock is slow to read
  handleOf(device);
  if (gpus[device] == nullptr) gpus[device] = &describeDevice(device);
  return *gpus[device];
}

void* primaryContext(int device) {
  static std::mutex mutex;
  static std::array<cuda::Context, kMaxDevices> contexts{};
  const int handle = handleOf(device);
  const std::scoped_lock lock(mutex);
  if (contexts[device] == nullptr)
    check(driver().devicePrimaryCtxRetain(&contexts[device], handle), "open the device");
  return contexts[device];
}

void synchronize(int device) {
  const cuda::ContextScope scope(primaryContext(device));
  check(driver().ctxSynchronize(), "finish the work on the GPU");
}

void download(int device, void* destination, const void* source, std::size_t bytes) {
  if (bytes == 0) return;
  const cuda::ContextScope scope(primaryContext(device));
  check(driver().memcpyDtoH(destination, addressOf(source), bytes), "copy from the GPU");
}

DeviceBuffer::DeviceBuffer(int device, std::size_t bytes) : device_(device), bytes_(bytes) {
  if (bytes == 0) return;
  const cuda::ContextScope scope(primaryContext(device));
  cuda::Address address = 0;
  check(driver().memAlloc(&address, bytes), fmt::format("allocate {} bytes on the GPU", bytes));
  data_ = reinterpret_cast<void*>(address);
}

DeviceBuffer::DeviceBuffer(DeviceBuffer&& other) noexcept { *this = std::move(other); }

DeviceBuffer& DeviceBuffer::operator=(DeviceBuffer&& other) noexcept {
  std::swap(device_, other.device_);
  std::swap(bytes_, other.bytes_);
  std::swap(data_, other.data_);
  return *this;
}

DeviceBuffer::~DeviceBuffer() {
  if (data_ == nullptr) return;
  try {
    const cuda::ContextScope scope(primaryContext(device_));
    driver().memFree(addressOf(data_));
  } catch (const Error&) { // NOLINT(bugprone-empty-catch): a lost context took its memory along
  }
}

void DeviceBuffer::upload(const void* source) const {
  if (bytes_ == 0) return;
  const cuda::ContextScope scope(primaryContext(device_));
  check(driver().memcpyHtoD(addressOf(data_), source, bytes_), "copy to the GPU");
}

void DeviceBuffer::download(void* destination) const {
  attnc::download(device_, destination, data_, bytes_);
}

} // namespace attnc
