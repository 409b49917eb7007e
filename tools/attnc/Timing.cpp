#include "tools/attnc/Timing.h"

#include "runtime/Launcher.h"
#include "tools/attnc/EnergyMeter.h"
#include "tools/attnc/Events.h"

#include <algorithm>
#include <chrono>
#include <cmath>

namespace attnc::cli {
namespace {

constexpr int kDevice = 0;
constexpr double kWarmUpSeconds = 0.2, kSampledSeconds = 1, kMeteredSeconds = 1;
constexpr double kLeastSamples = 100, kMostSamples = 2000;
constexpr double kL2Fills = 3; // between two uses of one copy
constexpr double kMostCopies = 1024, kCopiesShareOfMemory = 0.25;
constexpr std::size_t kFewCalls = 16; // too few to fill the driver's queue, and so block the host

/// Launches on each copy of the tensors in turn. Overwriting the L2 cache instead would leave it
/// dirty, and charge the next call for writing that back.
class Rotation {
public:
  Rotation(const Launcher& launcher, Call& call, std::size_t copies) : launcher_(launcher) {
    const Signature& signature = launcher.plan().signature;
    bindings_.reserve(copies);
    while (bindings_.size() < copies) {
      std::vector<TensorArgument> arguments;
      for (HostTensor& tensor : call.tensors) {
        const DeviceBuffer& buffer = buffers_.emplace_back(kDevice, tensor.bytes.size());
        if (!signature.tensors[arguments.size()].isOutput) buffer.upload(tensor.bytes.data());
        arguments.emplace_back(tensor.argument()).view.data = buffer.data();
      }
      bindings_.emplace_back(signature, arguments, call.scalars);
    }
    workspace_ = DeviceBuffer(kDevice, launcher.workspaceBytes(bindings_[0].arguments()));
  }

  void launch() {
    launcher_.launch(kDevice, bindings_[calls_++ % bindings_.size()].arguments(), workspace_.data(),
                     workspace_.size());
  }

private:
  const Launcher& launcher_;
  std::vector<DeviceBuffer> buffers_;
  std::vector<Binding> bindings_;
  DeviceBuffer workspace_{kDevice, 0};
  std::size_t calls_ = 0;
};

/// The GPU's seconds for all of `calls`.
double timeTogether(Rotation& rotation, std::size_t calls) {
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
Samples timeEach(Rotation& rotation, std::size_t calls) {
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
Energy meter(Rotation& rotation, double secondsEach) {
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
  double held = 1;
  for (const HostTensor& tensor : call.tensors) held += tensor.bytes.size();
  const double wanted = std::ceil(kL2Fills * std::ldexp(card.l2MiB, 20) / std::max(bytes, 1.0));
  const double room = std::floor(kCopiesShareOfMemory * deviceInfo(kDevice).memoryBytes / held);
  const double copies = std::max(1.0, std::min({wanted, room, kMostCopies}));
  Timing timing{.kernels = static_cast<int>(launcher.plan().steps.size()),
                .copies = static_cast<std::size_t>(copies),
                .missesL2 = copies >= wanted};

  Rotation rotation(launcher, call, timing.copies);
  timeTogether(rotation, timing.copies); // loads the kernels, and touches every page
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
