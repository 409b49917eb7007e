#include "runtime/Target.h"

#include "compiler/Refuse.h"
#include "runtime/Environment.h"
#include "runtime/cuda/Device.h"

#include <fmt/format.h>
#include <llvm/ADT/StringRef.h>

namespace attnc {
namespace {

bool isAutomatic(llvm::StringRef name) { return name.empty() || name.equals_insensitive("auto"); }

} // namespace

const Gpu* requestedGpu(std::string_view name) {
  if (!isAutomatic(name)) return &findGpu(name);
  const std::string_view variable = environment("ATTNC_GPU");
  if (isAutomatic(variable)) return nullptr;
  try {
    return &findGpu(variable);
  } catch (const Error& error) {
    throw Error(error.kind(), fmt::format("ATTNC_GPU: {}", error.what()));
  }
}

Target resolveTarget(std::string_view name) {
  const Gpu* gpu = requestedGpu(name);
  if (gpu != nullptr && (!isAutomatic(name) || !hasDevice())) return {gpu, gpu->capability};
  try {
    return targetForDevice(0);
  } catch (const Error& error) {
    if (hasDevice()) throw;
    throw Error(error.kind(),
                fmt::format("{}. To compile without a GPU, name one, such as h100", error.what()));
  }
}

Target targetForDevice(int device, std::string_view name) {
  const Gpu* requested = requestedGpu(name);
  const DeviceInfo info = deviceInfo(device);
  const Gpu& own = gpuOfDevice(device);
  if (requested == nullptr) return {&own, info.capability, info.name};
  if (requested->family == Family::Hopper && own.family != Family::Hopper)
    refuse("kernels for {} use Hopper's instructions, which {} (sm_{}) lacks; "
           "name {} instead, or name no GPU and unset ATTNC_GPU",
           requested->name, info.name, info.capability, own.name);
  return {requested, info.capability};
}

} // namespace attnc
