// The part of the CUDA driver API that attnc uses, declared here so that no toolkit is needed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace attnc::cuda {

using Result = int;
using Context = void*;
using Module = void*;
using Function = void*;
using Stream = void*;
using Mark = void*; // CUevent
using Address = unsigned long long;

inline constexpr Result kNotReady = 600;
inline constexpr int kProcessorCount = 16;        // CUdevice_attribute
inline constexpr int kMemoryKilohertz = 36;       // CUdevice_attribute
inline constexpr int kMemoryBusBits = 37;         // CUdevice_attribute
inline constexpr int kL2Bytes = 38;               // CUdevice_attribute
inline constexpr int kCapabilityMajor = 75;       // CUdevice_attribute
inline constexpr int kCapabilityMinor = 76;       // CUdevice_attribute
inline constexpr int kRegistersPerProcessor = 82; // CUdevice_attribute
inline constexpr int kSharedPerBlockOptIn = 97;   // CUdevice_attribute
inline constexpr int kMaxDynamicShared = 8;       // CUfunction_attribute
inline constexpr int kDependentLaunch = 6;        // CUlaunchAttributeID
inline constexpr int kCaptureRelaxed = 2;         // CUstreamCaptureMode
inline constexpr int kMapBytes = 0;               // CUtensorMapDataType
inline constexpr int kMapFloat16 = 6;             // CUtensorMapDataType
inline constexpr int kMapBFloat16 = 9;            // CUtensorMapDataType
inline constexpr int kMapNoInterleave = 0;        // CUtensorMapInterleave
inline constexpr int kMapSwizzle128 = 3;          // CUtensorMapSwizzle
inline constexpr int kMapPromote128 = 2;          // CUtensorMapL2promotion
inline constexpr int kMapZeroFill = 0;            // CUtensorMapFloatOOBfill

struct LaunchAttribute {
  int id = 0;
  alignas(8) std::array<int, 16> value{};
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned sharedBytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attributeCount;
};

struct Driver {
  Result (*init)(unsigned flags);
  Result (*driverGetVersion)(int* version);
  Result (*getErrorString)(Result result, const char** text);
  Result (*deviceGetCount)(int* count);
  Result (*deviceGet)(int* handle, int ordinal);
  Result (*deviceGetName)(char* name, int capacity, int handle);
  Result (*deviceGetAttribute)(int* value, int attribute, int handle);
  Result (*deviceTotalMem)(std::size_t* bytes, int handle);
  Result (*devicePrimaryCtxRetain)(Context* context, int handle);
  Result (*ctxGetCurrent)(Context* context);
  Result (*ctxPushCurrent)(Context context);
  Result (*ctxPopCurrent)(Context* context);
  Result (*ctxSynchronize)();
  Result (*threadExchangeStreamCaptureMode)(int* mode);
  Result (*moduleLoadData)(Module* module, const void* image);
  Result (*moduleGetFunction)(Function* function, Module module, const char* name);
  Result (*funcSetAttribute)(Function function, int attribute, int value);
  Result (*launchKernelEx)(const LaunchConfig* config, Function function, void** parameters,
                           void** extra);
  Result (*tensorMapEncodeTiled)(void* map, int type, std::uint32_t rank, void* data,
                                 const std::uint64_t* sizes, const std::uint64_t* byteStrides,
                                 const std::uint32_t* box, const std::uint32_t* steps,
                                 int interleave, int swizzle, int promotion, int fill);
  Result (*memAlloc)(Address* address, std::size_t bytes);
  Result (*memFree)(Address address);
  Result (*memcpyHtoD)(Address destination, const void* source, std::size_t bytes);
  Result (*memcpyDtoH)(void* destination, Address source, std::size_t bytes);
  Result (*memcpyDtoD)(Address destination, Address source, std::size_t bytes);
  Result (*memsetD8)(Address destination, unsigned char value, std::size_t bytes);
  Result (*memGetInfo)(std::size_t* free, std::size_t* total);
  Result (*eventCreate)(Mark* event, unsigned flags);
  Result (*eventRecord)(Mark event, Stream stream);
  Result (*eventQuery)(Mark event);
  Result (*eventElapsedTime)(float* milliseconds, Mark start, Mark end);
  Result (*eventDestroy)(Mark event);
};

/// Loads the driver without initializing it. Throws Error (Unavailable).
const Driver& driver();

/// The driver's words for a result.
std::string_view describe(Result result);

[[noreturn]] void fail(Result result, std::string_view action);

/// Throws Error (Device), saying "can't `action`", unless `result` is success.
inline void check(Result result, std::string_view action) {
  if (result != 0) fail(result, action);
}

/// Makes a context current on this thread, and then restores the one that was.
class ContextScope {
public:
  explicit ContextScope(Context context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

private:
  bool pushed_ = false;
};

/// Lets this thread make calls that a stream capture in progress would otherwise forbid.
class RelaxedCapture {
public:
  RelaxedCapture() { driver().threadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver().threadExchangeStreamCaptureMode(&mode_); }

private:
  int mode_ = kCaptureRelaxed;
};

} // namespace attnc::cuda
