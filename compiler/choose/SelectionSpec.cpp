#include "compiler/choose/SelectionSpec.h"

#include "compiler/Refuse.h"
#include "compiler/choose/HopperSpec.h"

#include <bit>

namespace attnc {
namespace {

using Values = std::vector<int>;

/// Each of a work item's queries takes a row of scores in the workspace.
constexpr int kMostQueries = 16;
constexpr int kHistogramBytes = 1024, kControlBytes = 32;

int warpsOf(const Schedule& s) { return s.bands() * (s.family == Family::Hopper ? 4 : 1); }

int sharedBytes(const SelectionProblem& problem, const Schedule& s) {
  const int pairs = paddedKeySize(problem) * problem.elementBytes / 2;
  return s.queryBuffers * matrixBytes(s.blockN, pairs) + s.stages * matrixBytes(s.blockM, pairs) +
         warpsOf(s) * kHistogramBytes +
         (s.family == Family::Hopper ? (s.queryBuffers + s.stages) * kControlBytes : 0);
}

bool spills(const SelectionProblem& problem, const Schedule& s, const Gpu& gpu) {
  const bool hopper = s.family == Family::Hopper;
  const int tiles =
      partColumns(s) / 2 * (hopper ? 1 : s.bandRows / 16) + problem.heldValues * s.blockN / 4;
  if (hopper) return tiles > (problem.dequantized && s.bands() > 1 ? 160 : 192);
  return tiles > std::min(gpu.registersPerProcessor / (32 * warpsOf(s) * s.resident), 256) - 72;
}

/// From the widest that the likely queries fill.
Values columnsToTry(const SelectionProblem& problem) {
  const int alone = roundUp(problem.heads, 16), ofFour = 4 * roundUp(problem.heads, 4);
  Values columns;
  for (int queries = kMostQueries; queries > 0; queries /= 2) {
    const int width = queries < 4 ? queries * alone : queries / 4 * ofFour;
    if (width <= kMaxProductColumns && (queries == 1 || problem.queries > queries / 2) &&
        QueryColumns(problem.heads, width).groups > 0)
      columns.push_back(width);
  }
  return columns;
}

/// Each candidate so far, with each of the values, or else with the fixed one.
template <auto Member>
void tries(std::vector<Schedule>& candidates, const FixedFields& fixed, const Values& usual) {
  std::vector<Schedule> longer;
  for (Schedule s : candidates)
    for (const int value : fixed.has<Member>() ? fixed.values(fieldOf<Member>()) : usual) {
      s.*Member = value;
      longer.push_back(s);
    }
  candidates = std::move(longer);
}

/// In order of preference. Wide tiles come first, since each reads all the keys.
std::vector<Schedule> candidatesOf(const SelectionProblem& problem, Family family,
                                   const FixedFields& fixed) {
  const bool hopper = family == Family::Hopper;
  std::vector<Schedule> all{{.family = family, .lazyMaximum = 0}};
  tries<&Schedule::blockN>(all, fixed, columnsToTry(problem));
  tries<&Schedule::bandRows>(all, fixed, hopper ? Values{64} : Values{32, 16});
  tries<&Schedule::blockM>(all, fixed, hopper ? Values{128, 64} : Values{256, 128, 64, 32, 16});
  tries<&Schedule::resident>(all, fixed, hopper ? Values{1} : Values{2, 1});
  tries<&Schedule::parts>(all, fixed, {1, 2});
  tries<&Schedule::stages>(all, fixed, hopper ? Values{6, 4, 3, 2} : Values{3, 2});
  tries<&Schedule::queryBuffers>(all, fixed, hopper ? Values{2, 1} : Values{1});
  // With fewer than eight warps, nothing runs under a warp's arithmetic.
  std::vector<Schedule> ordered;
  for (int warps = 8; warps >= 0; --warps)
    std::ranges::copy_if(all, std::back_inserter(ordered),
                         [&](const Schedule& s) { return std::min(warpsOf(s), 8) == warps; });
  return ordered;
}

void refuseUnused(const FixedFields& fixed) {
  constexpr std::array kTaken{"family",   "blockM",       "blockN",   "stages",
                              "bandRows", "queryBuffers", "resident", "parts"};
  const Schedule plain{.lazyMaximum = 0};
  for (const ScheduleField& field : scheduleFields())
    if (std::ranges::count(kTaken, field.name) == 0 && !fixed.allows(field, field.get(plain)))
      refuse("no kernel takes {}: this one chooses keys; leave it out", fixed.entryOf(field));
}

} // namespace

QueryColumns::QueryColumns(int heads, int columns) {
  const int ofFour = 4 * roundUp(heads, 4);
  together = columns >= ofFour ? 4 : 1;
  width = together == 4 ? ofFour : roundUp(heads, 16);
  groups = columns % width == 0 ? columns / width : 0;
}

std::optional<std::string> faultOf(const SelectionProblem& problem, const Schedule& s,
                                   const Gpu& gpu) {
  const bool hopper = s.family == Family::Hopper;
  if (hopper && (gpu.family != Family::Hopper || problem.elementBytes == 4))
    return "family=hopper needs a Hopper GPU, and operands that aren't f32";
  if (!hopper && problem.elementBytes == 1) return "only Hopper multiplies e4m3";
  if (s.blockM % s.bandRows != 0 || (hopper ? s.bandRows != 64 : s.bandRows > 32) ||
      !std::has_single_bit<unsigned>(s.bands()) || warpsOf(s) > 8)
    return "1, 2, 4 or 8 warps share a block's keys: 16 or 32 each, or 64 for a warpgroup";
  if (s.stages < 2 || (hopper ? s.resident : s.queryBuffers) > 1)
    return "it needs two stages, one CTA for each SM on Hopper, and elsewhere one query buffer";
  if (const QueryColumns columns(problem.heads, s.blockN); columns.groups == 0)
    return fmt::format("blockN must be a multiple of {} for {} heads", columns.width,
                       problem.heads);
  if (const int bytes = sharedBytes(problem, s); bytes > sharedRoom(s, gpu))
    return fmt::format("blocks of {}x{} at head size {} in {} stages need {} KiB of shared memory; "
                       "the {} has {} KiB",
                       s.blockM, s.blockN, problem.keySize, s.stages, roundUp(bytes, 1024) / 1024,
                       gpu.name, sharedRoom(s, gpu) / 1024);
  return std::nullopt;
}

Family familyOf(const SelectionProblem& problem, const Gpu& gpu, const FixedFields& fixed) {
  if (!fixed.allows<&Schedule::family>(Family::Ampere)) return Family::Hopper;
  return fixed.allowsHopper() && problem.elementBytes != 4 ? gpu.family : Family::Ampere;
}

Schedule chooseSchedule(const SelectionProblem& problem, const Gpu& gpu, const FixedFields& fixed) {
  refuseUnused(fixed);
  if (problem.heads > kMaxProductColumns)
    refuse("scores can be added up over at most {} heads, not {}", kMaxProductColumns,
           problem.heads);
  const std::vector<Schedule> all = candidatesOf(problem, familyOf(problem, gpu, fixed), fixed);
  std::optional<Schedule> spilling;
  for (const Schedule& s : all) {
    if (faultOf(problem, s, gpu)) continue;
    if (!spills(problem, s, gpu)) return s;
    if (!spilling) spilling = s;
  }
  if (spilling) return *spilling;
  refuse("can't choose keys with this schedule: {}",
         faultOf(problem, all.back(), gpu).value_or(""));
}

} // namespace attnc
