// Nothing is timed until all is compiled, and then the candidates take turns, so that a drifting
// clock is the same for all.
#include "runtime/tune/Tuner.h"

#include "compiler/Refuse.h"
#include "compiler/choose/PerKernel.h"
#include "compiler/choose/Shortlist.h"
#include "runtime/cache/BuildId.h"
#include "runtime/cache/DiskCache.h"
#include "runtime/tune/Comparison.h"
#include "runtime/tune/Track.h"
#include "runtime/tune/Tuned.h"
#include "runtime/tune/TuningFile.h"

#include <llvm/ADT/ScopeExit.h>
#include <llvm/Support/ThreadPool.h>

#include <algorithm>
#include <future>

namespace attnc {
namespace {

constexpr std::size_t kSurveyRounds = 7;
constexpr std::size_t kChallengers = 2;
/// A challenger that is no faster wins so many rounds once in 50 times.
constexpr std::size_t kFinalRounds = 12, kRoundsToWin = 10;
constexpr double kLeastSpeedup = 1.01;

using Times = std::vector<double>;

double medianOf(Times times) {
  std::ranges::sort(times);
  return times.empty() ? 0 : times[(times.size() - 1) / 2];
}

/// The cache remembers a kernel that cost a process its GPU.
std::string faultKeyOf(const Compiled& compiled) {
  return DiskCache::keyOf({"fault", compiled.binary->cubin});
}

class Tuner {
public:
  Tuner(const CompileRequest& compilation, int device, const Binding& call,
        const TunerOptions& options, bool keepsBits)
      : compilation_(compilation), device_(device), call_(call), options_(options),
        keepsBits_(keepsBits) {}

  /// A stop spares the first `needed`.
  Tuning run(const std::vector<std::string>& schedules, std::size_t needed) {
    enter(schedules, needed);
    track_->warmUp(*launchers_[0]);
    survey(standing());
    if (const std::optional<std::string> joint = bestOfEachKernel(); joint && !stopped_) {
      enter({*joint}, 1);
      survey({result_.trials.size() - 1});
    }
    decide();
    result_.copies = track_->copies();
    result_.missesL2 = track_->missesL2();
    result_.wasStopped = stopped_;
    return std::move(result_);
  }

private:
  void report(const char* stage, std::size_t done, std::size_t total) {
    if (options_.progress && !options_.progress(stage, done, total)) stopped_ = true;
  }

  /// Compiles on all cores, and checks each in its order.
  void enter(const std::vector<std::string>& schedules, std::size_t needed) {
    std::vector<std::packaged_task<std::optional<Compiled>()>> tasks;
    std::vector<std::future<std::optional<Compiled>>> futures;
    std::atomic<bool> isLeaving = false;
    for (std::size_t index = 0; index < schedules.size(); ++index) {
      tasks.emplace_back([&, index]() -> std::optional<Compiled> {
        if (isLeaving || (stopped_ && index >= needed)) return std::nullopt;
        CompileRequest request = compilation_;
        request.schedule = schedules[index];
        return compile(request);
      });
      futures.push_back(tasks.back().get_future());
    }
    llvm::DefaultThreadPool pool;
    const llvm::scope_exit leave([&] { isLeaving = true; });
    report("compiling", 0, schedules.size());
    for (auto& task : tasks) pool.async(std::ref(task));

    for (std::size_t done = 0; done < schedules.size(); ++done) {
      while (futures[done].wait_for(std::chrono::milliseconds(100)) != std::future_status::ready)
        report("compiling", done, schedules.size());
      const std::size_t index = result_.trials.size();
      Trial& trial = result_.trials.emplace_back(Trial{schedules[done]});
      launchers_.emplace_back();
      attempt(index, "it doesn't compile", [&] { trial.compiled = futures[done].get(); });
      if (trial.dropped.empty() && !trial.compiled) trial.dropped = "tuning was stopped first";
      attempt(index, "it doesn't run", [&] { admit(index); });
      report("compiling", done + 1, schedules.size());
    }
  }

  void admit(std::size_t index) {
    Trial& trial = result_.trials[index];
    const Launcher& launcher = *(launchers_[index] = std::make_unique<Launcher>(*trial.compiled));
    if (index == 0) {
      const double usual = 2 * usualTolerance(launcher.plan().signature); // both are rounded
      track_.emplace(device_, call_, launcher, keepsBits_ ? 0 : options_.tolerance.value_or(usual));
    } else if (const auto fault = cache_.load(faultKeyOf(*trial.compiled))) {
      trial.dropped = "in an earlier run, " + *fault;
    } else {
      check(index);
    }
  }

  void check(std::size_t index) {
    const Track::Verdict verdict = track_->check(*launchers_[index]);
    result_.trials[index].error = verdict.error;
    result_.trials[index].dropped = verdict.fault;
  }

  /// Runs `step` for a candidate that still stands, and drops one that fails. The default can't be.
  template <typename Step> void attempt(std::size_t index, const char* failure, const Step& step) {
    Trial& trial = result_.trials[index];
    if (!trial.dropped.empty()) return;
    try {
      step();
    } catch (const GpuLost& lost) {
      const std::string key = faultKeyOf(*trial.compiled);
      if (index != 0) cache_.store(key, "a candidate that faults or hangs", lost.what());
      const bool isRemembered = index != 0 && cache_.load(key);
      throw GpuLost(fmt::format("the {} {} failed, and this process can't use the GPU again: {}{}",
                                index == 0 ? "default schedule" : "candidate", trial.schedule,
                                lost.what(), isRemembered ? ". The next run leaves it out" : ""),
                    isRemembered);
    } catch (const Error& error) {
      if (index == 0 || error.kind() == Error::Kind::Unavailable) throw;
      trial.dropped = fmt::format("{}: {}", failure, error.what());
    }
  }

  [[nodiscard]] std::vector<std::size_t> standing() const {
    std::vector<std::size_t> indices;
    for (std::size_t index = 0; index < result_.trials.size(); ++index)
      if (result_.trials[index].dropped.empty()) indices.push_back(index);
    return indices;
  }

  Track::Lap lap(std::size_t index, double guess) {
    const double budget = std::min(options_.secondsEach, stopped_ ? 0.1 : options_.secondsEach);
    Track::Lap lap;
    attempt(index, "it doesn't run",
            [&] { lap = track_->time(*launchers_[index], budget / kSurveyRounds, guess); });
    return lap;
  }

  /// A candidate whose single calls use up its time sits out the later rounds.
  void survey(const std::vector<std::size_t>& indices) {
    std::vector<Times> times(result_.trials.size()), hostTimes(times.size());
    for (const std::size_t index : indices)
      result_.trials[index].seconds = lap(index, /*guess=*/options_.secondsEach + 1).seconds;
    for (std::size_t round = 0; round < kSurveyRounds; ++round) {
      for (const std::size_t index : indices) {
        Trial& trial = result_.trials[index];
        if (round > 0 && (round + 2) * trial.seconds > options_.secondsEach) continue;
        const Track::Lap timed = lap(index, trial.seconds);
        times[index].push_back(timed.seconds);
        hostTimes[index].push_back(timed.hostSeconds);
        trial.seconds = medianOf(times[index]);
        trial.hostSeconds = medianOf(hostTimes[index]);
      }
      report("timing", round + 1, kSurveyRounds);
    }
  }

  /// Each candidate changes one kernel. Where changes to several won, this has them all.
  [[nodiscard]] std::optional<std::string> bestOfEachKernel() const {
    const std::vector<std::string> usual = partsOf(result_.trials[0].schedule);
    std::vector<std::string> best = usual;
    Times least(usual.size(), result_.trials[0].seconds / kLeastSpeedup);
    for (const std::size_t index : standing()) {
      const Trial& trial = result_.trials[index];
      std::vector<std::string> parts = partsOf(trial.schedule);
      const std::size_t kernel = std::ranges::mismatch(usual, parts).in1 - usual.begin();
      if (parts.size() != usual.size() || kernel == usual.size()) continue;
      const std::string changed = std::exchange(parts[kernel], usual[kernel]);
      if (parts != usual || trial.seconds >= least[kernel]) continue;
      best[kernel] = changed;
      least[kernel] = trial.seconds;
    }
    std::string joint = joinParts(best);
    if (std::ranges::count(result_.trials, joint, &Trial::schedule) != 0) return std::nullopt;
    return joint;
  }

  /// The least of many noisy times is too low, so the best must beat the default afresh.
  void decide() {
    std::vector<Trial>& trials = result_.trials;
    std::vector<std::size_t> finalists = standing();
    std::ranges::sort(finalists, {},
                      [&](std::size_t n) { return std::pair(trials[n].seconds, n); });
    finalists.erase(std::ranges::find(finalists, 0), finalists.end());
    if (finalists.empty()) return;
    finalists.resize(std::min(finalists.size(), kChallengers));
    finalists.push_back(0);

    std::vector<Times> times(trials.size());
    for (std::size_t round = 0; round < kFinalRounds; ++round) {
      for (const std::size_t index : finalists)
        times[index].push_back(lap(index, trials[index].seconds).seconds);
      std::ranges::rotate(finalists, finalists.begin() + 1);
      report("confirming", round + 1, kFinalRounds);
    }
    for (const std::size_t index : finalists) trials[index].finalSeconds = medianOf(times[index]);
    std::ranges::sort(finalists, {},
                      [&](std::size_t n) { return std::pair(trials[n].finalSeconds, n); });
    for (const std::size_t index : finalists) {
      std::size_t wins = 0;
      for (std::size_t round = 0; round < kFinalRounds; ++round)
        if (times[index][round] < times[0][round]) ++wins;
      if (wins < kRoundsToWin ||
          kLeastSpeedup * trials[index].finalSeconds > trials[0].finalSeconds)
        continue;
      attempt(index, "it doesn't run", [&] { check(index); }); // a race may show only now
      if (!trials[index].dropped.empty()) continue;
      result_.winner = index;
      return;
    }
  }

  const CompileRequest& compilation_;
  int device_;
  const Binding& call_;
  const TunerOptions& options_;
  bool keepsBits_;
  const DiskCache cache_ = DiskCache::fromEnvironment();
  std::atomic<bool> stopped_ = false;
  Tuning result_;
  std::vector<std::unique_ptr<Launcher>> launchers_; ///< one for each trial
  std::optional<Track> track_;
};

} // namespace

void TunerOptions::check() const {
  inRange("the number of candidates", candidates, kMostCandidates);
  if (!(secondsEach > 0 && secondsEach <= kMostSeconds))
    refuse("the time for each candidate is {} s; it must be above 0, and at most {}", secondsEach,
           kMostSeconds);
  if (tolerance && !(*tolerance >= 0))
    refuse("the tolerance is {}; give a number from 0 up", *tolerance);
}

Tuning tune(const KernelRequest& request, const CompileRequest& compilation, int device,
            const Binding& call, const TunerOptions& options) {
  options.check();
  const Target& target = compilation.target;
  Shortlist list = shortlist(compilation.text, compilation.fileName, *target.gpu,
                             compilation.schedule, options.candidates);
  std::vector<std::string>& schedules = list.schedules;
  if (schedules.empty()) return {};
  const TuningFile file = TuningFile::fromEnvironment();
  if (!options.isDryRun) file.checkWritable();

  // The winner so far runs too, so that a short or stopped search can't replace it with a worse
  // one.
  std::size_t needed = 1;
  if (const auto holder = tunedSchedule(request, target); holder && *holder != schedules[0]) {
    std::erase(schedules, *holder);
    schedules.insert(schedules.begin() + needed++, *holder);
  }
  Tuning tuning = Tuner(compilation, device, call, options, list.keepsBits).run(schedules, needed);
  for (Trial& trial : tuning.trials)
    if (!trial.dropped.empty()) trial.seconds = trial.hostSeconds = trial.finalSeconds = 0;
  if (options.isDryRun) return tuning;

  const Trial &winner = tuning.trials[tuning.winner], &usual = tuning.trials[0];
  const bool isConfirmed = usual.finalSeconds != 0;
  file.store({.request = request,
              .gpu = std::string(target.gpu->name),
              .capability = target.capability,
              .schedule = winner.schedule,
              .compiler = list.keepsBits ? std::optional(compilerBuildId()) : std::nullopt,
              .device = deviceInfo(device).name,
              .maker = ATTNC_VERSION,
              .seconds = isConfirmed ? winner.finalSeconds : winner.seconds,
              .defaultSeconds = isConfirmed ? usual.finalSeconds : usual.seconds});
  tuning.file = file.path().string();
  return tuning;
}

} // namespace attnc
