#include "tests/runtime/MockDriver.h"

#include "runtime/cuda/Driver.h"
#include "runtime/cuda/Nvtx.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <optional>
#include <sstream>

using namespace attnc::cuda;

namespace {

constexpr Result kInvalidValue = 1;
constexpr Result kInvalidContext = 201;
constexpr Result kInvalidHandle = 400;
constexpr Result kNotFound = 500;
constexpr Result kIllegalAddress = 700;
constexpr Result kOutOfResources = 701;
constexpr Result kLaunchFailed = 719;
constexpr Result kNotInCapture = 900;

struct Device {
  const char* name;
  int capability;
  int processors;
  int sharedKiB;
  int l2MiB = 50;
  int memoryMegahertz = 1593; ///< on a bus of 5,120 bits
};

/// MOCK_CARD replaces the first, as in `NVIDIA B300,103,148,227,126,6250`.
Device firstDevice() {
  static std::string name;
  const char* card = std::getenv("MOCK_CARD");
  std::istringstream text(card != nullptr ? card : "NVIDIA H100 80GB HBM3,90,132,227,50,2619");
  std::getline(text, name, ',');
  Device device{name.c_str()};
  for (int* number : {&device.capability, &device.processors, &device.sharedKiB, &device.l2MiB,
                      &device.memoryMegahertz})
    (text >> *number).ignore();
  return device;
}

std::array<Device, mock::kDevices> devices{{firstDevice(),
                                            {"NVIDIA H100 PCIe", 90, 114, 227},
                                            {"NVIDIA L4", 89, 58, 99},
                                            {"Tesla T4", 75, 40, 64}}};

struct Cubin {
  Device* device;
  std::string role; ///< from MOCK_MODULES
  sim::Module* simulated;
};

struct Kernel {
  std::string name;
  Device* device;
  std::string role;
  const sim::Kernel* simulated;
  unsigned sharedLimit = 48 * 1024;
};

// A context is the address of its device.
thread_local std::array<Device*, 8> contexts{};
thread_local std::size_t depth = 0;
thread_local int mode = 0;
thread_local std::string simulatedFault;

std::atomic<std::uint64_t> microseconds = 0, synchronizations = 0;

std::atomic<bool> hasFaulted = false, hangs = false;

/// What cuMemsetD8 has set since the last launch, by address.
std::map<char*, std::size_t> unwritten;

struct Event {
  std::optional<double> milliseconds;
  std::uint64_t synchronizations = 0; ///< before it was recorded
};

std::vector<std::string> listIn(const char* variable) {
  const char* list = std::getenv(variable);
  std::istringstream text(list != nullptr ? list : "");
  std::vector<std::string> items;
  for (std::string item; std::getline(text, item, ',');) items.push_back(item);
  return items;
}

void run(const Kernel& kernel) {
  static const std::vector<std::string> durations = listIn("MOCK_KERNEL_MICROSECONDS");
  static std::atomic<std::size_t> launches = 0;
  if (const long own = std::strtol(kernel.role.c_str(), nullptr, 10); own > 0)
    microseconds += own;
  else if (!durations.empty())
    microseconds += std::stoi(durations[launches++ % durations.size()]);
  if (kernel.role == "faults") hasFaulted = true;
  if (kernel.role == "hangs") hangs = true;

  const std::scoped_lock lock(mock::state().mutex);
  for (const auto& [start, bytes] : unwritten) {
    if (!kernel.role.ends_with("idle")) std::memset(start, 0x3C, bytes);
    if (kernel.role.ends_with("wrong")) std::memset(start, 0x3E, std::min<std::size_t>(bytes, 32));
    if (kernel.role.ends_with("close")) *start = 0x3D;
  }
  unwritten.clear();
}

/// Such a call never returns behind a kernel that hangs.
void finishWork() {
  while (hangs) pause();
  ++synchronizations;
}

Device* current() { return contexts[depth]; }

/// For a call that needs a context, and that a capture forbids.
Result checkUnsafeCall() {
  if (current() == nullptr) return kInvalidContext;
  if (hasFaulted) return kIllegalAddress;
  return mock::state().capturing && mode != kCaptureRelaxed ? kNotInCapture : 0;
}

template <typename T, typename Value> Result give(T* result, Value value) {
  *result = value;
  return 0;
}

Result copy(void* destination, const void* source, std::size_t bytes) {
  std::memcpy(destination, source, bytes);
  return checkUnsafeCall();
}

int pushRange(const char* name) {
  mock::state().ranges.emplace_back(name);
  return 0;
}

int popRange() {
  mock::state().ranges.pop_back();
  return 0;
}

} // namespace

mock::State& mock::state() {
  static State state;
  return state;
}

mock::State& mock::reset() {
  state().launches.clear();
  state().parameterCounts.clear();
  state().recording = true;
  state().capturing = false;
  state().launchResult = 0;
  return state();
}

std::size_t mock::contextDepth() { return depth; }
int mock::captureMode() { return mode; }
double mock::milliseconds() { return static_cast<double>(microseconds) / 1e3; }

#pragma GCC visibility push(default)
extern "C" {

int InitializeInjectionNvtx2(const void* (*getExportTable)(std::uint32_t)) {
  using namespace attnc;
  const auto* callbacks =
      static_cast<const nvtx::Callbacks*>(getExportTable(nvtx::kCallbacksTable));
  nvtx::Function** table = nullptr;
  unsigned count = 0;
  if (callbacks->getModuleTable(nvtx::kCoreModule, &table, &count) == 0 || count <= nvtx::kRangePop)
    return 0;
  *table[nvtx::kRangePush] = reinterpret_cast<nvtx::Function>(pushRange);
  *table[nvtx::kRangePop] = reinterpret_cast<nvtx::Function>(popRange);
  return 1;
}

Result cuInit(unsigned flags) {
  ++mock::state().initializations;
  return flags == 0 ? 0 : kInvalidValue;
}
Result cuDriverGetVersion(int* version) {
  const std::vector<std::string> given = listIn("MOCK_DRIVER_VERSION");
  return give(version, given.empty() ? mock::state().version : std::stoi(given[0]));
}
Result cuGetErrorString(Result result, const char** text) {
  return give(text, result == kLaunchFailed ? simulatedFault.c_str() : "mock failure");
}
Result cuDeviceGetCount(int* count) { return give(count, mock::kDevices); }
Result cuDeviceGet(int* handle, int ordinal) { return give(handle, ordinal); }
Result cuDeviceGetName(char* name, int capacity, int handle) {
  std::strncpy(name, devices.at(handle).name, capacity);
  return 0;
}
Result cuDeviceGetAttribute(int* value, int attribute, int handle) {
  const Device& device = devices.at(handle);
  switch (attribute) {
  case kProcessorCount: return give(value, device.processors);
  case kCapabilityMajor: return give(value, device.capability / 10);
  case kCapabilityMinor: return give(value, device.capability % 10);
  case kSharedPerBlockOptIn: return give(value, device.sharedKiB * 1024);
  case kRegistersPerProcessor: return give(value, 65536);
  case kL2Bytes: return give(value, device.l2MiB << 20);
  case kMemoryKilohertz: return give(value, device.memoryMegahertz * 1000);
  case kMemoryBusBits: return give(value, 5120);
  default: return kInvalidValue;
  }
}
Result cuDeviceGetPCIBusId(char* text, int capacity, int handle) {
  std::snprintf(text, capacity, "0000:1%d:00.0", handle);
  return 0;
}
Result cuDeviceTotalMem_v2(std::size_t* bytes, int) { return give(bytes, std::size_t{80} << 30); }
Result cuDevicePrimaryCtxRetain(Context* context, int handle) {
  return give(context, &devices.at(handle));
}
Result cuCtxGetCurrent(Context* context) { return give(context, current()); }
Result cuCtxPushCurrent_v2(Context context) {
  return give(&contexts.at(++depth), static_cast<Device*>(context));
}
Result cuCtxPopCurrent_v2(Context* context) {
  return depth == 0 ? kInvalidContext : give(context, contexts[depth--]);
}
Result cuCtxSynchronize() {
  finishWork();
  return checkUnsafeCall();
}
Result cuThreadExchangeStreamCaptureMode(int* other) {
  std::swap(mode, *other);
  return 0;
}

Result cuModuleLoadData(Module* module, const void* image) {
  static std::list<Cubin> cubins;
  const std::vector<std::string> roles = listIn("MOCK_MODULES");
  const std::size_t number = mock::state().moduleLoads++;
  const std::scoped_lock lock(mock::state().mutex);
  *module = &cubins.emplace_back(
      Cubin{current(), number < roles.size() ? roles[number] : "", sim::load(image)});
  if (mock::state().loadResult != 0) return mock::state().loadResult;
  return checkUnsafeCall();
}
Result cuModuleGetFunction(Function* function, Module module, const char* name) {
  static std::list<Kernel> kernels;
  const auto& cubin = *static_cast<Cubin*>(module);
  if (cubin.device != current()) return kInvalidHandle;
  const std::scoped_lock lock(mock::state().mutex);
  const sim::Kernel* simulated =
      cubin.simulated ? sim::findKernel(*cubin.simulated, name) : nullptr;
  if (cubin.simulated != nullptr && simulated == nullptr) return kNotFound;
  *function = &kernels.emplace_back(Kernel{name, current(), cubin.role, simulated});
  return checkUnsafeCall();
}
Result cuFuncSetAttribute(Function function, int attribute, int value) {
  auto& kernel = *static_cast<Kernel*>(function);
  if (attribute != kMaxDynamicShared || value > kernel.device->sharedKiB * 1024)
    return kInvalidValue;
  return give(&kernel.sharedLimit, value);
}

Result cuLaunchKernelEx(const LaunchConfig* config, Function function, void** parameters, void**) {
  const auto& kernel = *static_cast<Kernel*>(function);
  if (current() == nullptr) return kInvalidContext;
  if (current() != kernel.device) return kInvalidHandle;
  const bool early = config->attributeCount == 1 && config->attributes->id == kDependentLaunch &&
                     config->attributes->value[0] == 1;
  if (config->grid[0] == 0 || config->grid[1] * config->grid[2] != 1 || config->block[0] > 1024 ||
      config->block[1] * config->block[2] != 1 || config->sharedBytes > kernel.sharedLimit ||
      (early && kernel.device->capability < 90))
    return kInvalidValue;
  if (hasFaulted) return kIllegalAddress;
  if (kernel.role == "refused") return kOutOfResources;
  if (kernel.simulated != nullptr) {
    simulatedFault = sim::launch(
        *kernel.simulated, {config->grid[0], config->block[0], config->sharedBytes}, parameters);
    return simulatedFault.empty() ? 0 : kLaunchFailed;
  }
  run(kernel);
  mock::State& state = mock::state();
  if (state.launchResult != 0 || !state.recording) return state.launchResult;
  mock::Launch launch{kernel.name,
                      static_cast<int>(kernel.device - devices.data()),
                      config->grid[0],
                      config->block[0],
                      config->sharedBytes,
                      config->stream,
                      early};
  const std::scoped_lock lock(state.mutex);
  if (!state.ranges.empty()) launch.range = state.ranges.back();
  for (std::size_t index = 0; index < state.parameterCounts[kernel.name]; ++index)
    std::memcpy(launch.parameters.emplace_back().data(), parameters[index], 128);
  state.launches.push_back(std::move(launch));
  return 0;
}

Result cuEventCreate(Event** event, unsigned flags) {
  if (current() == nullptr) return kInvalidContext;
  return flags == 0 ? give(event, new Event) : kInvalidValue;
}
Result cuEventRecord(Event* event, Stream) {
  if (current() == nullptr) return kInvalidContext;
  return give(event, Event{mock::milliseconds(), synchronizations});
}
Result cuEventQuery(Event*) {
  if (hangs) return kNotReady;
  ++synchronizations;
  return hasFaulted ? kIllegalAddress : 0;
}
Result cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  if (!start->milliseconds || !end->milliseconds) return kInvalidHandle;
  if (end->synchronizations == synchronizations) return kNotReady;
  return give(milliseconds, *end->milliseconds - *start->milliseconds);
}
Result cuEventDestroy_v2(Event* event) {
  delete event;
  return 0;
}

Result cuTensorMapEncodeTiled(void* map, int type, std::uint32_t rank, void* data,
                              const std::uint64_t* sizes, const std::uint64_t* byteStrides,
                              const std::uint32_t* box, const std::uint32_t* steps, int interleave,
                              int swizzle, int promotion, int fill) {
  if (current() == nullptr) return kInvalidContext;
  bool valid = reinterpret_cast<std::uintptr_t>(map) % 64 == 0 && (rank == 4 || rank == 5) &&
               data != nullptr && reinterpret_cast<std::uintptr_t>(data) % 16 == 0 &&
               (type == kMapBytes ? 1 : 2) * box[0] <= 128 && interleave == kMapNoInterleave &&
               swizzle == kMapSwizzle128 && promotion == kMapPromote128 && fill == kMapZeroFill;
  mock::TensorMap encoded{.data = data, .type = type};
  for (std::uint32_t d = 0; valid && d < rank; ++d) {
    valid = sizes[d] >= 1 && sizes[d] <= 1ULL << 32 && box[d] >= 1 && box[d] <= 256 &&
            steps[d] == 1 &&
            (d == 0 || (byteStrides[d - 1] % 16 == 0 && byteStrides[d - 1] < 1ULL << 40));
    encoded.sizes[d] = sizes[d];
    encoded.box[d] = box[d];
    if (d > 0) encoded.byteStrides[d - 1] = byteStrides[d - 1];
  }
  std::memcpy(map, &encoded, sizeof encoded);
  return valid ? 0 : kInvalidValue;
}

Result cuMemAlloc_v2(Address* address, std::size_t bytes) {
  void* memory = std::aligned_alloc(256, (bytes + 255) / 256 * 256);
  simulatorAllow(memory, bytes);
  *address = reinterpret_cast<Address>(memory);
  return checkUnsafeCall();
}
Result cuMemFree_v2(Address address) {
  if (hangs) finishWork();
  const std::scoped_lock lock(mock::state().mutex);
  unwritten.clear();
  simulatorForbid(reinterpret_cast<void*>(address));
  std::free(reinterpret_cast<void*>(address));
  return checkUnsafeCall();
}
Result cuMemGetInfo_v2(std::size_t* free, std::size_t* total) {
  *free = *total = std::size_t{80} << 30;
  return checkUnsafeCall();
}
Result cuMemsetD8_v2(Address destination, unsigned char value, std::size_t bytes) {
  const std::scoped_lock lock(mock::state().mutex);
  unwritten[static_cast<char*>(std::memset(reinterpret_cast<void*>(destination), value, bytes))] =
      bytes;
  return checkUnsafeCall();
}
Result cuMemcpyDtoD_v2(Address destination, Address source, std::size_t bytes) {
  return copy(reinterpret_cast<void*>(destination), reinterpret_cast<void*>(source), bytes);
}
Result cuMemcpyHtoD_v2(Address destination, const void* source, std::size_t bytes) {
  return copy(reinterpret_cast<void*>(destination), source, bytes);
}
Result cuMemcpyDtoH_v2(void* destination, Address source, std::size_t bytes) {
  return copy(destination, reinterpret_cast<void*>(source), bytes);
}
}
#pragma GCC visibility pop
