// `attnc bench`.
#include "tools/attnc/commands/Bench.h"

#include "runtime/tune/Tuned.h"
#include "tools/attnc/commands/Commands.h"
#include "tools/attnc/commands/Compilation.h"
#include "tools/attnc/inputs/Files.h"
#include "tools/attnc/measure/Execution.h"
#include "tools/attnc/report/Messages.h"

#include <algorithm>

namespace attnc::cli {
namespace {

constexpr std::int64_t kMostSamples = 100'000;
constexpr double kSharedBytesPerCycle = 128; // of one SM

void takeTunedSchedule(const Call& call, const Target& target, CompileOptions& flags) {
  if (!tunedSchedule(call.request, target)) return;
  CompileRequest compilation{call.source.text, call.source.name, target};
  compileTuned(call.request, compilation);
  if (compilation.schedule.empty()) return;
  note("timing the tuned schedule; with ATTNC_TUNING=off it is the default one");
  addScheduleFields(flags, compilation.schedule);
}

Benchmark bench(const Problem& problem, const BenchOptions& options) {
  const Target target = targetForDevice(0, options.run.compile.gpu);
  refuseIfTooLarge(problem, options.run, /*onGpu=*/true);
  Call call = callOf(problem, options.run, options.backward, target);
  CompileOptions flags = options.run.compile;
  if (flags.schedule.empty()) takeTunedSchedule(call, target, flags);
  Benchmark result{.device = deviceInfo(0), .pricePerHour = options.pricePerHour};
  result.card = &gpuOfDevice(0);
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
          .arithmetic = perSecond(work.flops) / (work.peakTeraflops * 1e12),
          .bandwidth = perSecond(work.bytes) / (card->gigabytesPerSecond * 1e9),
          .sharedMemory = perSecond(work.sharedBytes) / sharedPeak,
          .busy = work.busy,
          .hasCache = work.hasCache};
}

void benchCommand(const BenchOptions& options) {
  if (options.pricePerHour && *options.pricePerHour < 0)
    refuse("--price-per-hour is negative; give a number from 0 up");
  if (options.samples > kMostSamples) refuse("--samples is over {}; give fewer", kMostSamples);
  checkBackward(options.backward);
  const std::vector<Problem> problems = Problem::allOf(options.run);
  refuseWithoutGpu("bench");
  std::vector<Benchmark> all;
  all.reserve(problems.size());
  for (const Problem& problem : problems) all.push_back(bench(problem, options));
  writeOutput("-", options.json ? asJson(all) : asText(all));
}

} // namespace attnc::cli
