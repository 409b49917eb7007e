// `attnc tune`.
#include "tools/attnc/commands/Tune.h"

#include "runtime/tune/Track.h"
#include "runtime/tune/TuningFile.h"
#include "tools/attnc/commands/Commands.h"
#include "tools/attnc/inputs/Files.h"
#include "tools/attnc/measure/Execution.h"
#include "tools/attnc/measure/Supervisor.h"
#include "tools/attnc/report/Messages.h"

#include <llvm/Support/ThreadPool.h>

#include <unistd.h>

namespace attnc::cli {
namespace {

/// One line of standard error, where that is a terminal.
void showLine(const std::string& text) {
  if (::isatty(STDERR_FILENO) != 0) std::fprintf(stderr, "\r%s\033[K", text.c_str());
}

bool showProgress(const char* stage, std::size_t done, std::size_t total) {
  constexpr std::size_t kWidth = 30;
  showLine(fmt::format("{:<11}[{:{}}] {}/{}{}", stage, std::string(kWidth * done / total, '#'),
                       kWidth, done, total, isInterrupted() ? ", stopping" : ""));
  return !isInterrupted();
}

Tuning tuneOrStartAgain(Call& call, const CompileRequest& compilation,
                        const TunerOptions& options) {
  const Program program = Program::parse(call.source.text, call.source.name);
  std::vector<DeviceBuffer> inputs;
  const Binding binding = upload(call, program.signature(), inputs);
  try {
    Tuning tuning = tune(call.request, compilation, 0, binding, options);
    showLine("");
    return tuning;
  } catch (const GpuLost& lost) {
    showLine("");
    std::fprintf(stderr, "attnc: %s: %s\n", lost.isRemembered ? "note" : "error", lost.what());
    if (lost.isRemembered) startAgain();
    giveUp();
  } catch (const Error&) {
    showLine("");
    throw;
  }
}

std::vector<std::optional<Prediction>> predict(const Tuning& tuning, const std::string& text,
                                               const Gpu& gpu) {
  std::vector<std::optional<Prediction>> predictions(tuning.trials.size());
  llvm::DefaultThreadPool pool;
  for (std::size_t index = 0; index < predictions.size(); ++index)
    pool.async([&, index] {
      const Trial& trial = tuning.trials[index];
      if (!trial.compiled) return;
      try {
        const Explanation explanation = explain(text, "graph", gpu, trial.schedule);
        Prediction prediction{explanation.seconds, 0,
                              usageOf(trial.compiled->code->plan, trial.compiled->binary->log)};
        for (const AttentionFacts& facts : explanation.attentions)
          prediction.cycles += facts.cycles;
        predictions[index] = std::move(prediction);
      } catch (const Error& error) {
        note(fmt::format("no prediction for {}: {}", trial.schedule, error.what()));
      }
    });
  pool.wait();
  return predictions;
}

Tuned tuneOne(const Problem& problem, const TuneOptions& options, const TunerOptions& tuner) {
  const CompileOptions& flags = options.run.compile;
  const Target target = targetForDevice(0, flags.gpu);
  refuseIfTooLarge(problem, options.run, /*onGpu=*/true);
  Call call = callOf(problem, options.run, options.backward, target);
  const DeviceInfo device = deviceInfo(0);
  Tuned result{.name = describe(call.request), .device = device.name, .gpu = target.gpu};
  result.work = countWork(problem, call, *target.gpu, "", device.processors);
  if (result.work.tokens == 0) refuse("the inputs hold no query to time; give some");
  for (std::size_t index = 0; const Signature::Tensor& tensor : problem.signature().tensors)
    if (!tensor.isOutput) result.inputs.push_back(call.tensors[index++].describe());

  result.tuning = tuneOrStartAgain(
      call, {call.source.text, call.source.name, target, scheduleText(flags), {}, flags.lineInfo},
      tuner);
  result.predictions = predict(result.tuning, atOwnSizes(call.source, problem), *target.gpu);
  return result;
}

} // namespace

bool tuneCommand(const TuneOptions& options) {
  TunerOptions tuner{
      .tolerance = options.run.tolerance, .isDryRun = options.isDryRun, .progress = showProgress};
  if (options.candidates) tuner.candidates = *options.candidates;
  if (options.secondsEach) tuner.secondsEach = *options.secondsEach;
  tuner.check();
  checkBackward(options.backward);
  RunOptions run = options.run;
  if (options.backward.isWanted()) run.graph.direct.returnsLse = true; // as training asks
  const std::vector<Problem> problems = Problem::allOf(run);

  continueInChild();
  refuseWithoutGpu("tune");
  if (!options.isDryRun) TuningFile::fromEnvironment().checkWritable();
  std::vector<Tuned> all;
  for (const Problem& problem : problems)
    if (!isInterrupted()) all.push_back(tuneOne(problem, options, tuner));
  writeOutput("-", options.json ? asJson(all) : asText(all));
  if (isInterrupted())
    note("interrupted; the same command goes on with the kernels compiled so far");
  return !isInterrupted();
}

} // namespace attnc::cli
