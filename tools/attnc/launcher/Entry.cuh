// Between a launcher's C functions and its plan. The kernels come from the CUDA runtime.
#include <cuda_runtime_api.h>

#include <cmath>
#include <cstring>
#include <exception>
#include <string>
#include <utility>
#include <vector>

namespace attnc {

inline void checkRuntime(cudaError_t result, std::string_view action) {
  if (result != cudaSuccess)
    throw Error(Error::Kind::Device, fmt::format("can't {}: {} (CUDA error {})", action,
                                                 cudaGetErrorString(result), int{result}));
}

/// Through the runtime, so that a program needn't link the driver.
template <typename Function> void findInDriver(const char* name, Function*& function) {
  void* address = nullptr;
#if CUDART_VERSION >= 13000
  const auto result = cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault);
#else
  const auto result = cudaGetDriverEntryPoint(name, &address, cudaEnableDefault);
#endif
  checkRuntime(result, "reach NVIDIA's driver");
  if (address == nullptr)
    throw Error(Error::Kind::Unavailable, fmt::format("the driver has no {}; update it", name));
  function = reinterpret_cast<Function*>(address);
}

const cuda::Driver& cuda::driver() {
  static const Driver kDriver = [] {
    Driver api{};
    findInDriver("cuGetErrorString", api.getErrorString);
    findInDriver("cuDeviceGet", api.deviceGet);
    findInDriver("cuDeviceGetAttribute", api.deviceGetAttribute);
    findInDriver("cuThreadExchangeStreamCaptureMode", api.threadExchangeStreamCaptureMode);
    findInDriver("cuFuncSetAttribute", api.funcSetAttribute);
    findInDriver("cuLaunchKernelEx", api.launchKernelEx);
    findInDriver("cuTensorMapEncodeTiled", api.tensorMapEncodeTiled);
    return api;
  }();
  return kDriver;
}

/// It never changes, and keeps nothing of a device. So it serves any thread and any context.
class Standalone {
public:
  using Kernels = std::vector<const void*>;

  /// `arguments` below is the header's struct: `stamp`, a view for each tensor, and then a double
  /// for each scalar.
  Standalone(std::uint64_t stamp, int capability, const void* probe, Kernels steps,
             Kernels stagings, Plan plan)
      : stamp_(stamp), capability_(capability), probe_(probe), steps_(std::move(steps)),
        stagings_(std::move(stagings)), plan_(std::move(plan)), numbers_(plan_) {}

  std::size_t workspaceBytes(const void* arguments) const {
    return workspaceBytesOf(plan_, numbers_, bind(arguments).arguments());
  }

  void launch(const void* arguments, void* workspace, std::size_t bytes, void* stream) const {
    const Binding binding = bind(arguments);
    binding.checkAddresses(workspace, bytes);
    launchPlan(plan_, numbers_, load(), binding.arguments(), workspace, bytes, stream);
  }

private:
  template <typename T> static T take(const char*& next) {
    T value;
    std::memcpy(&value, std::exchange(next, next + sizeof value), sizeof value);
    return value;
  }

  static TensorArgument argumentOf(const Signature::Tensor& declared, const attnc_view& given) {
    const std::size_t rank = declared.shape.size();
    for (std::size_t d = rank; d < std::size(given.shape); ++d)
      if (given.shape[d] != 0)
        refuse("tensor '{}' has {} dimensions, so shape[{}] must be 0, not {}", declared.name, rank,
               d, given.shape[d]);
    TensorArgument tensor = compactTensor(declared.type, {given.shape, rank}, given.data);
    if (given.strides != nullptr) std::copy_n(given.strides, rank, tensor.view.strides.begin());
    return tensor;
  }

  Binding bind(const void* arguments) const {
    const char* next = static_cast<const char*>(arguments);
    if (next == nullptr) refuse("the arguments are null");
    if (take<std::uint64_t>(next) != stamp_)
      refuse("the arguments didn't start as this launcher's defaults; get them from its "
             "_defaults function, and build with the header that was emitted with it");
    llvm::SmallVector<TensorArgument, kMaxArguments> tensors;
    for (const Signature::Tensor& tensor : plan_.signature.tensors)
      tensors.push_back(argumentOf(tensor, take<attnc_view>(next)));
    llvm::SmallVector<double, kMaxScalars> scalars;
    for (const Signature::Scalar& scalar : plan_.signature.scalars) {
      scalars.push_back(take<double>(next));
      if (!scalar.defaultValue && std::isnan(scalars[scalars.size() - 1]))
        refuse("scalar '{}' has no default, so it must be set", scalar.name);
    }
    return Binding(plan_.signature, tensors, scalars);
  }

  static cuda::Function functionOf(const void* kernel) {
    cudaFunction_t function = nullptr;
    checkRuntime(cudaGetFuncBySymbol(&function, kernel), "load the launcher's kernels");
    return function;
  }

  /// Whether the current device's kernels are those that have no body.
  bool isBuiltForAnother() const {
    constexpr int kMaxThreads = 0; // CUfunction_attribute
    static const auto getAttribute = [] {
      cuda::Result (*function)(int*, int, cuda::Function) = nullptr;
      findInDriver("cuFuncGetAttribute", function);
      return function;
    }();
    int threads = 0;
    cuda::check(getAttribute(&threads, kMaxThreads, functionOf(probe_)), "inspect a kernel");
    return threads == 32;
  }

  /// On the current device, and valid until this thread's next call. Legal during capture.
  const DeviceKernels& load() const {
    const cuda::Driver& api = cuda::driver();
    const cuda::RelaxedCapture relaxed;
    int device = 0;
    int handle = 0;
    checkRuntime(cudaGetDevice(&device), "find the current device");
    cuda::check(api.deviceGet(&handle, device), "find the current device");
    const auto attribute = [&](int which) {
      int value = 0;
      cuda::check(api.deviceGetAttribute(&value, which, handle), "read the device's attributes");
      return value;
    };
    thread_local DeviceKernels loaded;
    loaded.capability = 10 * attribute(cuda::kCapabilityMajor) + attribute(cuda::kCapabilityMinor);
    loaded.processors = attribute(cuda::kProcessorCount);
    if (loaded.capability != capability_)
      refuse("the launcher was emitted for sm_{}, but device {} is sm_{}; emit one for that device",
             capability_, device, loaded.capability);
    if (isBuiltForAnother())
      refuse("the launcher's file wasn't built for device {}; give nvcc the -arch that its first "
             "lines name",
             device);
    const int limit = attribute(cuda::kSharedPerBlockOptIn);
    loaded.steps.clear();
    for (std::size_t index = 0; index < steps_.size(); ++index) {
      const int bytes = plan_.steps[index].sharedBytes;
      if (bytes > limit)
        refuse("a kernel needs {} KiB of shared memory, but device {} has {} KiB; emit a launcher "
               "for that device",
               llvm::divideCeil(bytes, 1024), device, limit / 1024);
      loaded.steps.push_back(functionOf(steps_[index]));
      cuda::check(api.funcSetAttribute(loaded.steps.back(), cuda::kMaxDynamicShared, bytes),
                  "reserve the kernel's shared memory");
    }
    loaded.stagings.clear();
    for (const void* kernel : stagings_) loaded.stagings.push_back(functionOf(kernel));
    return loaded;
  }

  std::uint64_t stamp_;
  int capability_;
  const void* probe_;
  Kernels steps_, stagings_;
  Plan plan_;
  PlanNumbers numbers_;
};

inline std::array<char, 1024>& lastError() {
  thread_local std::array<char, 1024> text{};
  return text;
}

/// Runs `body`, and gives the status that the header describes.
template <typename Body> int statusOf(const Body& body) {
  const auto fail = [](const std::exception& error, int status) {
    std::strncpy(lastError().data(), error.what(), lastError().size() - 1);
    return status;
  };
  try {
    body();
    return 0;
  } catch (const Error& error) {
    return fail(error, error.kind() == Error::Kind::InvalidArgument ? 1 : 2);
  } catch (const std::exception& error) {
    return fail(error, 2);
  }
}

} // namespace attnc
