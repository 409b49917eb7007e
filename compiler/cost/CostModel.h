// The model of a schedule's time, from which both its rank and its predicted time follow. Free of
// MLIR.
#pragma once

#include "compiler/choose/Schedule.h"
#include "compiler/cost/Constants.h"

namespace attnc {

/// Of the GPU's nominal clock, up to a factor that all of a problem's schedules share.
struct Cycles {
  double iteration = 0; ///< in which an SM's resident CTAs each take one block of keys
  double item = 0;      ///< further ones for each work item
};

/// For a memory-bound problem, `iteration` is a latency that holds while the memory keeps up.
Cycles cyclesOf(const Problem& problem, const Schedule& schedule, const Gpu& gpu,
                const Constants& constants);

/// What schedules are ranked by: cycles from launch to finish, at the problem's likely sizes.
double estimateCycles(const Problem& problem, const Schedule& schedule, const Gpu& gpu,
                      const Constants& constants = {});

/// The card's peak for the problem's GEMMs, of which those of 8 bits take half the time.
double peakTeraflops(const Problem& problem, const Gpu& gpu);

/// The time of units that work at once, though never perfectly: a smooth maximum.
double overlapped(double a, double b, double sharpness = 6);

} // namespace attnc
