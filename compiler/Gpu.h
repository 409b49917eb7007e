// GPUs as data: the budgets and rates that schedules are chosen by. Free of MLIR.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace attnc {

enum class Family : std::uint8_t {
  Ampere, ///< cp.async and mma.sync; also serves Ada and Blackwell
  Hopper, ///< TMA, wgmma, and producer and consumer roles
};

struct Gpu {
  std::string_view name;
  int capability = 0; ///< 10 * major + minor
  Family family = Family::Ampere;
  int sharedPerBlock = 0; ///< bytes
  int sharedPerProcessor = 0;
  int registersPerProcessor = 0;
  int processors = 0;
  int l2MiB = 0;
  int gigabytesPerSecond = 0;
  int teraflops = 0; ///< dense 16-bit products, accumulated in fp32
  int megahertz = 0; ///< the clock at which `teraflops` holds
};

std::span<const Gpu> knownGpus();

/// Finds a GPU by name (`h100`, `RTX 4090`) or architecture (`sm_90`, `sm90a`, `9.0`), in any case.
/// Throws Error, listing the known names, for one that is unknown or too old.
const Gpu& findGpu(std::string_view name);

/// The description that best fits a device, given the driver's name for it. Throws Error if the
/// device is too old.
const Gpu& gpuForDevice(std::string_view deviceName, int capability);

/// What NVRTC calls a compute capability: `sm_80`, `sm_90a`.
std::string architectureName(int capability);

} // namespace attnc
