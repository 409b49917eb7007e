// The cost model's rates hold the sag of a busy GPU's clock, and leave out what it can't know from
// hints. The constants here are fitted together with those of Prediction.cpp.
#include "compiler/cost/Pace.h"

#include "compiler/cost/CostModel.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace attnc {
namespace {

/// Cycles of the L2 cache, while all SMs load, for each line of 128 bytes that a row of a block
/// touches. Rows that start within a sector take longer, and so do gathered ones.
double loadCycles(const AttentionFacts& facts, double items, const Gpu& gpu) {
  constexpr double kLine = 2, kUnaligned = 1.7, kGathered = 2.1;
  constexpr int kLineBytes = 128, kSectorBytes = 32;
  const auto linesOf = [](int bytes) {
    const double boxes = std::ceil(1.0 * bytes / kLineBytes);
    return (boxes + (bytes - boxes * std::gcd(bytes, kLineBytes)) / kLineBytes) *
           (bytes % kSectorBytes != 0 ? kUnaligned : 1);
  };
  const Problem& problem = facts.problem;
  const auto [first, second] = streamedBytes(problem, facts.schedule);
  return kLine * (problem.cached ? kGathered : 1) * facts.schedule.blockN *
         (linesOf(first) + linesOf(second)) * std::min(items / gpu.processors, 1.0);
}

Pace forwardPace(const AttentionFacts& facts, const Gpu& gpu) {
  // Factors on the cost model's block: usually, and again with a relay and with e4m3.
  constexpr double kBlock = 0.684, kRelay = 0.495, kNarrow = 1.49;
  // Cycles of a round's barriers, and of masking a score against one bound and against more.
  constexpr double kRound = 120, kCut = 0.026, kCutTwice = 0.048;
  // Softmaxes for each op on a score, and for widening and scaling an integer one.
  constexpr double kScoreOp = 0.22, kIntegerScore = 1.03;
  // A factor on the cost model's item, and cycles for each column of a band's output and reserve.
  constexpr double kItem = 1.17, kOutput = 2.8, kReserve = 2.7;
  // Rows that see nothing in their first block on the diagonal do a later one twice.
  constexpr double kRedone = 0.32;

  const Schedule& s = facts.schedule;
  Problem problem = facts.problem;
  const double scoring = problem.byteKeys && !problem.floatKeys ? kIntegerScore
                         : problem.scoreCost > 1
                             ? problem.scoreCost - 1 + kScoreOp * (facts.scoreOps - 1)
                             : 0;
  problem.scoreCost = 1 + scoring * 2 / std::max(s.instances(), 2); // more consumers hide more
  const Rates rates = ratesOf(problem, s, gpu);
  const bool descends = !facts.tiles.startsAtFirstKey;
  const double factor =
      kBlock * (s.loop == Loop::SharedP ? kRelay : 1) * (problem.byteValues ? kNarrow : 1);
  Pace pace{.block = factor * rates.block + kRound,
            .masked = (descends ? kCutTwice : kCut) * s.blockM * s.blockN,
            .item = kItem * rates.item + s.instances() * problem.valueSize *
                                             (kOutput + (problem.byteValues ? kReserve : 0))};
  if (descends && problem.triangular)
    pace.item += kRedone * pace.block * std::max(s.blockM / s.blockN - 1, 0);
  return pace;
}

/// Shared memory and the work on the scores take turns.
Pace gradientPace(const AttentionFacts& facts) {
  // Cycles of a band: for each 128 bytes that its products read, for 32 terms of a crossed product,
  // and for each score and each op on it.
  constexpr double kGradientRead = 1.12, kGradientCrossed = 1.7;
  constexpr double kGradientScore = 0.0013, kGradientOp = 0.012;
  // Bands' worth that a lone one takes, and the factor with an adder.
  constexpr double kGradientAlone = 1.32, kGradientAdder = 0.927;
  // With a relay: the factor on its one band, and the cycles in which the follower waits.
  constexpr double kGradientRelay = 0.809, kGradientRelayWait = 590;
  // Cycles of a round's barriers, and of masking a block.
  constexpr double kGradientRound = 7.5, kGradientCut = 720;
  // Cycles of an item: always, for each column of its output, and with one buffer for its rows.
  constexpr double kGradientItem = 480, kGradientOutput = 0.49, kGradientWait = 3100;

  const Problem& problem = facts.problem;
  const Schedule& s = facts.schedule;
  const double depth = paddedKeySize(problem, s) + paddedDpSize(problem);
  const double width =
      paddedValueSize(problem, s) + (fusedGradients(s.loop) > 0 ? paddedDpSize(problem) : 0);
  const double crossed =
      fusedGradients(s.loop) > 1 ? s.blockN * paddedKeySize(problem, s) / 32.0 : 0;
  const double band =
      kGradientRead * (s.blockN * (depth + width) + s.bandRows * depth) / 64 +
      kGradientCrossed * crossed +
      s.bandRows * s.blockN * (kGradientScore * problem.scoreCost + kGradientOp * facts.scoreOps);
  const double round = s.loop == Loop::DkDvSplit
                           ? kGradientRelay * band + kGradientRelayWait
                           : std::max<double>(s.instances(), kGradientAlone) * band;
  return {.block =
              (round + kGradientRound) * (s.loop == Loop::DkDvDqWarpgroup ? kGradientAdder : 1),
          .masked = kGradientCut,
          .item = kGradientItem + kGradientOutput * width +
                  (s.queryBuffers == 1 ? kGradientWait * s.blockM / 128 : 0)};
}

/// A block waits for its own loads, or for its share of the SM to widen codes.
Pace thinPace(const AttentionFacts& facts, double items, const Gpu& gpu) {
  // A factor on the cost model's latency, and cycles of an SM to widen a code and to convert one.
  constexpr double kWaited = 0.736, kWidened = 0.054, kConverted = 0.077;

  const Problem& problem = facts.problem;
  const Schedule& s = facts.schedule;
  const double sharing = std::min<double>(std::ceil(items / gpu.processors), s.resident);
  const double each = convertsCodes(problem, s) ? kConverted : problem.dequantized ? kWidened : 0;
  return {.block = overlapped(kWaited * ratesOf(problem, s, gpu).block,
                              each * sharing * s.bands() * s.blockN *
                                  (problem.keySize + problem.valueSize))};
}

} // namespace

std::pair<int, int> streamedBytes(const Problem& problem, const Schedule& schedule) {
  const int values = readsKeysOnce(problem, schedule) ? 0 : problem.valueSize;
  return {problem.keySize * (problem.byteKeys ? 1 : 2),
          std::max(values, problem.dpSize) * (problem.byteValues ? 1 : 2)};
}

Pace paceOf(const AttentionFacts& facts, double items, const Gpu& gpu) {
  const Schedule& s = facts.schedule;
  if (streamsCache(facts.problem, s)) return thinPace(facts, items, gpu);
  if (s.family == Family::Ampere) {
    const Rates rates = ratesOf(facts.problem, s, gpu);
    return {.block = rates.block, .item = rates.item};
  }
  Pace pace = facts.problem.gradient ? gradientPace(facts) : forwardPace(facts, gpu);
  pace.block = overlapped(pace.block, loadCycles(facts, items, gpu));
  return pace;
}

} // namespace attnc
