// A GPU's energy counter, through NVML.
#pragma once

namespace attnc::cli {

/// Throws Error (Unavailable), with the reason, where there is no NVML or no counter.
class EnergyMeter {
public:
  explicit EnergyMeter(int device);

  /// Of the whole card, since its driver was loaded.
  [[nodiscard]] double joules() const;

private:
  void* handle_ = nullptr;
  int (*readMillijoules_)(void* handle, unsigned long long* energy) = nullptr;
};

} // namespace attnc::cli
