// A stand-in for the CUDA runtime, over the mock driver. A kernel is an exported host function,
// which never runs. MOCK_CUBIN may name a cubin of the simulator, whose kernel of that name does.
// With MOCK_OTHER_ARCHITECTURE, kernels look as if they had been built for one.
#include "runtime/cuda/Driver.h"
#include "tests/launcher/cudart/cuda_runtime_api.h"

#include <cxxabi.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>

using namespace attnc::cuda;

extern "C" {
Result cuGetErrorString(Result, const char**);
Result cuDevicePrimaryCtxRetain(Context*, int);
Result cuCtxGetCurrent(Context*);
Result cuCtxPushCurrent_v2(Context);
Result cuCtxPopCurrent_v2(Context*);
Result cuModuleLoadData(Module*, const void*);
Result cuModuleGetFunction(Function*, Module, const char*);
Result cuMemAlloc_v2(Address*, std::size_t);
}

namespace {

constexpr Result kInvalidValue = 1;
constexpr cudaError_t kInvalidDeviceFunction = 98;

thread_local int currentDevice = 0;

/// As in the real runtime, a thread has no context until it makes a call that needs one.
void needContext() {
  Context context = nullptr;
  cuCtxGetCurrent(&context);
  if (context == nullptr) cudaSetDevice(currentDevice);
}

/// With no namespace and no parameters. Empty if the address is no such function's.
std::string nameAt(const void* symbol) {
  Dl_info info{};
  if (dladdr(symbol, &info) == 0 || info.dli_saddr != symbol) return {};
  const std::unique_ptr<char, decltype(&std::free)> text(
      abi::__cxa_demangle(info.dli_sname, nullptr, nullptr, nullptr), std::free);
  if (text == nullptr) return {};
  const std::string name(text.get(), std::strcspn(text.get(), "("));
  return name.substr(name.rfind(':') + 1);
}

std::string cubinWith(const std::string& kernel) {
  const char* path = std::getenv("MOCK_CUBIN");
  return path == nullptr || kernel == "attnc_probe"
             ? "runs nothing"
             : (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

} // namespace

/// Gives the most threads in a block.
extern "C" [[gnu::visibility("default")]] Result cuFuncGetAttribute(int* value, int which,
                                                                    Function) {
  *value = std::getenv("MOCK_OTHER_ARCHITECTURE") != nullptr ? 32 : 1024;
  return which == 0 ? 0 : kInvalidValue;
}

const char* cudaGetErrorString(cudaError_t error) {
  const char* text = nullptr;
  cuGetErrorString(error, &text);
  return text;
}

cudaError_t cudaSetDevice(int device) {
  currentDevice = device;
  Context context = nullptr;
  cuCtxPopCurrent_v2(&context);
  cuDevicePrimaryCtxRetain(&context, device);
  return cuCtxPushCurrent_v2(context);
}

cudaError_t cudaGetDevice(int* device) { return *device = currentDevice, cudaSuccess; }

cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function, const void* symbol) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, Function> functions;
  needContext();
  const std::scoped_lock lock(mutex);
  Function& known = functions[{symbol, currentDevice}];
  if (known != nullptr) return *function = known, cudaSuccess;
  const std::string name = nameAt(symbol);
  if (name.empty()) return kInvalidDeviceFunction;
  Module module = nullptr;
  if (const Result result = cuModuleLoadData(&module, cubinWith(name).c_str())) return result;
  if (const Result result = cuModuleGetFunction(function, module, name.c_str())) return result;
  return known = *function, cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned,
                                             unsigned long long) {
  return *address = dlsym(RTLD_DEFAULT, name), cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  needContext();
  Address allocated = 0;
  const Result result = cuMemAlloc_v2(&allocated, bytes);
  return *address = reinterpret_cast<void*>(allocated), result;
}

cudaError_t cudaMemcpy(void* destination, const void* source, size_t bytes, int) {
  return std::memcpy(destination, source, bytes), cudaSuccess;
}
