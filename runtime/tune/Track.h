// Runs one graph's candidates on a GPU: checks them against the first, and times them.
#pragma once

#include "runtime/tune/Events.h"
#include "runtime/tune/Rotation.h"

#include <memory>

namespace attnc {

/// A kernel faulted or hung. Only a new process can use the GPU again, and after a hang, freeing
/// the GPU's memory never returns.
class GpuLost : public Error {
public:
  explicit GpuLost(const std::string& message, bool isRemembered = false)
      : Error(Kind::Device, message), isRemembered(isRemembered) {}

  bool isRemembered; ///< the next run will leave that kernel out
};

/// Throws Error for a kernel that can't run, and GpuLost for one after which none can.
class Track {
public:
  struct Verdict {
    double error = 0;  ///< relative, of the tensor that differs most
    std::string fault; ///< empty if the result is right
  };
  struct Lap {
    double seconds = 0, hostSeconds = 0; ///< of one call
  };

  /// Runs `reference`, which must outlive it. A `tolerance` of 0 asks for the same bits.
  Track(int device, const Binding& given, const Launcher& reference, double tolerance);

  Verdict check(const Launcher& launcher);

  /// Makes the copies that keep the L2 cache cold, and brings the GPU to its working clock.
  void warmUp(const Launcher& reference);

  /// Calls back to back for about `seconds`, and at least once. `guess` is the time of one.
  Lap time(const Launcher& launcher, double seconds, double guess);

  [[nodiscard]] std::size_t copies() const { return rotation_->copies(); }
  [[nodiscard]] bool missesL2() const { return missesL2_; }

private:
  /// A call that leads isn't timed. It lets the host get ahead of the GPU.
  Lap run(const Launcher& launcher, std::size_t calls, bool leads);
  [[nodiscard]] bool isWritten(std::size_t tensor) const;

  int device_;
  cuda::ContextScope scope_;
  const Signature& signature_;
  double tolerance_;
  Events events_{2};
  std::unique_ptr<Rotation> rotation_;
  std::vector<std::size_t> rowWidths_;
  std::vector<std::vector<char>> wanted_; ///< by tensor
  std::vector<char> got_;
  std::optional<double> referenceSeconds_;
  bool missesL2_ = false;
};

} // namespace attnc
