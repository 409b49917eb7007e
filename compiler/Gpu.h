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

/// Finds a GPU by name (`h100`, `RTX 4090`) or architecture (`sm_90`, `sm100f`, `9.0`), in any
/// case. Limits of its own may follow, as in `sm_89:sms=76:l2=64`. A Gpu's name finds that Gpu,
/// which lives as long as the process. Throws Error, listing the known names, for one that is
/// unknown or too old. Thread-safe.
const Gpu& findGpu(std::string_view name);

/// The listed card that the driver's name for a device has as a word, or null.
/// Throws Error if the device is too old.
const Gpu* listedCard(std::string_view deviceName, int capability);

/// `like`, with the limits that aren't 0 in `own`, under a name that spells those that differ.
const Gpu& withLimits(const Gpu& like, const Gpu& own);

/// What NVRTC calls a compute capability: `sm_80`, `sm_90a`.
std::string architectureName(int capability);

} // namespace attnc
