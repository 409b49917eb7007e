// A plan's cubin, loaded in a device's primary context.
#pragma once

#include "runtime/cache/Compile.h"
#include "runtime/launch/Launch.h"

namespace attnc {

struct LoadedPlan : DeviceKernels {
  /// Legal during stream capture. Throws Error if the device can't run the cubin.
  LoadedPlan(const Compiled& compiled, int device);

  cuda::Context context = nullptr;
};

} // namespace attnc
