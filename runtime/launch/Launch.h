// One launch of a plan, whoever loaded its kernels. It knows no attention variant. Throws Error.
#pragma once

#include "compiler/Plan.h"
#include "runtime/cuda/Driver.h"
#include "runtime/launch/Calculator.h"

#include <cstddef>
#include <vector>

namespace attnc {

inline constexpr std::size_t kWorkspaceAlignment = 256;

/// A plan's expressions, by their places among a calculator's results.
struct PlanNumbers {
  /// Refuses a plan that can't be launched.
  explicit PlanNumbers(const Plan& plan);

  Calculator calculator;
  std::vector<std::vector<int>> temporaries; ///< their sizes
  std::vector<std::vector<int>> steps;       ///< each parameter's value, if any, and last the grid
};

/// A plan's kernels on one device, with their shared memory reserved.
struct DeviceKernels {
  int capability = 0; ///< 10 * major + minor
  int processors = 0;
  std::vector<cuda::Function> steps;
  std::vector<cuda::Function> stagings;
};

/// The plan's own workspace, and room for a copy of each view that needs one.
std::size_t workspaceBytesOf(const Plan& plan, const PlanNumbers& places,
                             const Arguments& arguments);

/// Queues the plan on `stream` of the current context. It takes no lock and allocates nothing.
void launchPlan(const Plan& plan, const PlanNumbers& places, const DeviceKernels& loaded,
                const Arguments& arguments, void* workspace, std::size_t workspaceBytes,
                cuda::Stream stream);

} // namespace attnc
