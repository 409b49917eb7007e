// `attnc bench`.
#include "tools/attnc/Bench.h"

#include "tools/attnc/Commands.h"
#include "tools/attnc/Compilation.h"
#include "tools/attnc/Execution.h"
#include "tools/attnc/Files.h"
#include "tools/attnc/Messages.h"

#include <algorithm>

namespace attnc::cli {
namespace {

constexpr std::int64_t kMostSamples = 100'000;
constexpr double kSharedBytesPerCycle = 128; // of one SM

void refuseWithoutGpu() {
  try {
    deviceCount();
  } catch (const Error& error) {
    throw Error(error.kind(),
                fmt::format("bench needs a GPU: {}. Without one, `attnc explain --gpu NAME` "
                            "predicts the time",
                            error.what()));
  }
}

Call forwardCall(const Problem& problem) {
  Call call{problem.source(), {}, problem.makeInputs(), problem.scalars()};
  std::ranges::move(problem.makeOutputs(), std::back_inserter(call.tensors));
  return call;
}

/// Runs the forward pass for its outputs, and draws their gradients.
Call backwardCall(const Problem& problem, const BenchOptions& options, const Target& target) {
  const GraphSource& forward = problem.source();
  Call call{.gradients = gradientNames(options.backward), .scalars = problem.scalars()};
  call.source = {
      textOf({forward.text, call.gradients, options.backward.deterministic}, forward.name),
      "<backward>", forward.kind};
  std::vector<HostTensor> known = problem.makeInputs();
  std::vector<HostTensor> outputs =
      launch(Compilation(forward, {}).compile(target), problem, known);
  std::ranges::move(outputs, std::back_inserter(known));

  std::mt19937_64 random(options.run.seed.value_or(0) + 1);
  const Program backward = Program::parse(call.source.text, call.source.name);
  for (const Signature::Tensor& tensor : backward.signature().tensors) {
    if (const auto found = std::ranges::find(known, tensor.name, &HostTensor::name);
        found != known.end()) {
      call.tensors.push_back(std::move(*found));
      continue;
    }
    const auto sizes = compactTensor(tensor, problem.symbols(), nullptr).view.sizes;
    call.tensors.push_back(HostTensor::unwritten(
        tensor.name, tensor.type, Shape(sizes.begin(), sizes.begin() + tensor.shape.size())));
    if (!tensor.isOutput) call.tensors.back().fillNormal(random);
  }
  return call;
}

Benchmark bench(const Problem& problem, const BenchOptions& options) {
  const CompileOptions& flags = options.run.compile;
  const Target target = targetForDevice(0, flags.gpu);
  refuseIfTooLarge(problem, options.run, /*onGpu=*/true);
  Call call =
      options.backward.isWanted() ? backwardCall(problem, options, target) : forwardCall(problem);
  Benchmark result{.device = deviceInfo(0), .pricePerHour = options.pricePerHour};
  result.card = &gpuForDevice(result.device.name, result.device.capability);
  result.work =
      countWork(problem, call, *target.gpu, scheduleText(flags), result.device.processors);
  if (result.work.tokens == 0) refuse("the inputs hold no query to time; give some");

  Compiled compiled = Compilation(call.source, flags).compile(target);
  const Signature& signature = compiled.code->plan.signature;
  result.graph = signature.name;
  for (std::size_t index = 0; index < call.tensors.size(); ++index)
    if (!signature.tensors[index].isOutput) result.inputs.push_back(call.tensors[index].describe());
  result.timing =
      measure(std::move(compiled), call, result.work.bytes, *result.card, options.samples);
  return result;
}

} // namespace

std::optional<double> Benchmark::costOfMillionTokens() const {
  if (!pricePerHour) return std::nullopt;
  return *pricePerHour / 3600 * 1e6 / perSecond(work.tokens);
}

Evidence Benchmark::evidence() const {
  const double sharedPeak = kSharedBytesPerCycle * card->processors * card->megahertz * 1e6;
  return {.seconds = timing.latency.p50,
          .hostSeconds = timing.hostSeconds,
          .kernels = timing.kernels,
          .arithmetic = perSecond(work.flops) / (card->teraflops * 1e12),
          .bandwidth = perSecond(work.bytes) / (card->gigabytesPerSecond * 1e9),
          .sharedMemory = perSecond(work.sharedBytes) / sharedPeak,
          .busy = work.busy,
          .hasCache = work.hasCache};
}

void benchCommand(const BenchOptions& options) {
  if (options.pricePerHour && *options.pricePerHour < 0)
    refuse("--price-per-hour is negative; give a number from 0 up");
  if (options.samples > kMostSamples) refuse("--samples is over {}; give fewer", kMostSamples);
  if (options.backward.deterministic && !options.backward.isWanted())
    refuse("--deterministic is for gradients, and a forward pass always is; add --backward, or "
           "drop it");
  const std::vector<Problem> problems = Problem::allOf(options.run);
  refuseWithoutGpu();
  std::vector<Benchmark> all;
  all.reserve(problems.size());
  for (const Problem& problem : problems) all.push_back(bench(problem, options));
  writeOutput("-", options.json ? asJson(all) : asText(all));
}

} // namespace attnc::cli
