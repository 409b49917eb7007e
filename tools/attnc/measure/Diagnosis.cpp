#include "tools/attnc/measure/Diagnosis.h"

#include "tools/attnc/report/Messages.h"

#include <algorithm>

namespace attnc::cli {
namespace {

constexpr double kSecondsPerKernel = 4e-6; // a rule of thumb, to start one and to drain it
constexpr double kHostBound = 0.8;         // of a call's time
constexpr double kSaturated = 0.6, kFarFromPeak = 0.25, kMostlyIdle = 0.6;

Diagnosis boundByLaunches(std::string reason) {
  return {"launches",
          std::move(reason),
          {"Capture the calls in a CUDA graph.",
           "Give each call more work: raise --batch, or pack requests with --varlen."}};
}

Diagnosis boundByImbalance(const Evidence& evidence) {
  return {"imbalance",
          fmt::format("The tiles are too few or too uneven: they keep the SMs busy about {:.0f}% "
                      "of the time.",
                      100 * evidence.busy),
          {evidence.hasCache ? "Use more KV splits, with --schedule splits=N."
                             : "Make more tiles, with a smaller --block-m.",
           "Raise --batch, with requests of like lengths."}};
}

Diagnosis boundByResource(const Evidence& evidence, double highest) {
  const auto reason = [&](std::string_view what) {
    return fmt::format("{} is the nearest to its peak, at {:.1f}%.", what, 100 * highest);
  };
  if (highest == evidence.bandwidth)
    return {"bandwidth",
            reason("Memory traffic"),
            {evidence.hasCache ? "Store the cache in fewer bits, with --kv-dtype."
                               : "Fuse the ops around the attention into its graph.",
             "Read fewer keys, with --window or fewer --kv-heads, if the model allows."}};
  if (highest == evidence.arithmetic)
    return {"arithmetic",
            reason("The tensor cores' work"),
            {"Time other blocks and schedules, with `attnc tune` and the same flags.",
             "Write masks as comparisons of integers, so that hidden tiles are skipped."}};
  return {"shared memory",
          reason("By the schedule, traffic in shared memory"),
          {"Let more queries share each block of keys, with a larger --block-m.",
           "Keep the queries out of shared memory, with --schedule queryInRegisters=1."}};
}

} // namespace

Diagnosis diagnose(const Evidence& evidence) {
  const double highest = std::max({evidence.arithmetic, evidence.bandwidth, evidence.sharedMemory});
  if (highest >= kSaturated) return boundByResource(evidence, highest);
  if (evidence.hostSeconds >= kHostBound * evidence.seconds)
    return boundByLaunches(fmt::format("The host takes {} to queue a call of {}.",
                                       formatSeconds(evidence.hostSeconds),
                                       formatSeconds(evidence.seconds)));
  if (const double fixed = evidence.kernels * kSecondsPerKernel; 2 * fixed >= evidence.seconds)
    return boundByLaunches(fmt::format("Starting and ending kernels takes about {} of the {}.",
                                       formatSeconds(fixed), formatSeconds(evidence.seconds)));
  if (evidence.busy < kMostlyIdle) return boundByImbalance(evidence);
  Diagnosis diagnosis = boundByResource(evidence, highest);
  if (highest < kFarFromPeak) {
    diagnosis.reason += " That is far from it, so the cause may be one that these counts miss.";
    diagnosis.advice.insert(diagnosis.advice.begin(),
                            "Look for spills with `attnc explain`, for a costly score function, "
                            "and for another program on the GPU.");
  }
  return diagnosis;
}

} // namespace attnc::cli
