// What a kernel is compiled for.
#pragma once

#include "compiler/Gpu.h"

#include <string>
#include <string_view>

namespace attnc {

struct Target {
  const Gpu* gpu = nullptr; ///< gives the instruction family and the budgets
  int capability = 0;       ///< the architecture that NVRTC compiles for
  std::string device;       ///< the driver's name for it, where `gpu` is its own description
};

/// The GPU that `name` asks for; if that is empty or `auto`, ATTNC_GPU's; else null. Touches no
/// driver. Throws Error for an unknown name.
const Gpu* requestedGpu(std::string_view name);

/// For emitting. A GPU's name gives that GPU and its own architecture. `auto` or nothing gives
/// targetForDevice(0), or ATTNC_GPU's own target where there is no device. Throws Error.
Target resolveTarget(std::string_view name);

/// For running: the device's architecture, with the family and budgets of requestedGpu(name) if
/// there is one. Throws Error if the device is missing or can't run that family.
Target targetForDevice(int device, std::string_view name = {});

} // namespace attnc
