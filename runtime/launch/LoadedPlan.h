// A plan's kernels on one device.
#pragma once

#include "runtime/cache/Compile.h"
#include "runtime/cuda/Driver.h"

#include <vector>

namespace attnc {

struct LoadedPlan {
  /// Legal during stream capture. Throws Error if the device can't run the cubin.
  LoadedPlan(const Compiled& compiled, int device);

  cuda::Context context = nullptr;
  int processors = 0;
  std::vector<cuda::Function> steps;
  std::vector<cuda::Function> stagings;
};

} // namespace attnc
