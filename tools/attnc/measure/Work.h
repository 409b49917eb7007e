// The useful work in one call, counted from its graph and its inputs. Needs no GPU.
#pragma once

#include "runtime/Target.h"
#include "tools/attnc/measure/Call.h"

namespace attnc::cli {

struct Work {
  double tokens = 0; ///< queries, of all requests
  double flops = 0, bytes = 0;
  bool isExact = false; ///< else those two are by tiles, and mostly too high
  std::string counted;  ///< how, for people

  std::string
      schedule; ///< of the attention with the most arithmetic; the next three follow from it
  double peakTeraflops = 0;
  double sharedBytes = 0; ///< through shared memory
  double busy = 1;        ///< as busyShare gives it
  bool hasCache = false;
};

/// `source` with the problem's sizes as its hints, which are the sizes that an explanation takes.
std::string atOwnSizes(const GraphSource& source, const Problem& problem);

/// Throws Error for IR that is already tiled.
Work countWork(const Problem& problem, const Call& call, const Gpu& gpu,
               const std::string& schedule, int processors);

} // namespace attnc::cli
