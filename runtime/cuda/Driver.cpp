#include "runtime/cuda/Driver.h"

#include "runtime/cuda/Device.h"
#include "runtime/cuda/SharedLibrary.h"

namespace attnc::cuda {
namespace {

constexpr int kOldestVersion = 12000;

Driver loadDriver() {
  const SharedLibrary library("libcuda.so.1",
                              "running on a GPU needs NVIDIA's driver, version 525 or newer");
  Driver api{};
  library.find("cuInit", api.init);
  library.find("cuDriverGetVersion", api.driverGetVersion);
  if (int version = 0; api.driverGetVersion(&version) == 0 && version < kOldestVersion)
    throw Error(Error::Kind::Unavailable,
                fmt::format("the driver supports CUDA {}, and attnc needs {}; update NVIDIA's "
                            "driver to version 525 or newer",
                            versionText(version), versionText(kOldestVersion)));
  library.find("cuGetErrorString", api.getErrorString);
  library.find("cuDeviceGetCount", api.deviceGetCount);
  library.find("cuDeviceGet", api.deviceGet);
  library.find("cuDeviceGetName", api.deviceGetName);
  library.find("cuDeviceGetAttribute", api.deviceGetAttribute);
  library.find("cuDeviceTotalMem_v2", api.deviceTotalMem);
  library.find("cuDevicePrimaryCtxRetain", api.devicePrimaryCtxRetain);
  library.find("cuCtxGetCurrent", api.ctxGetCurrent);
  library.find("cuCtxPushCurrent_v2", api.ctxPushCurrent);
  library.find("cuCtxPopCurrent_v2", api.ctxPopCurrent);
  library.find("cuCtxSynchronize", api.ctxSynchronize);
  library.find("cuThreadExchangeStreamCaptureMode", api.threadExchangeStreamCaptureMode);
  library.find("cuModuleLoadData", api.moduleLoadData);
  library.find("cuModuleGetFunction", api.moduleGetFunction);
  library.find("cuFuncSetAttribute", api.funcSetAttribute);
  library.find("cuLaunchKernelEx", api.launchKernelEx);
  library.find("cuTensorMapEncodeTiled", api.tensorMapEncodeTiled);
  library.find("cuMemAlloc_v2", api.memAlloc);
  library.find("cuMemFree_v2", api.memFree);
  library.find("cuMemcpyHtoD_v2", api.memcpyHtoD);
  library.find("cuMemcpyDtoH_v2", api.memcpyDtoH);
  library.find("cuMemcpyDtoD_v2", api.memcpyDtoD);
  library.find("cuMemsetD8_v2", api.memsetD8);
  library.find("cuMemGetInfo_v2", api.memGetInfo);
  library.find("cuEventCreate", api.eventCreate);
  library.find("cuEventRecord", api.eventRecord);
  library.find("cuEventQuery", api.eventQuery);
  library.find("cuEventElapsedTime", api.eventElapsedTime);
  library.find("cuEventDestroy_v2", api.eventDestroy);
  return api;
}

} // namespace

const Driver& driver() {
  static const Driver kDriver = loadDriver();
  return kDriver;
}

ContextScope::ContextScope(Context context) {
  Context current = nullptr;
  check(driver().ctxGetCurrent(&current), "read the current context");
  if (current == context) return;
  check(driver().ctxPushCurrent(context), "enter the device's context");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  Context popped = nullptr;
  if (pushed_) driver().ctxPopCurrent(&popped);
}

} // namespace attnc::cuda
