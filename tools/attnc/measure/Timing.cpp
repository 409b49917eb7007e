#include "tools/attnc/measure/Timing.h"

#include "runtime/tune/Events.h"
#include "runtime/tune/Rotation.h"
#include "tools/attnc/measure/EnergyMeter.h"

#include <algorithm>
#include <chrono>
#include <cmath>

namespace attnc::cli {
namespace {

constexpr int kDevice = 0;
constexpr double kWarmUpSeconds = 0.2, kSampledSeconds = 1, kMeteredSeconds = 1;
constexpr double kLeastSamples = 100, kMostSamples = 2000;
constexpr std::size_t kFewCalls = 16; // too few to fill the driver's queue, and so block the host

struct Calls {
  Rotation& rotation;
  const Launcher& launcher;

  void launch() const { rotation.launch(launcher); }
};

/// The GPU's seconds for all of `calls`.
double timeTogether(const Calls& rotation, std::size_t calls) {
  const Events events(2);
  events.record(0);
  for (std::size_t call = 0; call < calls; ++call) rotation.launch();
  events.record(1);
  synchronize(kDevice);
  return events.secondsAfter(0);
}

struct Samples {
  std::vector<double> device, host;
};

/// An untimed call goes first, so that the host is ahead of the GPU wherever it can be.
Samples timeEach(const Calls& rotation, std::size_t calls) {
  using Clock = std::chrono::steady_clock;
  const Events events(calls + 1);
  Samples samples{std::vector<double>(calls), std::vector<double>(calls)};
  rotation.launch();
  events.record(0);
  for (std::size_t call = 0; call < calls; ++call) {
    const Clock::time_point start = Clock::now();
    rotation.launch();
    events.record(call + 1);
    samples.host[call] = std::chrono::duration<double>(Clock::now() - start).count();
  }
  synchronize(kDevice);
  for (std::size_t call = 0; call < calls; ++call) samples.device[call] = events.secondsAfter(call);
  return samples;
}

double callsIn(double seconds, double each) { return std::ceil(seconds / std::max(each, 1e-6)); }

/// The counter moves only every so many milliseconds, so this takes a long run of its own.
Energy meter(const Calls& rotation, double secondsEach) {
  const EnergyMeter counter(kDevice);
  const double calls = callsIn(kMeteredSeconds, secondsEach);
  const double before = counter.joules();
  const double seconds = timeTogether(rotation, calls);
  const double joules = counter.joules() - before;
  if (joules <= 0) throw Error(Error::Kind::Unavailable, "NVML's energy counter didn't move");
  return {joules / calls, joules / seconds};
}

} // namespace

Timing measure(Compiled compiled, Call& call, double bytes, const Gpu& card, Size samples) {
  const cuda::ContextScope scope(primaryContext(kDevice));
  const Launcher launcher(std::move(compiled));
  std::vector<DeviceBuffer> inputs;
  const Signature& signature = launcher.plan().signature;
  Rotation copies(kDevice, signature, upload(call, signature, inputs));
  copies.prepare(launcher);
  Timing timing{.kernels = static_cast<int>(launcher.plan().steps.size()),
                .missesL2 = copies.growToMissL2(card, bytes)};
  timing.copies = copies.copies();

  const Calls rotation{copies, launcher};
  timeTogether(rotation, timing.copies); // touches every page
  const Samples first = timeEach(rotation, kFewCalls);
  timing.hostSeconds = latencyOf(first.host).p50;
  const double guess = latencyOf(first.device).p50;
  timeTogether(rotation, callsIn(kWarmUpSeconds, guess));
  const double enough = std::clamp(callsIn(kSampledSeconds, guess), kLeastSamples, kMostSamples);
  timing.latency = latencyOf(timeEach(rotation, samples.value_or(enough)).device);
  try {
    timing.energy = meter(rotation, timing.latency.mean);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::Unavailable) throw;
    timing.whyNoEnergy = error.what();
  }
  return timing;
}

} // namespace attnc::cli
