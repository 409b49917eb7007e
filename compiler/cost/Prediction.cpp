// The cost model ranks schedules from hints, at one clock. Here the sizes are exact, so each work
// item is costed and dealt to an SM, and the clock, the memory and the other kernels come on top.
// The constants are fitted to timings from `tools/predictions.py` on an H100.
#include "compiler/cost/Prediction.h"

#include "compiler/KvSplits.h"
#include "compiler/cost/CostModel.h"
#include "compiler/cost/Pace.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <queue>

namespace attnc {
namespace {

/// Seconds that a kernel adds to a stream, whatever its work.
constexpr double kAttentionStart = 3.8e-6, kPassStart = 4.1e-6;
/// Seconds to set up the counter of unequal items, to list the work, and to start a wave of the
/// small blocks that stream a cache.
constexpr double kCounterSetup = 1.1e-6, kDeal = 6.1e-6, kThinWave = 9.9e-7;

/// Hopper's clock sags with the power that products draw: by this share of their time at the peak.
constexpr double kSag = 0.26, kGradientSag = 0.16;

/// How sharply the time turns from the SMs' to the memory's.
constexpr double kSharpness = 3.2, kThinSharpness = 3.3;
/// Of the peak bandwidth, what gathered pages reach, and row kernels.
constexpr double kPagesShare = 0.917, kRowsShare = 0.49;
/// The share of an item's rows and a block's that moves before or after all the products.
constexpr double kExposed = 0.46;
/// Cycles of an SM for each look-up in a row kernel.
constexpr double kLookup = 0.061;

/// Bytes, as the peak bandwidth would move them. An f32 sum of a crossed product is added to within
/// the attention, and is cleared and collected outside it. A piece's output is stored and merged.
constexpr double kAddedSum = 14, kClearedSum = 8, kMergedOutput = 13;
/// Seconds of the merge for each piece of a row.
constexpr double kMergedPiece = 2.9e-8;

/// A kernel's work items: each of `heads` has `tiles` of rows, and each of those `pieces` of keys.
struct Items {
  Items(const AttentionFacts& facts, const Gpu& gpu) {
    const Schedule& s = facts.schedule;
    const double group = s.packedHeads != 0 ? facts.problem.group : 1;
    heads = std::max(facts.heads / group, 1.0);
    tiles = std::max(facts.batch * std::ceil(group * facts.rows / s.blockM), 1.0);
    longest = std::ranges::max(facts.tiles.lines, {}, &TileMap::Line::visited).visited;
    // Equal requests are split as one with all their tiles would be.
    const RequestTiles all{std::llround(tiles), std::max<std::int64_t>(longest, 1)};
    pieces = splits::finestSplits<std::int64_t>(all.blocks, s.splitBlocks, s.splits);
    if (s.splitFill == 0) return;
    const double target =
        std::max(std::floor(gpu.processors * s.resident * (s.splitFill / 100.0) / heads), 1.0);
    pieces = facts.batch == 1 ? std::clamp(std::floor(target / tiles), 1.0, pieces)
                              : kvSplitsOf({&all, 1}, s.splitBlocks, s.splits, target)[0];
  }

  [[nodiscard]] double count() const { return heads * tiles * pieces; }

  double heads, tiles, pieces;
  double longest; ///< blocks of a tile
};

bool isUneven(const Problem& problem) { return problem.triangular || problem.sparse; }

/// Rounds at an item's end that hold nothing for a band, in the mean over its bands.
double idleRounds(const AttentionFacts& facts, double firstRow, double blocks) {
  const Schedule& s = facts.schedule;
  if (s.family != Family::Hopper || facts.problem.gradient || !facts.tiles.startsAtFirstKey ||
      (s.bands() <= 2 && s.blockN > s.blockM - s.bandRows))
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

/// Cycles for an item in each line of tiles.
std::vector<double> costsOf(const AttentionFacts& facts, const Items& items, const Pace& pace) {
  std::vector<double> costs;
  for (const TileMap::Line& line : facts.tiles.lines) {
    const double blocks = std::max(std::ceil(line.visited / items.pieces), 1.0);
    const double firstRow = 1.0 * costs.size() * facts.tiles.step * facts.schedule.blockM;
    const double idle = idleRounds(facts, firstRow, blocks);
    const double masked = std::max(line.masked / items.pieces - idle, 0.0);
    costs.push_back(pace.item + facts.problem.summedHeads *
                                    ((blocks - idle) * pace.block + masked * pace.masked));
  }
  return costs;
}

/// Of all `heads`, those that WorkOrder puts in one group, whose keys and values fit in the L2.
double headsInGroup(const AttentionFacts& facts, double heads, const Gpu& gpu) {
  const Problem& problem = facts.problem;
  if (problem.cached) return heads;
  const auto [first, second] = streamedBytes(problem, facts.schedule);
  const double each = std::max(1.0 * facts.columns * (first + second), 1.0);
  double fitting = std::max(std::floor(std::ldexp(gpu.l2MiB, 20) / 3 / each), 1.0);
  if (fusedGradients(facts.schedule.loop) > 0 || problem.summedHeads > 1)
    fitting = std::max(fitting, std::ceil(2.0 * gpu.processors / facts.tiles.lines.size()));
  const double sharing = problem.summedHeads > 1 ? 1 : problem.group;
  const double streams = std::ceil(heads / sharing);
  return std::ceil(streams / std::ceil(streams / fitting)) * sharing;
}

/// When `workers` finish `copies` of each cost: `together` at a time, and those longest first. Each
/// claims an item `ahead` of the end of its last. All but the last waves spread evenly.
double finishOf(std::vector<double> costs, double copies, double together, int workers,
                double ahead) {
  constexpr int kLastWaves = 12;
  const double most = kLastWaves * workers;
  std::ranges::sort(costs);
  std::vector<double> last; // from the end backward
  for (int group = 0; group * together < copies && last.size() < most; ++group)
    for (const double cost : costs) {
      const double count = std::min({together, copies - group * together, most - last.size()});
      last.insert(last.end(), static_cast<std::size_t>(std::ceil(count)), cost);
    }
  const double earlier =
      copies * std::reduce(costs.begin(), costs.end()) - std::reduce(last.begin(), last.end());

  using Claim = std::tuple<double, std::size_t, double>; // its time, its turn, and the item's start
  std::priority_queue claims{std::greater<>(), std::vector<Claim>(workers)};
  double finish = 0;
  for (std::size_t turn = 1; turn <= last.size(); ++turn) {
    const double start = std::get<2>(claims.top()), end = start + last[last.size() - turn];
    claims.pop();
    claims.emplace(std::max(start, end - ahead), turn, end);
    finish = std::max(finish, end);
  }
  return std::max(finish + earlier / workers, costs.back());
}

/// Seconds for the kernels that list an attention's work, prepare its values or finish its results.
double helpersOf(const AttentionFacts& facts, const Items& items, double streamed, const Gpu& gpu) {
  const Problem& problem = facts.problem;
  const Schedule& s = facts.schedule;
  double seconds = 0, bytes = 0;
  if (problem.ragged || (s.splits > 1 && (facts.batch > 1 || s.splitFill == 0))) seconds += kDeal;
  if (items.pieces > 1) {
    seconds += kPassStart + kMergedPiece * items.pieces;
    bytes +=
        kMergedOutput * items.pieces * facts.batch * facts.heads * facts.rows * problem.valueSize;
  }
  if (problem.byteValues) {
    seconds += kPassStart;
    bytes += 2 * streamed * problem.valueSize;
  }
  if (fusedGradients(s.loop) > 1) bytes += kClearedSum * streamed * problem.keySize;
  return seconds + bytes / (gpu.gigabytesPerSecond * 1e9);
}

} // namespace

double predictCycles(const AttentionFacts& facts, const Gpu& gpu) {
  const Items items(facts, gpu);
  const Schedule& s = facts.schedule;
  const int workers = gpu.processors * s.resident;
  const Pace pace = paceOf(facts, items.count(), gpu);
  const std::vector<double> costs = costsOf(facts, items, pace);
  const double mean = std::reduce(costs.begin(), costs.end()) / costs.size();
  // Small blocks drift apart, so they come in no waves.
  if (streamsCache(facts.problem, s))
    return std::max(std::ceil(items.count() / gpu.processors) / s.resident, 1.0) * mean;
  if (!isUneven(facts.problem)) return std::ceil(items.count() / workers) * mean;
  const double ahead = s.family == Family::Hopper ? s.stages * pace.block : 0;
  const double copies = items.count() / costs.size();
  return finishOf(costs, copies, headsInGroup(facts, copies, gpu), workers, ahead);
}

double predictSeconds(const AttentionFacts& facts, const Gpu& gpu) {
  const Problem& problem = facts.problem;
  const Schedule& s = facts.schedule;
  const Items items(facts, gpu);
  const double bandwidth = gpu.gigabytesPerSecond * 1e9;
  const double streamed =
      1.0 * facts.batch * facts.heads * problem.summedHeads / problem.group * facts.columns;
  const double helpers = helpersOf(facts, items, streamed, gpu);
  const double busy = facts.cycles / (gpu.megahertz * 1e6);
  const double memory =
      (facts.bytes + (fusedGradients(s.loop) > 1 ? kAddedSum * streamed * problem.keySize : 0)) /
      bandwidth;
  if (streamsCache(problem, s))
    return helpers + kThinWave * std::ceil(items.count() / gpu.processors / s.resident) +
           overlapped(busy, memory / kPagesShare, kThinSharpness);

  const double arithmetic = facts.flops / (peakTeraflops(problem, gpu) * 1e12);
  const double sag = gpu.family != Family::Hopper ? 0 : problem.gradient ? kGradientSag : kSag;
  const double exposed = kExposed * std::min<double>(items.count(), gpu.processors) *
                         (s.blockM + 1.0 * s.blockN / problem.group) *
                         (problem.keySize * (problem.byteKeys ? 1 : 2) + 2 * problem.valueSize);
  const bool counts = isUneven(problem) && items.count() > gpu.processors;
  return helpers + kAttentionStart + (counts ? kCounterSetup : 0) + exposed / bandwidth +
         overlapped(std::max(busy + sag * arithmetic, arithmetic), memory, kSharpness);
}

double predictPass(const Traffic& traffic, const Gpu& gpu) {
  return kPassStart + traffic.bytes / (kRowsShare * gpu.gigabytesPerSecond * 1e9) +
         kLookup * traffic.lookups / (gpu.processors * 1e6 * gpu.megahertz);
}

} // namespace attnc
