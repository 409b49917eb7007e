// The pace of a schedule, from which both its rank and its predicted time follow. Free of MLIR.
#pragma once

#include "compiler/choose/Choice.h"

namespace attnc {

/// In cycles of the GPU's nominal clock.
struct Rates {
  double block = 0; ///< in which an SM's resident blocks each take one block of keys
  double item = 0;  ///< further ones for each work item
};

/// For a thin problem, `block` is a round's latency while the memory keeps up.
Rates ratesOf(const Problem& problem, const Schedule& schedule, const Gpu& gpu);

/// Whether the schedule is one of small blocks that keep the memory busy.
inline bool streamsCache(const Problem& problem, const Schedule& schedule) {
  return isThin(problem) && schedule.family() == Family::Ampere;
}

/// The time of units that work at once, though never perfectly: a smooth maximum.
double overlapped(double a, double b, double sharpness = 6);

} // namespace attnc
