// Times a call on the first GPU, and meters its energy.
#pragma once

#include "runtime/cache/Compile.h"
#include "tools/attnc/measure/Statistics.h"
#include "tools/attnc/measure/Work.h"

namespace attnc::cli {

struct Energy {
  double joules = 0; ///< for each call
  double watts = 0;
};

struct Timing {
  Latency latency;
  double hostSeconds = 0; ///< to queue a call
  int kernels = 0;
  std::size_t copies = 0; ///< of the tensors, over which the calls take turns
  bool missesL2 = false;  ///< whether those are enough
  std::optional<Energy> energy;
  std::string whyNoEnergy;
};

/// A call touches `bytes` of its tensors. Without `samples`, about a second's worth are taken.
Timing measure(Compiled compiled, Call& call, double bytes, const Gpu& card, Size samples);

} // namespace attnc::cli
