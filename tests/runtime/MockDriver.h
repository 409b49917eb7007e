// A stand-in for libcuda.so.1. It records launches, and refuses what the driver's documentation
// says that the driver does. It runs only kernels that were compiled for the simulator.
//
// Any other launch fills what cuMemsetD8 last set with one number. MOCK_MODULES gives the modules,
// in the order of their loading, a role each: `faults`, `hangs`, `refused`, or the microseconds
// that its kernels take, which `wrong`, `close` (off in the last bit) or `idle` (writes nothing)
// may follow. MOCK_CARD describes the first device, and MOCK_DRIVER_VERSION the driver.
#pragma once

#include "tests/simulator/Simulator.h"

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace mock {

inline constexpr int kH100 = 0;
inline constexpr int kSecondH100 = 1;
inline constexpr int kL4 = 2;
inline constexpr int kT4 = 3;
inline constexpr int kDevices = 4;

using sim::TensorMap;

struct Launch {
  std::string kernel;
  int device = 0;
  unsigned blocks = 0;
  unsigned threads = 0;
  unsigned sharedBytes = 0;
  void* stream = nullptr;
  bool early = false;
  std::string range; ///< the open NVTX range, where the mock is the profiler too
  std::vector<std::array<char, 128>> parameters;

  template <typename T> [[nodiscard]] T parameter(std::size_t index) const {
    T value;
    std::memcpy(&value, parameters.at(index).data(), sizeof value);
    return value;
  }
};

struct State {
  std::mutex mutex;
  /// How many of a kernel's parameters to record.
  std::map<std::string, std::size_t> parameterCounts;
  std::vector<Launch> launches;
  std::vector<std::string> ranges; ///< those that are open
  bool recording = true;
  bool capturing = false;
  int launchResult = 0;
  int loadResult = 0;
  int version = 13000;
  std::atomic<int> initializations = 0;
  std::atomic<int> moduleLoads = 0;
};

#pragma GCC visibility push(default)
State& state();
/// The state, with no launch recorded and no fault set.
State& reset();
/// Of the calling thread.
std::size_t contextDepth();
int captureMode();
/// The devices' clock. Only kernels move it, each by the next number in MOCK_KERNEL_MICROSECONDS,
/// a list with commas that repeats.
double milliseconds();
#pragma GCC visibility pop

} // namespace mock
