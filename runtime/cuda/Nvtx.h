// NVTX ranges. A profiler names its library in NVTX_INJECTION64_PATH, and that library fills in a
// table of functions; the protocol is declared here so that no toolkit is needed.
#pragma once

#include <cstddef>
#include <cstdint>

namespace attnc::nvtx {

inline constexpr std::uint32_t kCallbacksTable = 1; // NvtxExportTableID
inline constexpr std::uint32_t kVersionTable = 3;   // NvtxExportTableID
inline constexpr int kCoreModule = 1;               // NvtxCallbackModule
inline constexpr int kRangePush = 9;                // NvtxCallbackIdCore, for ASCII
inline constexpr int kRangePop = 11;                // NvtxCallbackIdCore

using Function = void (*)();

struct Callbacks {
  std::size_t size;
  int (*getModuleTable)(int module, Function*** table, unsigned* count);
};

/// Both are null where no profiler is attached.
struct Profiler {
  int (*push)(const char* name) = nullptr;
  int (*pop)() = nullptr;
};

/// The first call attaches it.
const Profiler& profiler();

class Range {
public:
  Range(const Profiler& profiler, const char* name) : pop_(profiler.pop) {
    if (pop_ != nullptr) profiler.push(name);
  }
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range() {
    if (pop_ != nullptr) pop_();
  }

private:
  int (*pop_)();
};

} // namespace attnc::nvtx
