#include "compiler/choose/Choice.h"

#include "compiler/Error.h"
#include "compiler/cost/CostModel.h"

#include <fmt/format.h>

namespace attnc {
namespace {

bool fixesAny(const FixedFields& fixed) {
  return std::ranges::any_of(
      scheduleFields(), [&](const ScheduleField& field) { return !fixed.values(field).empty(); });
}

/// A warpgroup would waste most of its 64 rows on a memory-bound problem. Of Hopper's forward
/// loops, only Loop::SharedP reads keys once where they are the values too.
Family usualFamily(const Problem& problem, const FixedFields& fixed) {
  if (problem.floats) return Family::Ampere;
  if (problem.isTiny() && !problem.byteKeys && !problem.invariant &&
      (problem.gradient || !problem.sharesValues) && !fixesAny(fixed))
    return Family::Ampere;
  if (problem.gradient)
    return std::max({problem.keySize, problem.valueSize, problem.dpSize}) > kMaxProductColumns
               ? Family::Ampere
               : Family::Hopper;
  const std::vector<Loop> loops = fixedLoopsFor(problem, fixed);
  if (loops == std::vector{Loop::SharedP}) return Family::Hopper;
  if (problem.canShareP() && loops != std::vector{Loop::Forward}) return Family::Hopper;
  const bool streams = problem.isMemoryBound() && !problem.invariant && !problem.byteKeys;
  return streams || problem.sharesValues ? Family::Ampere : Family::Hopper;
}

Family familyFor(const Problem& problem, const Gpu& gpu, const FixedFields& fixed) {
  if (!fixed.allows<&Schedule::family>(Family::Ampere)) return Family::Hopper;
  if (gpu.family == Family::Ampere || !fixed.allowsHopper()) return Family::Ampere;
  return fixed.has<&Schedule::bandRows>() ? Family::Hopper : usualFamily(problem, fixed);
}

auto rankOf(const Candidate& candidate) {
  const std::optional<Rejection>& rejection = candidate.rejection;
  return std::tuple(rejection.has_value(), rejection ? -static_cast<int>(rejection->kind) : 0,
                    rejection ? rejection->excess : candidate.cycles);
}

} // namespace

bool Candidate::beats(const Candidate& other) const { return rankOf(*this) < rankOf(other); }

std::vector<Candidate> candidatesFor(const Problem& problem, const Gpu& gpu,
                                     const FixedFields& fixed) {
  const Family family = familyFor(problem, gpu, fixed);
  Search search(problem, family, fixed);
  specOf(family).search(problem, search);
  std::vector<Candidate> candidates;
  candidates.reserve(search.candidates().size());
  for (const Schedule& schedule : search.candidates()) {
    Candidate& candidate = candidates.emplace_back(schedule, rejectionOf(problem, schedule, gpu));
    if (!candidate.rejection) candidate.cycles = estimateCycles(problem, schedule, gpu);
  }
  return candidates;
}

Schedule chooseSchedule(const Problem& problem, const Gpu& gpu, const FixedFields& fixed) {
  const Candidate best = std::ranges::min(candidatesFor(problem, gpu, fixed), &Candidate::beats);
  if (!best.rejection) return best.schedule;

  std::string message = best.rejection->reason;
  if (fixesAny(fixed)) {
    const Schedule free = chooseSchedule(problem, gpu);
    message += fmt::format("\nnote: leave --block-m, --block-n, --stages and --schedule out to get "
                           "{}x{} with --stages {}",
                           free.blockM, free.blockN, free.stages);
  }
  throw Error(Error::Kind::InvalidArgument, message);
}

} // namespace attnc
