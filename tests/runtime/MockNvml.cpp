// A stand-in for libnvidia-ml.so.1, whose card draws a steady power by the mock driver's clock.
#include "tests/runtime/MockDriver.h"

#include <cmath>
#include <cstdlib>

namespace {

constexpr int kUninitialized = 1, kNotSupported = 3, kNotFound = 6;
bool started = false;

} // namespace

#pragma GCC visibility push(default)
extern "C" {

int nvmlInit_v2() {
  started = true;
  return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* bus, void** handle) {
  if (!started) return kUninitialized;
  *handle = &started;
  return std::strcmp(bus, "0000:10:00.0") == 0 ? 0 : kNotFound;
}

/// Without MOCK_WATTS, the card has no counter.
int nvmlDeviceGetTotalEnergyConsumption(void* handle, unsigned long long* millijoules) {
  const char* watts = std::getenv("MOCK_WATTS");
  if (handle != &started || watts == nullptr) return kNotSupported;
  *millijoules = std::llround(std::strtod(watts, nullptr) * mock::milliseconds());
  return 0;
}
}
#pragma GCC visibility pop
