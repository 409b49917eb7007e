// The findings of `attnc explain`, for people.
#include "compiler/cost/CostModel.h"
#include "tools/attnc/commands/Explain.h"
#include "tools/attnc/report/Messages.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace attnc::cli {
namespace {

using namespace document;

constexpr int kMostRegisters = 255; // of one thread

std::string listed(const std::vector<std::string>& items) {
  return items.empty() ? "-" : fmt::to_string(fmt::join(items, ", "));
}

std::string counted(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

/// The fields, but for the blocks, in which `schedule` differs from `other`.
std::string differences(const Schedule& schedule, const Schedule& other) {
  std::vector<std::string> fields;
  for (const ScheduleField& field : scheduleFields())
    if (!field.name.starts_with("block") && field.get(schedule) != field.get(other))
      fields.push_back(fmt::format("{}={}", field.name, field.spell(field.get(schedule))));
  return listed(fields);
}

class Reporter {
public:
  Reporter(Document& document, const Findings& findings)
      : out_(document), findings_(findings), explanation_(findings.explanation),
        gpu_(*findings.gpu) {}

  void run() {
    summary();
    if (!explanation_.fused.empty()) fusion();
    for (const AttentionFacts& facts : explanation_.attentions) {
      heading(2, fmt::format("The attention that gives {}", facts.name));
      schedules(facts);
      tiles(facts);
      roofline(facts);
    }
    kernels();
    passes();
  }

private:
  void heading(int level, std::string text) { out_.emplace_back(Heading{level, std::move(text)}); }

  template <typename... Values> void say(fmt::format_string<Values...> format, Values&&... values) {
    out_.emplace_back(Paragraph{fmt::format(format, std::forward<Values>(values)...)});
  }

  void meter(std::string label, double used, double budget, std::string text) {
    out_.emplace_back(Meter{std::move(label), std::move(text), budget > 0 ? used / budget : 0});
  }

  void summary() {
    heading(1, fmt::format("{} on the {}", findings_.graph, gpu_.name));
    say("From {}.", findings_.source);
    if (findings_.mask) say("Mask: {}", *findings_.mask);
    if (findings_.score) say("Score: {}", *findings_.score);
    if (explanation_.fused.empty())
      return say("This IR is already tiled. For its fusion, schedules, tiles and time, start from "
                 "a dump before tile-attention.");
    std::vector<std::string> sizes;
    sizes.reserve(explanation_.sizes.size());
    for (const auto& [name, size] : explanation_.sizes)
      sizes.push_back(
          fmt::format("{} = {}{}", name, size,
                      std::ranges::count(explanation_.assumed, name) != 0 ? " (no hint)" : ""));
    if (!sizes.empty()) say("Sizes: {}.", listed(sizes));
    say("Predicted time: {}. This is a cost model's estimate, not a measurement.",
        formatSeconds(explanation_.seconds));
    if (std::ranges::count(explanation_.fused, "attn.selection", &Traffic::op) != 0)
      say("Of the time that choosing keys takes, it counts only the memory traffic.");
  }

  void traffic(const std::vector<Traffic>& ops, const char* title) {
    Table table{{{title, "reads", "writes", "traffic"}}};
    for (const Traffic& op : ops)
      table.rows.push_back({op.op, listed(op.reads), listed(op.writes), formatBytes(op.bytes)});
    out_.emplace_back(std::move(table));
  }

  void fusion() {
    heading(2, "Fusion");
    const double before = bytesOf(explanation_.unfused), after = bytesOf(explanation_.fused);
    if (explanation_.unfused.empty()) {
      say("This IR is already fused, as a backward pass always is, so there is nothing to compare "
          "its {} of memory traffic with.",
          formatBytes(after));
    } else {
      say("{} became {}, which saves {} of memory traffic. Each op is counted as reading each of "
          "its tensors once.",
          counted(explanation_.unfused.size(), "op"), explanation_.fused.size(),
          formatBytes(std::max(before - after, 0.0)));
      meter("unfused", before, before, formatBytes(before));
      meter("fused", after, before, formatBytes(after));
      traffic(explanation_.unfused, "unfused op");
    }
    traffic(explanation_.fused, "fused op");
  }

  void schedules(const AttentionFacts& facts) {
    const Schedule& chosen = facts.schedule;
    heading(3, "Schedule");
    std::string fields = toString(chosen);
    std::ranges::replace(fields, ',', ' ');
    say("Chosen from {}: {}", counted(facts.candidates.size(), "candidate"), fields);
    const int shared = specOf(chosen.family).sharedBytes(facts.problem, chosen);
    const int room = std::min(gpu_.sharedPerBlock, gpu_.sharedPerProcessor / chosen.resident);
    meter("shared memory", shared, room,
          fmt::format("{} of {}, with {} on an SM", formatBytes(shared), formatBytes(room),
                      counted(chosen.resident, "block")));
    const int registers = specOf(chosen.family).tileRegisters(facts.problem, chosen);
    const int budget = specOf(chosen.family).registerBudget(facts.problem, chosen, gpu_);
    meter("registers", registers, budget,
          fmt::format("{} of the {} that a thread has for tiles", registers, budget));

    say("For each size of block: how many lost by the model's time, for shared memory, for "
        "registers, or for a shape that the instructions can't take; and how the best one fared.");
    Table table{{{"blocks", "time", "shared", "registers", "shape", "the best one"}}};
    const std::vector<CandidateGroup> groups = groupsOf(facts);
    for (const CandidateGroup& group : groups) {
      const Candidate& best = group.best;
      const std::string changes = differences(best.schedule, chosen);
      table.rows.push_back(
          {fmt::format("{}x{}", best.schedule.blockM, best.schedule.blockN),
           std::to_string(group.slower), std::to_string(group.tooMuchShared),
           std::to_string(group.tooManyRegisters), std::to_string(group.misshapen),
           group.isChosen ? "chosen"
           : best.rejection
               ? best.rejection->reason
               : fmt::format("{:.1f}% slower{}", 100 * (best.cycles / groups[0].best.cycles - 1),
                             changes == "-" ? "" : ", with " + changes)});
    }
    out_.emplace_back(std::move(table));
  }

  void tiles(const AttentionFacts& facts) {
    const TileMap& map = facts.tiles;
    heading(3, "Tiles");
    say("{} rows of {} go down, and {} rows of {} across, in tiles of {}x{}. By the kernel's own "
        "tests, {} are hidden and skipped{}.",
        facts.rows, facts.rowsOf, facts.columns, facts.columnsOf, map.tileRows, map.tileColumns,
        map.hidden,
        map.dependsOn.empty()
            ? fmt::format(", {} are mixed and masked, and {} are visible", map.mixed, map.visible)
            : "");
    if (!map.dependsOn.empty())
      say("The other {} depend on {}, which only a launch gives. They are counted as visited, so "
          "the work is an upper bound, and the time is for that work.",
          map.unknown, listed(map.dependsOn));
    else if (map.variesByHead)
      say("The mask differs by batch or head. This is the first head of the first batch.");
    if (map.fillsRequests) say("Every request is taken to be as long as it can be.");
    if (map.step > 1) say("These counts sample one tile in {} along each axis.", map.step);
    if (map.span > 1)
      say("A cell stands for {0}x{0} tiles, and is mixed if they differ.", map.span);
    out_.emplace_back(Picture{map.picture});
  }

  void roofline(const AttentionFacts& facts) {
    heading(3, "Roofline");
    const Times times(facts, gpu_);
    const double peakFlops = peakTeraflops(facts.problem, gpu_) * 1e12,
                 peakBytes = gpu_.gigabytesPerSecond * 1e9;
    const double intensity = facts.flops / std::max(facts.bytes, 1.0);
    say("{:.4g} GFLOP in the visited tiles over {} is {:.1f} FLOP for each byte. The roof's ridge "
        "is at {:.0f}, so the bound is {}.",
        facts.flops / 1e9, formatBytes(facts.bytes), intensity, peakFlops / peakBytes,
        times.arithmetic > times.memory ? "arithmetic" : "bandwidth");
    meter("arithmetic", times.arithmetic, facts.seconds,
          fmt::format("{} at {:.0f} TFLOP/s", formatSeconds(times.arithmetic), peakFlops / 1e12));
    meter("memory", times.memory, facts.seconds,
          fmt::format("{} at {} GB/s", formatSeconds(times.memory), gpu_.gigabytesPerSecond));
    meter("estimate", 1, 1, fmt::format("{}, by the cost model", formatSeconds(facts.seconds)));
    out_.emplace_back(Roofline{peakFlops, peakBytes, intensity, facts.flops / facts.seconds});
  }

  void kernels() {
    heading(2, "Compiled kernels");
    Table table{{{"kernel", "threads", "shared memory", "registers", "spills"}}};
    for (const KernelUsage& kernel : findings_.kernels) {
      const int budget =
          std::min(kMostRegisters, gpu_.registersPerProcessor / kernel.threads / 8 * 8);
      table.rows.push_back(
          {kernel.name, std::to_string(kernel.threads),
           fmt::format("{} of {}", formatBytes(kernel.sharedBytes),
                       formatBytes(gpu_.sharedPerBlock)),
           kernel.registers ? fmt::format("{} of {}", *kernel.registers, budget) : "unknown",
           !kernel.spillStores || !kernel.spillLoads ? "unknown"
           : *kernel.spillStores + *kernel.spillLoads == 0
               ? "none"
               : fmt::format("{} bytes stored, {} loaded", *kernel.spillStores,
                             *kernel.spillLoads)});
    }
    out_.emplace_back(std::move(table));
    if (!findings_.notCompiled.empty())
      say("Registers and spills are unknown, since nothing was compiled: {}",
          findings_.notCompiled);
    else if (gpu_.family == Family::Hopper)
      say("Registers are a thread's at launch. A producer may then hand some to its consumers.");
  }

  void passes() {
    heading(2, "Passes");
    const PassFacts* before = explanation_.passes.data();
    for (const PassFacts& pass : explanation_.passes) {
      std::vector<DiffLine> lines = diffLines(before->ir, pass.ir);
      auto marked = [&](char mark) { return std::ranges::count(lines, mark, &DiffLine::mark); };
      std::string title = before == &pass ? fmt::format("{}: {} lines", pass.name, lines.size())
                                          : fmt::format("{}: {} added, {} removed", pass.name,
                                                        counted(marked('+'), "line"), marked('-'));
      out_.emplace_back(Listing{std::move(title), pass.summary, std::move(lines)});
      before = &pass;
    }
  }

  Document& out_;
  const Findings& findings_;
  const Explanation& explanation_;
  const Gpu& gpu_;
};

} // namespace

void appendTo(Document& document, const Findings& findings) { Reporter(document, findings).run(); }

} // namespace attnc::cli
