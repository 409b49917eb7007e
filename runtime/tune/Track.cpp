#include "runtime/tune/Track.h"

#include "compiler/Refuse.h"
#include "runtime/tune/Comparison.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace attnc {
namespace {

constexpr double kWarmUpSeconds = 0.2, kLapToWarmUp = 0.02;
/// Too few to fill the driver's queue, where a launch would wait for ever behind one that hangs.
constexpr double kMostQueuedKernels = 256;
/// A lap hangs if it takes this long, and this many times as long as the reference would.
constexpr double kLeastPatience = 3, kMostSlowdown = 100;
/// A call whose tensors are larger than this share of the peak could move reads only parts of them.
constexpr double kLeastBandwidthShare = 0.25;
/// Beside a call this long, the host's time to queue it doesn't show.
constexpr double kLongCall = 5e-3;

double callsIn(const Launcher& launcher, double seconds, double each) {
  const Plan& plan = launcher.plan();
  const double most = kMostQueuedKernels / std::max<double>(plan.steps.size(), 1);
  return std::max(1.0, std::floor(std::min(seconds / std::max(each, 1e-6), most)));
}

} // namespace

Track::Track(int device, const Binding& given, const Launcher& reference, double tolerance)
    : device_(device), scope_(primaryContext(device)), signature_(reference.plan().signature),
      tolerance_(tolerance), wanted_(signature_.tensors.size()) {
  synchronize(device); // the caller's streams may still be writing the inputs
  rotation_ = std::make_unique<Rotation>(device, signature_, given);
  rotation_->prepare(reference);
  rotation_->reset();
  referenceSeconds_ = run(reference, 1, /*leads=*/false).seconds;

  bool hasNumbers = false;
  for (std::size_t tensor = 0; tensor < wanted_.size(); ++tensor) {
    const Signature::Tensor& declared = signature_.tensors[tensor];
    const std::size_t rank = declared.shape.size();
    rowWidths_.push_back(rank < 4 ? 1 : given.arguments().tensors[tensor].sizes[rank - 1]);
    if (!isWritten(tensor)) continue;
    rotation_->download(tensor, wanted_[tensor]);
    const std::vector<char>& bytes = wanted_[tensor];
    hasNumbers =
        hasNumbers || (declared.isOutput &&
                       distanceOf(declared.type, bytes, bytes, bytes.size(), true).compared != 0);
  }
  if (!hasNumbers)
    refuse("the results on these tensors are empty or all NaN, so no schedule can be checked; tune "
           "on real or random inputs");
}

bool Track::isWritten(std::size_t tensor) const {
  return signature_.tensors[tensor].isOutput || signature_.tensors[tensor].isUpdated;
}

Track::Lap Track::run(const Launcher& launcher, std::size_t calls, bool leads) {
  const double patience = referenceSeconds_
                              ? kLeastPatience + kMostSlowdown * (calls + 1) * *referenceSeconds_
                              : std::numeric_limits<double>::infinity();
  try {
    if (leads) rotation_->launch(launcher);
    events_.record(0);
    const Stopwatch host;
    for (std::size_t call = 0; call < calls; ++call) rotation_->launch(launcher);
    const double hostSeconds = host.seconds();
    events_.record(1);
    if (events_.await(1, patience)) return {events_.secondsAfter(0) / calls, hostSeconds / calls};
  } catch (const Error& error) {
    // A launch that was refused leaves the context usable. A kernel that faulted doesn't.
    if (cuda::driver().ctxSynchronize() == 0) throw;
    throw GpuLost(fmt::format("it faulted: {}", error.what()));
  }
  std::ignore = rotation_.release(); // freeing it would wait for the kernel
  throw GpuLost(fmt::format("it hung: it was still running after {:.0f} s", patience));
}

Track::Verdict Track::check(const Launcher& launcher) {
  rotation_->prepare(launcher);
  rotation_->reset();
  run(launcher, 1, /*leads=*/false);
  Verdict verdict;
  for (std::size_t tensor = 0; tensor < wanted_.size() && verdict.fault.empty(); ++tensor) {
    if (!isWritten(tensor)) continue;
    rotation_->download(tensor, got_);
    if (got_ == wanted_[tensor]) continue;
    const Signature::Tensor& declared = signature_.tensors[tensor];
    const Distance distance = distanceOf(declared.type, got_, wanted_[tensor], rowWidths_[tensor],
                                         /*skipsUndefined=*/true);
    verdict.error = std::max(verdict.error, distance.whole);
    if (distance.isWithin(tolerance_)) continue;
    verdict.fault = fmt::format(
        "it is wrong: '{}' differs from the default's by {:.2g}, and by {:.2g} in a row, where {}",
        declared.name, distance.whole, distance.worstRow,
        tolerance_ == 0 ? "the bits must be the same"
                        : fmt::format("{:g} and {:g} are allowed", tolerance_,
                                      Distance::kRowFactor * tolerance_));
  }
  return verdict;
}

void Track::warmUp(const Launcher& reference) {
  const double each = time(reference, kLapToWarmUp, *referenceSeconds_).seconds;
  const Gpu& card = gpuOfDevice(device_);
  const double movable = kLeastBandwidthShare * card.gigabytesPerSecond * 1e9 * each;
  missesL2_ = rotation_->growToMissL2(card, std::min(rotation_->bytes(), movable));
  const double lap = std::max(callsIn(reference, kLapToWarmUp, each) * each, kLapToWarmUp / 20);
  for (int laps = std::ceil(kWarmUpSeconds / lap); laps > 0; --laps)
    time(reference, kLapToWarmUp, each);
}

Track::Lap Track::time(const Launcher& launcher, double seconds, double guess) {
  const double calls = callsIn(launcher, seconds, guess);
  return run(launcher, static_cast<std::size_t>(calls), /*leads=*/guess < kLongCall);
}

} // namespace attnc
