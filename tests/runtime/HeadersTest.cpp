// attnc declares parts of cuda.h, dlpack.h and NVTX itself. Where installed, they must agree.
#include "runtime/cuda/Driver.h"
#include "runtime/cuda/Nvtx.h"
#include "tests/Catch.h"

#include <attnc/attnc.h>

#include <dlfcn.h>

#include <type_traits>

#define CHECK_FIELD(Ours, ours, Theirs, theirs)                                                    \
  CHECK(offsetof(Ours, ours) == offsetof(Theirs, theirs))

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

TEST_CASE("the protocol of NVTX is as its header has it") {
  using namespace attnc::nvtx;
  CHECK(sizeof(Callbacks) == sizeof(NvtxExportTableCallbacks));
  CHECK_FIELD(Callbacks, getModuleTable, NvtxExportTableCallbacks, GetModuleFunctionTable);
  CHECK(std::array<int, 5>{kCallbacksTable, kVersionTable, kCoreModule, kRangePush, kRangePop} ==
        std::array<int, 5>{NVTX_ETID_CALLBACKS, NVTX_ETID_VERSIONINFO, NVTX_CB_MODULE_CORE,
                           NVTX_CBID_CORE_RangePushA, NVTX_CBID_CORE_RangePop});
}
#endif

#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>

TEST_CASE("attnc_tensor has the layout of DLTensor") {
  CHECK(sizeof(attnc_tensor) == sizeof(DLTensor));
  CHECK_FIELD(attnc_tensor, device.id, DLTensor, device.device_id);
  CHECK_FIELD(attnc_tensor, ndim, DLTensor, ndim);
  CHECK_FIELD(attnc_tensor, dtype.bits, DLTensor, dtype.bits);
  CHECK_FIELD(attnc_tensor, dtype.lanes, DLTensor, dtype.lanes);
  CHECK_FIELD(attnc_tensor, shape, DLTensor, shape);
  CHECK_FIELD(attnc_tensor, strides, DLTensor, strides);
  CHECK_FIELD(attnc_tensor, byte_offset, DLTensor, byte_offset);
  CHECK(std::array<int, 5>{ATTNC_DEVICE_CPU, ATTNC_DEVICE_CUDA, ATTNC_CODE_INT, ATTNC_CODE_FLOAT,
                           ATTNC_CODE_BFLOAT} ==
        std::array<int, 5>{kDLCPU, kDLCUDA, kDLInt, kDLFloat, kDLBfloat});
}
#endif

#if __has_include(<cuda.h>)
#include <cuda.h>

using namespace attnc::cuda;

namespace {

template <typename A, typename B> constexpr bool passedAlike() {
  if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>) {
    using Ours = std::remove_pointer_t<A>;
    if constexpr (std::is_void_v<Ours>)
      return true; // an opaque handle, or raw bytes
    else
      return passedAlike<Ours, std::remove_pointer_t<B>>();
  } else {
    return sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;
  }
}

/// `name` is what cuda.h's macros turn the function's name into, such as cuMemAlloc_v2.
template <typename... Ours, typename... Theirs>
void checkFunction(Result (*ours)(Ours...), CUresult (*)(Theirs...), const char* name) {
  static_assert((passedAlike<Ours, Theirs>() && ...));
  INFO(name);
  CHECK(reinterpret_cast<void*>(ours) == dlsym(RTLD_DEFAULT, name));
}

} // namespace

#define NAME_OF(function) #function
#define CHECK_FUNCTION(ours, theirs)                                                               \
  checkFunction(driver().ours, static_cast<decltype(&(theirs))>(nullptr), NAME_OF(theirs))

TEST_CASE("the driver's functions have the names and parameters that cuda.h gives them") {
  CHECK_FUNCTION(init, cuInit);
  CHECK_FUNCTION(driverGetVersion, cuDriverGetVersion);
  CHECK_FUNCTION(getErrorString, cuGetErrorString);
  CHECK_FUNCTION(deviceGetCount, cuDeviceGetCount);
  CHECK_FUNCTION(deviceGet, cuDeviceGet);
  CHECK_FUNCTION(deviceGetName, cuDeviceGetName);
  CHECK_FUNCTION(deviceGetAttribute, cuDeviceGetAttribute);
  CHECK_FUNCTION(deviceTotalMem, cuDeviceTotalMem);
  CHECK_FUNCTION(devicePrimaryCtxRetain, cuDevicePrimaryCtxRetain);
  CHECK_FUNCTION(ctxGetCurrent, cuCtxGetCurrent);
  CHECK_FUNCTION(ctxPushCurrent, cuCtxPushCurrent);
  CHECK_FUNCTION(ctxPopCurrent, cuCtxPopCurrent);
  CHECK_FUNCTION(ctxSynchronize, cuCtxSynchronize);
  CHECK_FUNCTION(threadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode);
  CHECK_FUNCTION(moduleLoadData, cuModuleLoadData);
  CHECK_FUNCTION(moduleGetFunction, cuModuleGetFunction);
  CHECK_FUNCTION(funcSetAttribute, cuFuncSetAttribute);
  CHECK_FUNCTION(launchKernelEx, cuLaunchKernelEx);
  CHECK_FUNCTION(tensorMapEncodeTiled, cuTensorMapEncodeTiled);
  CHECK_FUNCTION(memAlloc, cuMemAlloc);
  CHECK_FUNCTION(memFree, cuMemFree);
  CHECK_FUNCTION(memcpyHtoD, cuMemcpyHtoD);
  CHECK_FUNCTION(memcpyDtoH, cuMemcpyDtoH);
  CHECK_FUNCTION(memcpyDtoD, cuMemcpyDtoD);
  CHECK_FUNCTION(memsetD8, cuMemsetD8);
  CHECK_FUNCTION(memGetInfo, cuMemGetInfo);
  CHECK_FUNCTION(eventCreate, cuEventCreate);
  CHECK_FUNCTION(eventRecord, cuEventRecord);
  CHECK_FUNCTION(eventQuery, cuEventQuery);
  CHECK_FUNCTION(eventDestroy, cuEventDestroy);
}

TEST_CASE("the driver's constants and structs are those of cuda.h") {
  CHECK(kNotReady == CUDA_ERROR_NOT_READY);
  CHECK(kProcessorCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  CHECK(kMemoryKilohertz == CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
  CHECK(kMemoryBusBits == CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
  CHECK(kL2Bytes == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  CHECK(kRegistersPerProcessor == CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR);
  CHECK(kCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  CHECK(kCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  CHECK(kSharedPerBlockOptIn == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  CHECK(kMaxDynamicShared == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  CHECK(kDependentLaunch == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  CHECK(kCaptureRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
  CHECK(kMapFloat16 == CU_TENSOR_MAP_DATA_TYPE_FLOAT16);
  CHECK(kMapBFloat16 == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16);
  CHECK(kMapNoInterleave == CU_TENSOR_MAP_INTERLEAVE_NONE);
  CHECK(kMapSwizzle128 == CU_TENSOR_MAP_SWIZZLE_128B);
  CHECK(kMapPromote128 == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
  CHECK(kMapZeroFill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  CHECK(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute));
  CHECK_FIELD(LaunchAttribute, value, CUlaunchAttribute, value);
  CHECK_FIELD(LaunchConfig, block, CUlaunchConfig, blockDimX);
  CHECK_FIELD(LaunchConfig, sharedBytes, CUlaunchConfig, sharedMemBytes);
  CHECK_FIELD(LaunchConfig, stream, CUlaunchConfig, hStream);
  CHECK_FIELD(LaunchConfig, attributes, CUlaunchConfig, attrs);
  CHECK_FIELD(LaunchConfig, attributeCount, CUlaunchConfig, numAttrs);
}
#endif
