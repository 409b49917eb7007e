// What `attnc bench` measured of one graph, and the two forms that it takes.
#pragma once

#include "runtime/cuda/Device.h"
#include "tools/attnc/measure/Diagnosis.h"
#include "tools/attnc/measure/Timing.h"

namespace attnc::cli {

/// Every rate is at the median latency.
struct Benchmark {
  std::string graph;
  std::vector<std::string> inputs; ///< as HostTensor::describe gives them
  DeviceInfo device;
  const Gpu* card = nullptr; ///< whose peaks the shares are of
  Work work;
  Timing timing;
  std::optional<double> pricePerHour;

  [[nodiscard]] double perSecond(double amount) const { return amount / timing.latency.p50; }
  [[nodiscard]] std::optional<double> costOfMillionTokens() const;
  [[nodiscard]] Evidence evidence() const;
};

std::string asText(const std::vector<Benchmark>& all);
std::string asJson(const std::vector<Benchmark>& all);

} // namespace attnc::cli
