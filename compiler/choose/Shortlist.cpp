#include "compiler/choose/Shortlist.h"

#include "compiler/choose/PerKernel.h"
#include "compiler/cost/CostModel.h"
#include "compiler/explain/Explanation.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace attnc {
namespace {

using Schedules = std::vector<Schedule>;

/// Fields that change where data waits, and not what is computed from it.
constexpr std::array kNeutralFields{&Schedule::stages,           &Schedule::spareSlot,
                                    &Schedule::queryInRegisters, &Schedule::queryBuffers,
                                    &Schedule::resident,         &Schedule::storeColumns,
                                    &Schedule::readsOnce};

bool computesAlike(Schedule one, const Schedule& other) {
  for (const auto member : kNeutralFields) one.*member = other.*member;
  return one == other;
}

struct Departure {
  const ScheduleField* field;
  int value;
};

/// The choice of a schedule sets these by rule, and weighs no other values.
std::vector<Departure> departuresFrom(const Schedule& s, const Problem& problem) {
  if (problem.gradient) return {};
  std::vector<Departure> all{{&fieldOf<&Schedule::bandRows>(), s.bandRows == 64 ? 16 : 64}};
  if (!problem.cached) return all;
  if (problem.group > 1) all.push_back({&fieldOf<&Schedule::packedHeads>(), 1 - s.packedHeads});
  if (s.readsOnce != 0) all.push_back({&fieldOf<&Schedule::readsOnce>(), 0});
  if (s.splits == 1) return all;
  // Not splitting at all may win by a little in a large batch, and would ruin the small ones.
  for (const int fill : {200, 50, 400}) all.push_back({&fieldOf<&Schedule::splitFill>(), fill});
  return all;
}

/// Those that fit: the cheapest first, and among equals the most like the chosen one.
Schedules rankedFor(const AttentionFacts& facts, const Gpu& gpu) {
  std::vector<Candidate> pool = facts.candidates;
  const double least = estimateCycles(facts.problem, facts.schedule, gpu);
  for (const auto& [field, value] : departuresFrom(facts.schedule, facts.problem)) {
    if (!facts.fixed.values(*field).empty()) continue;
    FixedFields fixed = facts.fixed;
    fixed.fix(*field, value);
    // The model can't tell whether a departure pays, so each gets one place, behind the choice.
    Candidate& best = pool.emplace_back(
        std::ranges::min(candidatesFor(facts.problem, gpu, fixed), &Candidate::beats));
    best.cycles = std::max(best.cycles, least);
  }
  std::set<std::tuple<double, std::ptrdiff_t, std::size_t>> order;
  for (std::size_t index = 0; index < pool.size(); ++index) {
    const auto differs = [&](const ScheduleField& field) {
      return field.get(pool[index].schedule) != field.get(facts.schedule);
    };
    if (!pool[index].rejection)
      order.emplace(pool[index].cycles, std::ranges::count_if(scheduleFields(), differs), index);
  }
  Schedules ranked;
  for (const auto& [cycles, changes, index] : order) ranked.push_back(pool[index].schedule);
  return ranked;
}

template <typename T> std::vector<T> inTurns(const std::vector<std::vector<T>>& lists) {
  std::vector<T> all;
  for (std::size_t place = 0, before = -1; before != all.size(); ++place) {
    before = all.size();
    for (const std::vector<T>& list : lists)
      if (place < list.size()) all.push_back(list[place]);
  }
  return all;
}

/// The cheapest of each shape of block, in turns with the cheapest for each value of each other
/// field; then the rest. The cheapest alone would all be near twins.
Schedules spreadOut(const Schedules& ranked, std::size_t count) {
  Schedules byShape, byValue, rest;
  std::set<std::array<int, 4>> shapes;
  std::set<std::pair<std::string_view, int>> values;
  for (const Schedule& s : ranked) {
    bool hasNewValue = false;
    for (const ScheduleField& field : scheduleFields())
      hasNewValue |= values.emplace(field.name, field.get(s)).second;
    const bool hasNewShape =
        shapes.insert({s.blockM, s.blockN, s.bandRows, fusedGradients(s.loop)}).second;
    (hasNewShape ? byShape : hasNewValue ? byValue : rest).push_back(s);
  }
  Schedules all = inTurns<Schedule>({byShape, byValue});
  all.insert(all.end(), rest.begin(), rest.end());
  all.resize(std::min(all.size(), count));
  return all;
}

std::vector<std::string> chosenIn(const Explanation& explanation) {
  std::vector<std::string> parts;
  parts.reserve(explanation.attentions.size());
  for (const AttentionFacts& facts : explanation.attentions)
    parts.push_back(toString(facts.schedule, /*inFull=*/true));
  return parts;
}

} // namespace

Shortlist shortlist(std::string_view text, std::string_view fileName, const Gpu& gpu,
                    const std::string& fixed, std::size_t count) {
  const Explanation free = explain(text, fileName, gpu, "");
  if (free.attentions.empty()) return {};
  const Explanation base = fixed.empty() ? free : explain(text, fileName, gpu, fixed);
  Shortlist result{{joinParts(chosenIn(free))}, free.attentions[0].problem.invariant};

  // Each changes one kernel's schedule.
  std::vector<std::vector<std::pair<std::size_t, Schedule>>> changes;
  for (const AttentionFacts& facts : base.attentions) {
    const std::size_t kernel = changes.size();
    Schedules ranked = rankedFor(facts, gpu);
    if (result.keepsBits)
      std::erase_if(ranked, [&](const Schedule& s) {
        return kernel >= free.attentions.size() ||
               !computesAlike(s, free.attentions[kernel].schedule);
      });
    changes.emplace_back();
    for (const Schedule& s : spreadOut(ranked, 2 * count)) changes.back().emplace_back(kernel, s);
  }
  for (const auto& [kernel, schedule] : inTurns(changes)) {
    if (result.schedules.size() >= count) break;
    std::vector<std::string> parts = chosenIn(base);
    parts[kernel] = toString(schedule, /*inFull=*/true);
    if (fusedGradients(schedule.loop) !=
        fusedGradients(base.attentions[kernel].schedule.loop)) { // other kernels follow it
      parts.resize(kernel + 1);
      parts.emplace_back();
      parts = chosenIn(explain(text, fileName, gpu, joinParts(parts)));
    }
    if (std::ranges::count(result.schedules, joinParts(parts)) == 0)
      result.schedules.push_back(joinParts(parts));
  }
  return result;
}

} // namespace attnc
