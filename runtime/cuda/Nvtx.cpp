#include "runtime/cuda/Nvtx.h"

#include "runtime/Environment.h"

#include <dlfcn.h>

#include <array>
#include <string>

namespace attnc::nvtx {
namespace {

/// A profiler fills in the tables of all modules: core, CUDA, OpenCL, CUDA runtime, core 2, sync.
constexpr std::array<unsigned, 6> kFunctionCounts{16, 9, 15, 7, 16, 7};
constexpr std::size_t kSlots = 17; // a table starts and ends with null

std::array<std::array<Function, kSlots>, kFunctionCounts.size()> functions;
std::array<std::array<Function*, kSlots>, kFunctionCounts.size()> tables;

int getModuleTable(int module, Function*** table, unsigned* count) {
  const auto index = static_cast<std::size_t>(module - kCoreModule);
  if (index >= tables.size()) return 0;
  for (unsigned id = 1; id < kFunctionCounts[index]; ++id)
    tables[index][id] = &functions[index][id];
  if (table != nullptr) *table = tables[index].data();
  if (count != nullptr) *count = kFunctionCounts[index];
  return 1;
}

const void* getExportTable(std::uint32_t id) {
  struct Version {
    std::size_t size = sizeof(Version);
    std::uint32_t version = 3;
    std::uint32_t reserved = 0;
    void (*setProfilerVersion)(std::uint32_t) = [](std::uint32_t) {};
  };
  static const Callbacks kCallbacks{sizeof(Callbacks), getModuleTable};
  static const Version kVersion;
  if (id == kCallbacksTable) return &kCallbacks;
  return id == kVersionTable ? &kVersion : nullptr;
}

Profiler attach() {
  const std::string path(environment("NVTX_INJECTION64_PATH"));
  void* library = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_LAZY);
  if (library == nullptr) return {};
  const auto initialize = reinterpret_cast<int (*)(decltype(&getExportTable))>(
      dlsym(library, "InitializeInjectionNvtx2"));
  if (initialize == nullptr || initialize(getExportTable) == 0) return {};
  const Function push = functions[0][kRangePush];
  const Function pop = functions[0][kRangePop];
  if (push == nullptr || pop == nullptr) return {};
  return {reinterpret_cast<int (*)(const char*)>(push), reinterpret_cast<int (*)()>(pop)};
}

} // namespace

const Profiler& profiler() {
  static const Profiler kProfiler = attach();
  return kProfiler;
}

} // namespace attnc::nvtx
