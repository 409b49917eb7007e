#include "compiler/cost/WorkItems.h"

#include "compiler/KvSplits.h"
#include "compiler/choose/Spec.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <queue>

namespace attnc {
namespace {

/// Iterations at an item's end that hold nothing for a band, in the mean over its bands.
double idleIterations(const AttentionFacts& facts, double firstRow, double blocks) {
  const Schedule& s = facts.schedule;
  if (s.family != Family::Hopper || facts.problem.gradient || !facts.tiles.startsAtFirstKey ||
      !s.skipsIdleBlocks())
    return 0;
  const double rows = facts.rows * (s.packedHeads != 0 ? facts.problem.group : 1.0);
  const bool isCausal = facts.problem.triangular && !facts.problem.cached;
  double idle = 0;
  for (int band = 0; band < s.bands(); ++band) {
    const double row = firstRow + band * s.bandRows;
    const double own = row >= rows ? 1
                       : isCausal  ? std::ceil((row + s.bandRows) / s.blockN)
                                   : blocks;
    idle += std::clamp(blocks - own, 0.0, s.stages - 1.0);
  }
  return idle / s.bands();
}

/// Cycles for an item in each line of the tile map.
std::vector<double> lengthsOf(const AttentionFacts& facts, const WorkItems& items,
                              const ItemCosts& costs) {
  const double splits = items.splits;
  std::vector<double> lengths;
  for (const TileMap::Line& line : facts.tiles.lines) {
    const double blocks = std::max(std::ceil(line.visited / splits), 1.0);
    const double firstRow = 1.0 * lengths.size() * facts.tiles.step * facts.schedule.blockM;
    const double idle = idleIterations(facts, firstRow, blocks);
    const double masked = std::max(line.masked / splits - idle, 0.0);
    lengths.push_back(costs.item + facts.problem.summedHeads / items.headSplits *
                                       ((blocks - idle) * costs.iteration + masked * costs.masked));
  }
  return lengths;
}

/// When `ctas` finish `copies` of each length: `together` at a time, and those longest first. Each
/// takes a work index `ahead` of the end of its last item. All but the last waves spread evenly.
double runTileScheduler(std::vector<double> lengths, double copies, double together, int ctas,
                        double ahead) {
  constexpr int kLastWaves = 12;
  const double most = kLastWaves * ctas;
  std::ranges::sort(lengths);
  std::vector<double> last; // from the end backward
  for (int group = 0; group * together < copies && last.size() < most; ++group)
    for (const double length : lengths) {
      const double count = std::min({together, copies - group * together, most - last.size()});
      last.insert(last.end(), static_cast<std::size_t>(std::ceil(count)), length);
    }
  const double earlier =
      copies * std::reduce(lengths.begin(), lengths.end()) - std::reduce(last.begin(), last.end());

  // When a CTA asks for its next item, its place among those that ask then, and when it is free.
  using Request = std::tuple<double, std::size_t, double>;
  std::priority_queue requests{std::greater<>(), std::vector<Request>(ctas)};
  double finish = 0;
  for (std::size_t index = 1; index <= last.size(); ++index) {
    const double start = std::get<2>(requests.top()), end = start + last[last.size() - index];
    requests.pop();
    requests.emplace(std::max(start, end - ahead), index, end);
    finish = std::max(finish, end);
  }
  return std::max(finish + earlier / ctas, lengths.back());
}

} // namespace

WorkItems::WorkItems(const AttentionFacts& facts, const Gpu& gpu) {
  const Schedule& s = facts.schedule;
  const double group = s.packedHeads != 0 ? facts.problem.group : 1;
  heads = std::max(facts.heads / group, 1.0);
  const std::int64_t packed = facts.problem.ragged ? facts.batch : 1;
  headSplits = static_cast<double>(
      headSplitRule(facts.problem, s, gpu)
          .splitsFor<std::int64_t>(
              {facts.batch, facts.heads, packed * facts.rows, packed * facts.columns}));
  heads *= headSplits;
  tiles = std::max(facts.batch * std::ceil(group * facts.rows / s.blockM), 1.0);
  const double longest = std::ranges::max(facts.tiles.lines, {}, &TileMap::Line::visited).visited;
  // Equal requests are split as one with all their tiles would be.
  const double finest = std::clamp<double>(std::floor(longest / s.splitBlocks), 1, s.splits);
  const splits::Demand all{static_cast<float>(tiles), std::max<float>(longest, 1),
                           static_cast<float>(finest)};
  const auto wave = static_cast<float>(gpu.processors * s.resident * (s.splitFill / 100.0) / heads);
  splits = kvSplitsOf({&all, 1}, {wave, INFINITY, INFINITY, facts.problem.folds})[0];
}

std::pair<int, int> streamedBytes(const Problem& problem, const Schedule& schedule) {
  const int values = readsKeysOnce(problem, schedule) ? 0 : problem.valueSize;
  return {problem.keySize * (problem.byteKeys ? 1 : 2),
          std::max(values, problem.dpSize) * (problem.byteValues ? 1 : 2)};
}

double finishOf(const AttentionFacts& facts, const WorkItems& items, const ItemCosts& costs,
                const Gpu& gpu) {
  const Schedule& s = facts.schedule;
  const int ctas = gpu.processors * s.resident;
  const std::vector<double> lengths = lengthsOf(facts, items, costs);
  const double mean = std::reduce(lengths.begin(), lengths.end()) / lengths.size();
  // Small CTAs drift apart, so they come in no waves.
  if (streamsCache(facts.problem, s))
    return std::max(std::ceil(items.count() / gpu.processors) / s.resident, 1.0) * mean;
  if (!isUneven(facts.problem)) return std::ceil(items.count() / ctas) * mean;
  const double ahead = s.family == Family::Hopper ? s.stages * costs.iteration : 0;
  const double copies = items.count() / lengths.size();
  const double together =
      facts.problem.summedHeads > 1 && facts.problem.triangular && !facts.problem.ragged
          ? copies / std::max(std::round(items.count() / s.lastItems(gpu)), 1.0)
          : std::ceil(1.0 * s.lastItems(gpu) / lengths.size());
  return runTileScheduler(lengths, copies, together, ctas, ahead);
}

} // namespace attnc
