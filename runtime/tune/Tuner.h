// Finds a graph's fastest schedule by timing some, and keeps it. Throws Error.
#pragma once

#include "runtime/bundle/Request.h"
#include "runtime/cache/Compile.h"
#include "runtime/launch/Binding.h"

namespace attnc {

struct TunerOptions {
  static constexpr std::int64_t kMostCandidates = 1000;
  static constexpr double kMostSeconds = 60;

  std::int64_t candidates = 16;
  double secondsEach = 0.1; ///< of timing
  std::optional<double> tolerance;
  bool isDryRun = false;
  /// Called often, on the caller's thread. Once it gives false, no more candidates are compiled,
  /// and the best of those that are is kept.
  std::function<bool(const char* stage, std::size_t done, std::size_t total)> progress;

  /// Refuses values that are out of range.
  void check() const;
};

struct Trial {
  std::string schedule;
  std::optional<Compiled> compiled;
  std::string dropped; ///< why, if it was
  double error = 0;    ///< relative, against the default
  // Medians for one call, and 0 where it wasn't timed.
  double seconds = 0, hostSeconds = 0;
  double finalSeconds = 0; ///< of the second timing, which only the default and the best get
};

struct Tuning {
  std::vector<Trial> trials; ///< the default first; none where there is no schedule to choose
  std::size_t winner = 0;
  std::size_t copies = 0; ///< of the tensors, over which the calls took turns
  bool missesL2 = false;  ///< whether those were enough
  bool wasStopped = false;
  std::string file; ///< where the winner is kept; empty in a dry run

  /// The default's time over the winner's.
  [[nodiscard]] double speedup() const {
    return winner == 0 ? 1 : trials[0].finalSeconds / trials[winner].finalSeconds;
  }
};

/// `compilation` is the request as IR, and its schedule fixes fields of all candidates but the
/// default. `call` has tensors on `device`, which are only read. Waits for all work on the device.
/// Throws GpuLost if a candidate faults or hangs.
Tuning tune(const KernelRequest& request, const CompileRequest& compilation, int device,
            const Binding& call, const TunerOptions& options);

} // namespace attnc
