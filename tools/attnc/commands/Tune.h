// What `attnc tune` found out about one graph, and the two forms that it takes.
#pragma once

#include "runtime/tune/Tuner.h"
#include "tools/attnc/commands/Explain.h"
#include "tools/attnc/measure/Work.h"

namespace attnc::cli {

/// What `attnc explain` says of a candidate, at the call's sizes.
struct Prediction {
  double seconds = 0;
  double cycles = 0; ///< the cost model's own, for all attentions
  std::vector<KernelUsage> kernels;
};

struct Tuned {
  std::string name, device;
  std::vector<std::string> inputs; ///< as HostTensor::describe gives them
  const Gpu* gpu = nullptr;
  Work work;
  Tuning tuning;
  std::vector<std::optional<Prediction>> predictions; ///< for each trial that compiled
};

std::string asText(const std::vector<Tuned>& all);
std::string asJson(const std::vector<Tuned>& all);

} // namespace attnc::cli
