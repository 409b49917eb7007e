// CUDA devices and their memory. The driver is loaded when first needed. Throws Error.
#pragma once

#include "compiler/Gpu.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace attnc {

inline constexpr int kMaxDevices = 64;

struct DeviceInfo {
  std::string name;
  int capability = 0; ///< 10 * major + minor
  int processors = 0;
  int sharedPerBlock = 0; ///< bytes
  std::uint64_t memoryBytes = 0;
};

/// The newest CUDA that the driver supports, as 1000 * major + 10 * minor. Throws Error
/// (Unavailable), saying what to do, if there is no driver.
int driverVersion();

/// Such a version as people write it: `12.4`.
std::string versionText(int version);

/// Both versions and the fix, if the driver can't run what that NVRTC makes. Else nothing.
std::optional<std::string> driverMismatch(int nvrtcVersion);

/// Throws Error (Unavailable), saying what to do, if there is no driver or no GPU.
int deviceCount();

/// Whether deviceCount() would succeed.
bool hasDevice();

DeviceInfo deviceInfo(int device);

/// The listed card, if the device has its name, SMs and shared memory. Any other gets its own
/// limits.
const Gpu& gpuOfDevice(int device);

/// The device's primary context, which stays retained for the life of the process.
void* primaryContext(int device);

/// Waits for all work on the device, and throws if any of it failed.
void synchronize(int device);

/// Copies from the device's memory to the host's, in order with the default stream.
void download(int device, void* destination, const void* source, std::size_t bytes);

class DeviceBuffer {
public:
  /// Aligned to 256 bytes. Its data is null if `bytes` is 0.
  DeviceBuffer(int device, std::size_t bytes);
  DeviceBuffer(DeviceBuffer&& other) noexcept;
  DeviceBuffer& operator=(DeviceBuffer&& other) noexcept;
  ~DeviceBuffer();

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return bytes_; }

  /// Each copies size() bytes, in order with the default stream.
  void upload(const void* source) const;
  void download(void* destination) const;

private:
  int device_ = 0;
  std::size_t bytes_ = 0;
  void* data_ = nullptr;
};

} // namespace attnc
