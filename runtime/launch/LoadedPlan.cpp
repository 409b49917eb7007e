#include "runtime/launch/LoadedPlan.h"

#include "compiler/Refuse.h"
#include "runtime/cache/DiskCache.h"
#include "runtime/cuda/Device.h"

#include <map>
#include <mutex>
#include <utility>

namespace attnc {
namespace {

/// Loads each cubin once for each device, and never unloads it: a captured CUDA graph may use it
/// for as long as the process lives.
cuda::Module moduleFor(const Binary& binary, int device) {
  static std::mutex mutex;
  static auto* modules = new std::map<std::pair<std::string, int>, cuda::Module>;
  const std::scoped_lock lock(mutex);
  cuda::Module& known = (*modules)[{DiskCache::keyOf({binary.cubin}), device}];
  if (known != nullptr) return known;
  cuda::Module loaded = nullptr;
  if (const cuda::Result result = cuda::driver().moduleLoadData(&loaded, binary.cubin.data())) {
    const std::optional<std::string> mismatch = driverMismatch(binary.version);
    throw Error(
        mismatch ? Error::Kind::Unavailable : Error::Kind::Device,
        fmt::format("can't load the kernel: {} (CUDA error {}); {}", cuda::describe(result), result,
                    mismatch.value_or(fmt::format(
                        "NVRTC {} made it, and the driver supports CUDA {}. If NVRTC is the "
                        "newer, update the driver or set ATTNC_NVRTC to an older NVRTC",
                        versionText(binary.version), versionText(driverVersion())))));
  }
  return known = loaded;
}

cuda::Function functionOf(cuda::Module module, const std::string& name) {
  cuda::Function function = nullptr;
  cuda::check(cuda::driver().moduleGetFunction(&function, module, name.c_str()),
              "find the kernel " + name);
  return function;
}

} // namespace

LoadedPlan::LoadedPlan(const Compiled& compiled, int device) {
  const DeviceInfo info = deviceInfo(device);
  if (info.capability != compiled.target.capability)
    refuse("the kernel was compiled for sm_{}, but device {} ({}) is sm_{}; compile it for that "
           "device",
           compiled.target.capability, device, info.name, info.capability);
  capability = info.capability;
  processors = info.processors;

  const cuda::RelaxedCapture relaxed;
  context = primaryContext(device);
  const cuda::ContextScope scope(context);
  const cuda::Module module = moduleFor(*compiled.binary, device);
  for (const Step& step : compiled.code->plan.steps) {
    if (step.sharedBytes > info.sharedPerBlock)
      refuse("the kernel for {} needs {} KiB of shared memory, but {} has {} KiB; name no GPU and "
             "unset ATTNC_GPU",
             compiled.target.gpu->name, (step.sharedBytes + 1023) / 1024, info.name,
             info.sharedPerBlock / 1024);
    steps.push_back(functionOf(module, step.kernel));
    cuda::check(
        cuda::driver().funcSetAttribute(steps.back(), cuda::kMaxDynamicShared, step.sharedBytes),
        "reserve the kernel's shared memory");
  }
  for (const Staging& staging : compiled.code->plan.stagings)
    stagings.push_back(functionOf(module, staging.kernel));
}

} // namespace attnc
