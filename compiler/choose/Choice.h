// Lists the schedules that fit a GPU, and ranks them. Pure functions, free of MLIR.
#pragma once

#include "compiler/choose/Schedule.h"

#include <vector>

namespace attnc {

/// Whether so few queries read each key that memory sets the pace.
inline bool isThin(const Problem& problem) {
  return problem.cached && !problem.gradient && problem.queries * problem.group <= 32;
}

/// The cost model: cycles from launch to finish.
double estimateCycles(const Problem& problem, const Schedule& schedule, const Gpu& gpu);

struct Candidate {
  Schedule schedule;
  std::optional<Misfit> misfit;
  double cycles = 0; ///< by the cost model, if it fits
};

/// Every schedule that chooseSchedule weighs, in its order.
std::vector<Candidate> candidatesFor(const Problem& problem, const Gpu& gpu,
                                     const FixedFields& fixed = {});

/// The cheapest schedule that fits and has the fixed fields. Where there is none, throws Error
/// with the reason that the closest one fails.
Schedule chooseSchedule(const Problem& problem, const Gpu& gpu, const FixedFields& fixed = {});

} // namespace attnc
