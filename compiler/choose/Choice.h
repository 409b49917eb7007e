// Lists the schedules that fit a GPU, and ranks them. Pure functions, free of MLIR.
#pragma once

#include "compiler/choose/Spec.h"

namespace attnc {

struct Candidate {
  Schedule schedule;
  std::optional<Rejection> rejection;
  double cycles = 0; ///< by the model of time, if it fits

  /// Whether it costs less, or else came closer to fitting.
  [[nodiscard]] bool beats(const Candidate& other) const;
};

/// Every schedule that chooseSchedule weighs, in its order.
std::vector<Candidate> candidatesFor(const Problem& problem, const Gpu& gpu,
                                     const FixedFields& fixed = {});

/// The cheapest schedule that fits and has the fixed fields. Where there is none, throws Error
/// with the reason that the closest one fails.
Schedule chooseSchedule(const Problem& problem, const Gpu& gpu, const FixedFields& fixed = {});

} // namespace attnc
