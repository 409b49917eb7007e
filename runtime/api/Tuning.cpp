#include "runtime/api/Handles.h"
#include "runtime/tune/Tuner.h"

using namespace attnc;

struct attnc_tuning {
  std::string name;
  Tuning tuning;
};

namespace {

TunerOptions readOptions(const attnc_tune_options* given, const std::string& name) {
  TunerOptions options;
  if (given == nullptr) return options;
  const attnc_tune_options read =
      api::readVersioned(given, ATTNC_END_OF(attnc_tune_options, user_data), "options");
  if (read.candidates != 0) options.candidates = read.candidates;
  if (read.seconds_per_candidate != 0) options.secondsEach = read.seconds_per_candidate;
  if (read.tolerance != 0) options.tolerance = read.tolerance;
  options.isDryRun = read.dry_run != 0;
  if (read.progress != nullptr)
    options.progress = [=](const char* stage, std::size_t done, std::size_t total) {
      return read.progress(name.c_str(), stage, done, total, read.user_data) == 0;
    };
  return options;
}

} // namespace

attnc_status attnc_tune(const attnc_kernel* kernel, const attnc_arguments* arguments,
                        const attnc_tune_options* options, attnc_tuning** tuning) {
  return api::guarded([&] {
    if (tuning != nullptr) *tuning = nullptr;
    const Executable& executable = *api::required(kernel, "kernel").executable;
    const attnc_graph& graph = kernel->graph;
    if (executable.runsOnCpu())
      refuse("tuning needs a GPU, and this kernel is for the CPU. Without one, `attnc explain` "
             "predicts the time");
    if (!graph.request.schedule.empty())
      refuse("this kernel has a schedule of its own, which a tuned one never replaces; compile it "
             "with none");
    const std::string name = describe(graph.request);
    const TunerOptions read = readOptions(options, name);
    int device = 0;
    const Binding call = api::bindArguments(executable, arguments, device);
    call.checkAddresses();
    const CompileRequest compilation{.text = graph.text,
                                     .fileName = graph.fileName,
                                     .target = targetForDevice(device, kernel->gpu)};
    Tuning result = tune(graph.request, compilation, device, call, read);
    if (tuning != nullptr) *tuning = new attnc_tuning{name, std::move(result)};
  });
}

const char* attnc_tuning_name(const attnc_tuning* tuning) {
  return tuning != nullptr ? tuning->name.c_str() : "";
}

size_t attnc_tuning_candidate_count(const attnc_tuning* tuning) {
  return tuning != nullptr ? tuning->tuning.trials.size() : 0;
}

attnc_status attnc_tuning_candidate(const attnc_tuning* tuning, size_t index,
                                    attnc_candidate* candidate) {
  return api::guarded([&] {
    const Tuning& result = api::required(tuning, "tuning").tuning;
    api::readVersioned(candidate, ATTNC_END_OF(attnc_candidate, is_winner), "candidate");
    if (index >= result.trials.size())
      refuse("there is no candidate {}; the tuning has {}", index, result.trials.size());
    const Trial& trial = result.trials[index];
    candidate->schedule = trial.schedule.c_str();
    candidate->dropped = trial.dropped.empty() ? nullptr : trial.dropped.c_str();
    candidate->seconds = trial.finalSeconds != 0 ? trial.finalSeconds : trial.seconds;
    candidate->is_winner = index == result.winner ? 1 : 0;
  });
}

void attnc_tuning_destroy(attnc_tuning* tuning) { delete tuning; }
