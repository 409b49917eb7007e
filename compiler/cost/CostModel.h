// The pace of a schedule, from which both its rank and its predicted time follow. Free of MLIR.
#pragma once

#include "compiler/choose/Schedule.h"

namespace attnc {

/// In cycles of the GPU's nominal clock.
struct Rates {
  double block = 0; ///< in which an SM's resident blocks each take one block of keys
  double item = 0;  ///< further ones for each work item
};

/// For a thin problem, `block` is a round's latency while the memory keeps up.
Rates ratesOf(const Problem& problem, const Schedule& schedule, const Gpu& gpu);

/// Cycles from launch to finish, by the problem's likely sizes.
double estimateCycles(const Problem& problem, const Schedule& schedule, const Gpu& gpu);

/// The card's peak for the problem's products, of which those of 8 bits take half the time.
double peakTeraflops(const Problem& problem, const Gpu& gpu);

/// The time of units that work at once, though never perfectly: a smooth maximum.
double overlapped(double a, double b, double sharpness = 6);

} // namespace attnc
