// Arithmetic on timings and on work items. Pure functions.
#pragma once

#include <cstddef>
#include <vector>

namespace attnc::cli {

/// In seconds.
struct Latency {
  std::size_t samples = 0;
  double least = 0, p50 = 0, p99 = 0, mean = 0;
};

/// Needs a sample. A percentile is the least sample that so many of them don't exceed.
Latency latencyOf(std::vector<double> seconds);

/// `count` work items, each of which one SM does alone.
struct WorkItems {
  double cost = 0, count = 0;
};

/// The share of the time that the processors are busy, if each takes the longest item left.
double busyShare(std::vector<WorkItems> work, int processors);

} // namespace attnc::cli
