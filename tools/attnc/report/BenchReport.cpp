// The results of `attnc bench`, for people and for programs.
#include "runtime/Json.h"
#include "tools/attnc/commands/Bench.h"
#include "tools/attnc/report/Document.h"
#include "tools/attnc/report/Messages.h"

#include <fmt/ranges.h>

namespace attnc::cli {
namespace {

using namespace document;
using llvm::json::Object;
using llvm::json::Value;

Table figuresOf(const Benchmark& result) {
  const Work& work = result.work;
  const Timing& timing = result.timing;
  const Evidence evidence = result.evidence();
  const auto rate = [&](double amount, std::string_view unit, double share, double peak) {
    return fmt::format("{}{:.1f} {}, {:.1f}% of the {}'s {:.0f}", work.isExact ? "" : "about ",
                       result.perSecond(amount), unit, 100 * share, result.card->name, peak);
  };
  const std::optional<Energy>& energy = timing.energy;
  const std::optional<double> cost = result.costOfMillionTokens();
  return {{
      {"latency", fmt::format("P50 {}, P99 {}, of {} calls", formatSeconds(timing.latency.p50),
                              formatSeconds(timing.latency.p99), timing.latency.samples)},
      {"tokens", fmt::format("{:.0f} a second, {:.0f} in a call", result.perSecond(work.tokens),
                             work.tokens)},
      {"arithmetic", rate(work.flops / 1e12, "TFLOP/s", evidence.arithmetic, work.peakTeraflops)},
      {"memory",
       rate(work.bytes / 1e9, "GB/s", evidence.bandwidth, result.card->gigabytesPerSecond)},
      {"energy",
       energy ? fmt::format("{:.3g} J a call, {:.4g} J for a million tokens, at {:.0f} W",
                            energy->joules, 1e6 * energy->joules / work.tokens, energy->watts)
              : "not available"},
      {"cost", cost ? fmt::format("{:.3g} for a million tokens, at {:g} an hour", *cost,
                                  *result.pricePerHour)
                    : "needs --price-per-hour"},
  }};
}

void appendTo(Document& out, const Benchmark& result) {
  const auto say = [&](std::string text) { out.emplace_back(Paragraph{std::move(text)}); };
  out.emplace_back(Heading{1, fmt::format("{} on {}", result.graph, result.device.name)});
  out.emplace_back(figuresOf(result));

  out.emplace_back(Heading{2, "What was measured"});
  say(fmt::format("One layer's attention, on {}.", fmt::join(result.inputs, "; ")));
  say(fmt::format("A call is {:.4g} GFLOP and {}. {}", result.work.flops / 1e9,
                  formatBytes(result.work.bytes), result.work.counted));
  if (!result.timing.missesL2)
    say("There are too few copies of the tensors to miss the L2 cache, which may flatter the "
        "time.");
  else if (result.timing.copies > 1)
    say(fmt::format("Calls take turns over {} copies of the tensors, to miss the L2 cache.",
                    result.timing.copies));
  if (result.device.processors != result.card->processors)
    say(fmt::format("The peaks are those of the {}, with {} SMs; this card has {}.",
                    result.card->name, result.card->processors, result.device.processors));
  if (!result.timing.energy) say(fmt::format("No energy: {}.", result.timing.whyNoEnergy));

  const Diagnosis diagnosis = diagnose(result.evidence());
  out.emplace_back(Heading{2, fmt::format("Bound by {}", diagnosis.bound)});
  say(diagnosis.reason + " To try:");
  for (const std::string& advice : diagnosis.advice) say("- " + advice);
}

Value energyJson(const Benchmark& result) {
  const std::optional<Energy>& energy = result.timing.energy;
  if (!energy) return nullptr;
  return Object{{"joules_per_call", energy->joules},
                {"joules_per_million_tokens", 1e6 * energy->joules / result.work.tokens},
                {"watts", energy->watts}};
}

Value benchmarkJson(const Benchmark& result) {
  const Work& work = result.work;
  const Timing& timing = result.timing;
  const Evidence evidence = result.evidence();
  const Diagnosis diagnosis = diagnose(evidence);
  llvm::json::Array inputs;
  for (const std::string& input : result.inputs) inputs.push_back(plain(input));
  return Object{{"name", plain(result.graph)},
                {"inputs", std::move(inputs)},
                {"schedule", work.schedule},
                {"kernels", timing.kernels},
                {"gpu", Object{{"device", plain(result.device.name)},
                               {"name", std::string(result.card->name)},
                               {"teraflops", result.card->teraflops},
                               {"gigabytes_per_second", result.card->gigabytesPerSecond}}},
                {"work", Object{{"tokens", work.tokens},
                                {"flops", work.flops},
                                {"bytes", work.bytes},
                                {"exact", work.isExact},
                                {"counted", plain(work.counted)}}},
                {"latency", Object{{"samples", timing.latency.samples},
                                   {"min_seconds", timing.latency.least},
                                   {"p50_seconds", timing.latency.p50},
                                   {"p99_seconds", timing.latency.p99},
                                   {"mean_seconds", timing.latency.mean},
                                   {"host_seconds", timing.hostSeconds},
                                   {"copies", timing.copies},
                                   {"misses_l2", timing.missesL2}}},
                {"tokens_per_second", result.perSecond(work.tokens)},
                {"teraflops", result.perSecond(work.flops) / 1e12},
                {"gigabytes_per_second", result.perSecond(work.bytes) / 1e9},
                {"shares", Object{{"arithmetic", evidence.arithmetic},
                                  {"bandwidth", evidence.bandwidth},
                                  {"shared_memory", evidence.sharedMemory},
                                  {"busy", evidence.busy}}},
                {"energy", energyJson(result)},
                {"why_no_energy", timing.energy ? Value(nullptr) : plain(timing.whyNoEnergy)},
                {"cost_per_million_tokens", result.costOfMillionTokens()},
                {"diagnosis", Object{{"bound", std::string(diagnosis.bound)},
                                     {"reason", diagnosis.reason},
                                     {"advice", diagnosis.advice}}}};
}

} // namespace

std::string asText(const std::vector<Benchmark>& all) {
  Document report;
  for (const Benchmark& result : all) appendTo(report, result);
  return document::asText(report, /*withListings=*/false);
}

std::string asJson(const std::vector<Benchmark>& all) {
  llvm::json::Array graphs;
  for (const Benchmark& result : all) graphs.push_back(benchmarkJson(result));
  return jsonText(Object{{"graphs", std::move(graphs)}}) + "\n";
}

} // namespace attnc::cli
