#include "compiler/choose/Search.h"

namespace attnc {
namespace {

/// Up to this many rows for each head of keys, a batch alone may not fill the GPU.
constexpr std::int64_t kFewRows = 512;
/// From this many on, one head of keys does.
constexpr std::int64_t kManyRows = 32768;
/// So do this many lists of chosen keys, which are about equally long.
constexpr std::int64_t kEnoughLists = 512;
/// Up to this many queries over a cache, a partial tile for each head would cost too much.
constexpr std::int64_t kLongestChunk = 1024;
/// In keys, of a softmax that folds. A prefill pays for each chunk, and decoding waits for one.
constexpr int kShortestChunk = 512;

} // namespace

std::vector<Loop> fixedLoopsFor(const Problem& problem, const FixedFields& fixed) {
  std::vector<Loop> loops;
  for (const int value : fixed.values(fieldOf<&Schedule::loop>()))
    if (const auto loop = static_cast<Loop>(value);
        isBackward(loop) == problem.gradient && fusedGradients(loop) <= problem.fusable)
      loops.push_back(loop);
  std::ranges::sort(loops);
  return loops;
}

Search::Search(const Problem& problem, Family family, const FixedFields& fixed)
    : problem_(problem), fixed_(fixed) {
  Schedule first;
  for (const ScheduleField& field : scheduleFields())
    if (!fixed.values(field).empty()) field.set(first, fixed.values(field).front());
  first.family = family;
  first.splitColumns(problem.valueSize, problem.dpSize);
  if (!problem.mergeable) first.splits = 1; // which is within any limit
  candidates_ = {first};
}

void Search::multiply(const ScheduleField& field, const std::vector<int>& values) {
  std::vector<Schedule> longer;
  longer.reserve(candidates_.size() * values.size());
  for (Schedule candidate : candidates_)
    for (const int value : values) {
      field.set(candidate, value);
      candidate.splitColumns(problem_.valueSize, problem_.dpSize);
      longer.push_back(candidate);
    }
  candidates_ = std::move(longer);
}

void Search::triesLoops(const std::vector<Loop>& usual) {
  const std::vector<Loop> given = fixedLoopsFor(problem_, fixed_);
  std::vector<int> values;
  for (const Loop loop : usual)
    if (given.empty() ? fusedGradients(loop) <= problem_.fusable
                      : std::ranges::count(given, loop) != 0)
      values.push_back(static_cast<int>(loop));
  if (values.empty()) values = {static_cast<int>(given.front())};
  multiply(fieldOf<&Schedule::loop>(), values);
}

void Search::derivesWorkItems(int leastKeys) {
  const Problem& problem = problem_;
  if (problem.gradient) return;
  const bool hasFewRows =
      problem.cached && problem.queries * problem.group <= kFewRows && !problem.hasShortSequences();
  const bool readsCache = problem.cached && !problem.packedKeys;
  // Ragged queries over a cache may be mostly single tokens, whatever the longest is.
  const bool mayBeShort =
      readsCache ? problem.ragged || problem.queries <= kLongestChunk
                 : problem.ragged && (!problem.packedKeys || problem.queries <= Problem::kShort);
  const bool packs = problem.group > 1 && problem.canGather() &&
                     (mayBeShort || hasFewRows || problem.packsWindow());
  tries<&Schedule::packedHeads>({packs ? 1 : 0});
  const bool fillsGpu = !mayBeShort && problem.queries * problem.group >= kManyRows;
  const bool hasManyLists = problem.chosen && problem.heads / problem.group >= kEnoughLists;
  if (problem.mergeable)
    tries<&Schedule::splits>(
        {((readsCache && !fillsGpu) || hasFewRows) && !hasManyLists ? 128 : 1});
  derives<&Schedule::splitBlocks>([&](const Schedule& s) {
    if (problem.folds) return std::max(1, kShortestChunk / s.blockN);
    return s.splits == 1 ? 1 : std::max(1, leastKeys / s.blockN);
  });
  derives<&Schedule::splitFill>([&](const Schedule& s) { return s.splits == 1 ? 0 : 100; });
}

void Search::triesBlocksOfKeys(const std::vector<int>& usual, int invariant) {
  const int widest = std::max(problem_.keySize, problem_.valueSize);
  const int halvings = (widest > 128 ? 1 : 0) + (problem_.weighted ? 1 : 0) +
                       (problem_.floats ? 1 : 0) +
                       (widest > kMaxProductColumns && !problem_.sharesValues ? 1 : 0);
  tries<&Schedule::blockN>(problem_.keepsBits() ? std::vector{std::max(invariant >> halvings, 16)}
                                                : usual);
}

} // namespace attnc
