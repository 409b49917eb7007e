#include "tools/attnc/measure/EnergyMeter.h"

#include "runtime/cuda/Driver.h"
#include "runtime/cuda/SharedLibrary.h"

namespace attnc::cli {
namespace {

void checkNvml(int result, std::string_view action) {
  if (result != 0)
    throw Error(Error::Kind::Unavailable, fmt::format("NVML can't {} (error {})", action, result));
}

/// NVML numbers devices in its own order, and ignores CUDA_VISIBLE_DEVICES.
std::string busOf(int device) {
  cuda::Result (*getBus)(char* text, int capacity, int handle) = nullptr;
  SharedLibrary("libcuda.so.1", "update NVIDIA's driver").find("cuDeviceGetPCIBusId", getBus);
  int handle = 0;
  std::array<char, 32> bus{};
  cuda::check(cuda::driver().deviceGet(&handle, device), "find the device");
  cuda::check(getBus(bus.data(), bus.size() - 1, handle), "read the device's PCI address");
  return bus.data();
}

} // namespace

EnergyMeter::EnergyMeter(int device) {
  const SharedLibrary nvml("libnvidia-ml.so.1", "NVML comes with NVIDIA's driver");
  int (*init)() = nullptr;
  int (*findDevice)(const char* bus, void** handle) = nullptr;
  nvml.find("nvmlInit_v2", init);
  nvml.find("nvmlDeviceGetHandleByPciBusId_v2", findDevice);
  nvml.find("nvmlDeviceGetTotalEnergyConsumption", readMillijoules_);
  checkNvml(init(), "start");
  checkNvml(findDevice(busOf(device).c_str(), &handle_), "find the device");
}

double EnergyMeter::joules() const {
  unsigned long long millijoules = 0;
  checkNvml(readMillijoules_(handle_, &millijoules), "read this GPU's energy");
  return static_cast<double>(millijoules) / 1e3;
}

} // namespace attnc::cli
