// The results of `attnc tune`, for people and for programs.
#include "compiler/choose/PerKernel.h"
#include "runtime/Json.h"
#include "tools/attnc/commands/Tune.h"
#include "tools/attnc/report/Messages.h"

#include <fmt/ranges.h>
#include <llvm/ADT/StringExtras.h>

#include <cmath>
#include <numeric>

namespace attnc::cli {
namespace {

using namespace document;
using llvm::json::Array;
using llvm::json::Object;
using llvm::json::Value;

/// The fields of `schedule` that `usual` lacks.
std::string changesIn(const std::string& schedule, const std::string& usual) {
  const std::vector<std::string> usualParts = partsOf(usual);
  std::vector<std::string> parts = partsOf(schedule);
  for (std::size_t kernel = 0; kernel < std::min(parts.size(), usualParts.size()); ++kernel) {
    std::vector<std::string> changes;
    for (const llvm::StringRef field : llvm::split(parts[kernel], ','))
      if (!llvm::is_contained(llvm::split(usualParts[kernel], ','), field))
        changes.push_back(field.str());
    parts[kernel] = changes.empty() ? "-" : fmt::to_string(fmt::join(changes, ","));
  }
  for (std::size_t kernel = usualParts.size(); kernel < parts.size(); ++kernel)
    parts[kernel] = "another kernel";
  return fmt::to_string(fmt::join(parts, "; "));
}

std::string verdictOf(const Tuning& tuning) {
  const Trial &winner = tuning.trials[tuning.winner], &usual = tuning.trials[0];
  if (tuning.winner == 0) return "No candidate beats the default by more than noise.";
  return fmt::format(
      "Timed again in turns, the winner takes {} and the default {}: {:.3f} times as "
      "long.",
      formatSeconds(winner.finalSeconds), formatSeconds(usual.finalSeconds), tuning.speedup());
}

void appendTo(Document& out, const Tuned& result) {
  const auto say = [&](std::string text) { out.emplace_back(Paragraph{std::move(text)}); };
  const Tuning& tuning = result.tuning;
  const std::vector<Trial>& trials = tuning.trials;
  std::vector<std::size_t> order(trials.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t n) { return std::pair(trials[n].seconds, n); });

  Table table{{{"", "measured", "predicted", "changes to the default"}}};
  std::vector<std::string> dropped;
  for (const std::size_t index : order) {
    const Trial& trial = trials[index];
    const std::string changes = index == 0 ? "none" : changesIn(trial.schedule, trials[0].schedule);
    const std::optional<Prediction>& prediction = result.predictions[index];
    if (!trial.dropped.empty())
      dropped.push_back(
          fmt::format("- {}: {}", changes, trial.dropped.substr(0, trial.dropped.find('\n'))));
    else
      table.rows.push_back({index == tuning.winner ? "winner" : "", formatSeconds(trial.seconds),
                            prediction ? formatSeconds(prediction->seconds) : "", changes});
  }
  out.emplace_back(Heading{1, fmt::format("{} on {}", result.name, result.device)});
  say(fmt::format("On {}.", fmt::join(result.inputs, "; ")));
  out.emplace_back(std::move(table));
  if (!tuning.missesL2) say("There are too few copies of the tensors to miss the L2 cache.");
  if (!dropped.empty()) out.emplace_back(Heading{2, "Dropped"});
  std::ranges::for_each(dropped, say);
  out.emplace_back(Heading{2, "Winner"});
  say(trials[tuning.winner].schedule);
  say(verdictOf(tuning));
  say(tuning.file.empty() ? "This was a dry run, so it isn't kept."
                          : fmt::format("It is kept in {}.", tuning.file));
}

Value unlessZero(double value) { return value != 0 ? Value(value) : nullptr; }

Value candidateJson(const Trial& trial, const std::optional<Prediction>& prediction) {
  Array kernels;
  for (const KernelUsage& kernel : prediction.value_or(Prediction()).kernels)
    kernels.push_back(Object{{"threads", kernel.threads},
                             {"shared_bytes", kernel.sharedBytes},
                             {"registers", kernel.registers},
                             {"spill_stores", kernel.spillStores}});
  return Object{{"schedule", plain(trial.schedule)},
                {"dropped", trial.dropped.empty() ? Value(nullptr) : plain(trial.dropped)},
                {"error", std::isfinite(trial.error) ? Value(trial.error) : nullptr},
                {"seconds", unlessZero(trial.seconds)},
                {"host_seconds", unlessZero(trial.hostSeconds)},
                {"final_seconds", unlessZero(trial.finalSeconds)},
                {"predicted_seconds", prediction ? Value(prediction->seconds) : nullptr},
                {"predicted_cycles", prediction ? Value(prediction->cycles) : nullptr},
                {"kernels", std::move(kernels)}};
}

Value tunedJson(const Tuned& result) {
  const Tuning& tuning = result.tuning;
  Array inputs, candidates;
  for (const std::string& input : result.inputs) inputs.push_back(plain(input));
  for (const Trial& trial : tuning.trials)
    candidates.push_back(candidateJson(trial, result.predictions[candidates.size()]));
  return Object{
      {"name", plain(result.name)},
      {"inputs", std::move(inputs)},
      {"gpu", Object{{"device", plain(result.device)}, {"name", std::string(result.gpu->name)}}},
      {"work", Object{{"flops", result.work.flops},
                      {"bytes", result.work.bytes},
                      {"exact", result.work.isExact}}},
      {"candidates", std::move(candidates)},
      {"winner", tuning.winner},
      {"default_over_winner", tuning.speedup()},
      {"copies", tuning.copies},
      {"misses_l2", tuning.missesL2},
      {"interrupted", tuning.wasStopped},
      {"file", tuning.file.empty() ? Value(nullptr) : plain(tuning.file)}};
}

} // namespace

std::string asText(const std::vector<Tuned>& all) {
  Document report;
  for (const Tuned& result : all) appendTo(report, result);
  return document::asText(report, /*withListings=*/false);
}

std::string asJson(const std::vector<Tuned>& all) {
  Array graphs;
  for (const Tuned& result : all) graphs.push_back(tunedJson(result));
  return jsonText(Object{{"graphs", std::move(graphs)}}) + "\n";
}

} // namespace attnc::cli
