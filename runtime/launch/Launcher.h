// Loads a plan's cubin on each device, and launches it there.
#pragma once

#include "compiler/Signature.h"
#include "runtime/cache/Compile.h"
#include "runtime/cuda/Device.h"
#include "runtime/cuda/Nvtx.h"
#include "runtime/launch/Launch.h"

#include <array>
#include <atomic>
#include <cstddef>
#include <span>

namespace attnc {

struct LoadedPlan;

/// Any number of threads may use one at once. Throws Error.
class Launcher {
public:
  explicit Launcher(Compiled compiled);
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;
  ~Launcher();

  [[nodiscard]] const Plan& plan() const { return compiled_.code->plan; }

  /// Loads the cubin on `device`, as the first launch there otherwise does. Legal during capture.
  void load(int device) const;

  /// The plan's own workspace, and room for a copy of each view that needs one.
  [[nodiscard]] std::size_t workspaceBytes(const Arguments& arguments) const;

  /// Queues the plan on `stream` of the device's primary context. After load() it takes no lock
  /// and allocates nothing.
  void launch(int device, const Arguments& arguments, void* workspace, std::size_t workspaceBytes,
              void* stream = nullptr) const;

private:
  [[nodiscard]] const LoadedPlan& loadedOn(int device) const;

  Compiled compiled_;
  PlanNumbers numbers_;
  nvtx::Profiler profiler_ = nvtx::profiler();
  std::string rangeName_ = "attnc " + plan().signature.name;
  mutable std::array<std::atomic<const LoadedPlan*>, kMaxDevices> loaded_{};
};

} // namespace attnc
