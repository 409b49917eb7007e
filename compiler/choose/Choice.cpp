#include "compiler/choose/Choice.h"

#include "compiler/Error.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <vector>

namespace attnc {
namespace {

/// Up to this many rows for each head of keys, a batch alone may not fill the GPU.
constexpr std::int64_t kFewRows = 512;

bool hasFewRows(const Problem& problem) {
  return problem.cached && problem.queries * problem.group <= kFewRows;
}

/// A warpgroup would waste most of its 64 rows on a thin problem, and its producer lacks the
/// registers to convert codes fast. Only a relay reads keys once where they are the values too.
Family familyFor(const Problem& problem, const Gpu& gpu, const FixedFields& fixed) {
  if (gpu.family == Family::Ampere) return Family::Ampere;
  if (const std::optional<int> rows = fixed.get(&Schedule::bandRows))
    return Schedule{.bandRows = *rows}.family();
  if (problem.gradient)
    return std::max({problem.keySize, problem.valueSize, problem.pairSize}) > 256 ? Family::Ampere
                                                                                  : Family::Hopper;
  if (const std::optional<int> relay = fixed.get(&Schedule::relay))
    if (*relay != 0 || problem.sharesValues) return *relay != 0 ? Family::Hopper : Family::Ampere;
  if (mayRelay(problem) && !problem.dequantized) return Family::Hopper;
  return isThin(problem) || problem.dequantized || problem.sharesValues ? Family::Ampere
                                                                        : Family::Hopper;
}

/// These follow from the others by rule.
int splitValue(int Schedule::* member, const Problem& problem, const Schedule& s) {
  if (problem.gradient)
    return member == &Schedule::inOrder && s.family() == Family::Hopper ? 1 : Schedule().*member;
  if (member == &Schedule::inOrder) return 0;
  if (member == &Schedule::relay) return mayRelay(problem) && s.family() == Family::Hopper ? 1 : 0;
  const bool streams = isThin(problem) && s.family() == Family::Ampere;
  if (member == &Schedule::readsOnce) return streams ? 1 : 0;
  if (member == &Schedule::keepsCodes)
    return streams && problem.plainCodes && (s.columnSplits == 1 || problem.valueSize > 384) ? 1
                                                                                             : 0;
  // Ragged queries over a cache may be mostly single tokens, whatever the longest is.
  const bool mayBeMixed = problem.ragged && !problem.packedKeys;
  if (member == &Schedule::packedHeads)
    return problem.group > 1 && !problem.byteKeys && (mayBeMixed || hasFewRows(problem)) ? 1 : 0;
  if (member == &Schedule::splits)
    return !problem.mergeable || !hasFewRows(problem) ? 1 : problem.invariant ? 16 : 128;
  if (s.splits == 1) return Schedule().*member;
  const bool hopper = s.family() == Family::Hopper;
  if (member == &Schedule::splitFill) return problem.invariant ? 0 : 100;
  return std::max(1, (problem.invariant ? 1024 : hopper ? 256 : 64) / s.blockN);
}

/// The values worth trying for a field that isn't fixed.
std::vector<int> usualValues(const ScheduleField& field, const Problem& problem, Family family,
                             const FixedFields& fixed) {
  const bool hopper = family == Family::Hopper;
  auto pick = [&](std::vector<int> onHopper, std::vector<int> onAmpere) {
    return hopper ? std::move(onHopper) : std::move(onAmpere);
  };
  const auto member = field.member;
  if (member == &Schedule::joins) return {0, 1, 2};
  if (problem.gradient) {
    if (member == &Schedule::blockM && hopper) return {128, 64};
    if (member == &Schedule::stages) return pick({1, 2}, {2});
    if (member == &Schedule::lazyMaximum) return {1};
  }
  if (!hopper && isThin(problem)) {
    if (member == &Schedule::blockM) return {16, 32};
    if (member == &Schedule::bandRows) return {16};
    if (member == &Schedule::lazyMaximum) return {0}; // memory sets the pace, or the code's length
    if (member == &Schedule::resident) return {1, 2, 3, 4, 6, 8};
  }
  // Beside three consumers, a producer lacks the registers to gather.
  if (member == &Schedule::blockM && hopper && (problem.cached || problem.ragged)) return {128, 64};
  // Tables and sparse patterns mostly come in blocks of 64 or 128.
  if (member == &Schedule::blockM && problem.sparse) return pick({128, 64}, {128, 64, 32, 16});
  const bool relays = hopper && mayRelay(problem) && fixed.get(&Schedule::relay) != 0;
  if (member == &Schedule::lazyMaximum && (problem.weighted || relays)) return {0};
  if (member == &Schedule::blockM) return pick({128, 64, 192, 256}, {128, 64, 32, 16});
  if (member == &Schedule::blockN && problem.byteValues)
    return problem.sparse ? std::vector{128, 64, 32} : std::vector{128, 96, 64, 32};
  if (member == &Schedule::blockN) return {128, 64, 32, 16};
  if (member == &Schedule::stages) return pick({1, 2, 3, 4, 8}, {1, 2});
  if (member == &Schedule::spareSlot && fixed.get(&Schedule::stages)) return {0};
  if (member == &Schedule::bandRows) return pick({64}, {16, 32});
  if (member == &Schedule::columnSplits) return {problem.valueSize > 256 ? 2 : 1};
  if (member == &Schedule::parts) return pick({1, 2}, {1});
  if (member == &Schedule::queryBuffers) return pick({1, 2}, {1});
  if (member == &Schedule::storeColumns) return pick({0, 64, 128}, {0});
  if (member == &Schedule::lazyMaximum) return pick({1}, {1, 0});
  if (member == &Schedule::resident) return pick({1}, {1, 2, 3});
  return {0, 1};
}

void forEachCandidate(const Problem& problem, Family family, const FixedFields& fixed,
                      const std::function<void(const Schedule&)>& visit) {
  std::vector<Schedule> candidates(1);
  for (const ScheduleField& field : kScheduleFields) {
    const std::optional<int> given = fixed.get(field.member);
    // What can't be split has one piece, which is within any limit.
    if (field.member == &Schedule::joins && problem.partners == 0) continue;
    if (field.member == &Schedule::adder && problem.partners < 2) continue;
    if (field.member == &Schedule::relay && problem.gradient && problem.partners == 0) continue;
    const bool isWeighed = field.member == &Schedule::joins || field.member == &Schedule::adder ||
                           (field.member == &Schedule::relay && problem.gradient);
    if ((!given && field.isOptional && !isWeighed) ||
        (field.member == &Schedule::splits && !problem.mergeable)) {
      for (Schedule& candidate : candidates)
        candidate.*field.member = splitValue(field.member, problem, candidate);
      continue;
    }
    const std::vector<int> values =
        given ? std::vector{*given} : usualValues(field, problem, family, fixed);
    std::vector<Schedule> longer;
    for (Schedule candidate : candidates)
      for (const int value : values) {
        candidate.*field.member = value;
        longer.push_back(candidate);
      }
    candidates = std::move(longer);
  }
  std::ranges::for_each(candidates, visit);
}

} // namespace

std::vector<Candidate> candidatesFor(const Problem& problem, const Gpu& gpu,
                                     const FixedFields& fixed) {
  std::vector<Candidate> candidates;
  forEachCandidate(problem, familyFor(problem, gpu, fixed), fixed, [&](const Schedule& schedule) {
    Candidate candidate{schedule, misfitOf(problem, schedule, gpu)};
    if (!candidate.misfit) candidate.cycles = estimateCycles(problem, schedule, gpu);
    candidates.push_back(std::move(candidate));
  });
  return candidates;
}

Schedule chooseSchedule(const Problem& problem, const Gpu& gpu, const FixedFields& fixed) {
  std::optional<Schedule> best;
  double bestCycles = 0;
  std::optional<Misfit> closest;
  forEachCandidate(problem, familyFor(problem, gpu, fixed), fixed, [&](const Schedule& candidate) {
    if (std::optional<Misfit> misfit = misfitOf(problem, candidate, gpu)) {
      if (!closest ||
          std::pair(misfit->kind, -misfit->excess) > std::pair(closest->kind, -closest->excess))
        closest = std::move(misfit);
      return;
    }
    const double cycles = estimateCycles(problem, candidate, gpu);
    if (best && cycles >= bestCycles) return;
    best = candidate;
    bestCycles = cycles;
  });
  if (best) return *best;

  std::string message = closest ? closest->reason : "no schedule fits";
  auto isFixed = [&](const ScheduleField& field) { return fixed.get(field.member).has_value(); };
  if (std::ranges::any_of(kScheduleFields, isFixed)) {
    const Schedule free = chooseSchedule(problem, gpu);
    message += fmt::format("\nnote: leave --block-m, --block-n, --stages and --schedule out to get "
                           "{}x{} with --stages {}",
                           free.blockM, free.blockN, free.stages);
  }
  throw Error(Error::Kind::InvalidArgument, message);
}

} // namespace attnc
