// cyclesOf gives an iteration and a work item. What needs exact sizes comes on top here: the tiles
// that the mask cuts, the order of the items, the memory, the clock's sag and the helper kernels.
#include "compiler/cost/Prediction.h"

#include "compiler/KvSplits.h"
#include "compiler/cost/CostModel.h"
#include "compiler/cost/WorkItems.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace attnc {
namespace {

constexpr int kLineBytes = 128, kSectorBytes = 32;
constexpr double kMicrosecond = 1e-6;

/// The factor that cyclesOf leaves open.
double scaleOf(const AttentionFacts& facts, const Constants& constants) {
  const auto& k = constants.scale;
  const Problem& problem = facts.problem;
  const Schedule& s = facts.schedule;
  if (s.family == Family::Ampere) return streamsCache(problem, s) ? k.memoryBound : k.ampere;
  const double ops = std::max(facts.scoreOps - 1, 0) * 64.0 / problem.keySize;
  if (problem.gradient)
    return k.backward * (problem.biased ? k.biased : 1) * (1 + k.backwardOp * ops);
  if (s.loop == Loop::SharedP) return k.sharedP;
  if (problem.byteKeys) return k.forward * (problem.floatKeys ? k.fp8 : k.int8);
  return k.forward * (1 + k.forwardOp * ops);
}

/// Cycles in which the L2 cache gives an SM one block.
double loadCycles(const AttentionFacts& facts, const WorkItems& items, const Gpu& gpu,
                  const Constants& constants) {
  const auto& k = constants.memory;
  const auto linesOf = [&](int bytes) {
    const double boxes = std::ceil(1.0 * bytes / kLineBytes);
    return (boxes + (bytes - boxes * std::gcd(bytes, kLineBytes)) / kLineBytes) *
           (bytes % kSectorBytes != 0 ? k.unaligned : 1);
  };
  const auto [first, second] = streamedBytes(facts.problem, facts.schedule);
  return k.line * (facts.problem.gathered ? k.gathered : 1) * facts.schedule.blockN *
         (linesOf(first) + linesOf(second)) * std::min(items.count() / gpu.processors, 1.0);
}

/// Cycles in which an SM decodes one block of a quantized cache for each CTA that it holds.
double codeCycles(const AttentionFacts& facts, const WorkItems& items, const Gpu& gpu,
                  const Constants& constants) {
  const auto& k = constants.memory;
  const Problem& problem = facts.problem;
  const Schedule& s = facts.schedule;
  if (!problem.dequantized) return 0;
  const double ctas = std::min<double>(std::ceil(items.count() / gpu.processors), s.resident);
  return (convertsCodes(problem, s) ? k.convertedCode : k.widenedCode) * ctas * s.bands() *
         s.blockN * (problem.keySize + problem.valueSize);
}

ItemCosts costsOf(const AttentionFacts& facts, const WorkItems& items, const Gpu& gpu,
                  const Constants& constants) {
  const Problem& problem = facts.problem;
  const Schedule& s = facts.schedule;
  const Cycles cycles = cyclesOf(problem, s, gpu, constants);
  const double scale = scaleOf(facts, constants);
  ItemCosts costs{.iteration = scale * cycles.iteration, .item = scale * cycles.item};
  if (streamsCache(problem, s))
    costs.iteration = overlapped(costs.iteration, codeCycles(facts, items, gpu, constants));
  if (s.family == Family::Ampere) return costs;
  if (problem.dequantized) // the producer's instructions take the consumers' turns
    costs.iteration += constants.memory.convertedCode * s.blockN *
                       (problem.keySize + (readsKeysOnce(problem, s) ? 0 : problem.valueSize));

  const auto& k = constants.mask;
  const bool descends = !problem.gradient && !facts.tiles.startsAtFirstKey;
  costs.masked = (problem.gradient ? k.backward
                  : descends       ? k.twoBounds
                                   : k.oneBound) *
                 s.blockM * s.blockN;
  if (descends && problem.triangular)
    costs.item += k.redone * costs.iteration * std::max(s.blockM / s.blockN - 1, 0);
  costs.iteration = overlapped(costs.iteration, loadCycles(facts, items, gpu, constants));
  return costs;
}

/// Rows of the tensors that the main loop goes over.
double streamedRows(const AttentionFacts& facts) {
  const Problem& problem = facts.problem;
  return 1.0 * facts.batch * facts.heads * problem.summedHeads / problem.group * facts.columns;
}

/// For the kernels that list an attention's work, prepare its values or finish its results.
double helperSeconds(const AttentionFacts& facts, const WorkItems& items, const Gpu& gpu,
                     const Constants& constants) {
  const auto& k = constants.launch;
  const Problem& problem = facts.problem;
  const Schedule& s = facts.schedule;
  double microseconds = 0, bytes = 0;
  if (s.splits > 1 ? facts.batch > kPlannedBatches : problem.ragged) microseconds += k.workList;
  if (items.splits > 1) {
    microseconds += k.helper + k.mergedSplit * items.splits;
    bytes += constants.memory.mergedOutput * items.splits * facts.batch * facts.heads * facts.rows *
             problem.valueSize;
  }
  if (problem.byteValues && !problem.cached) {
    microseconds += k.helper;
    bytes += 2 * streamedRows(facts) * problem.valueSize;
  }
  if (fusedGradients(s.loop) > 1)
    bytes += constants.memory.clearedSum * streamedRows(facts) * problem.keySize;
  return microseconds * kMicrosecond + bytes / (gpu.gigabytesPerSecond * 1e9);
}

/// Needs `facts.cycles`.
double attentionSeconds(const AttentionFacts& facts, const WorkItems& items, const Gpu& gpu,
                        const Constants& constants) {
  const auto& k = constants.memory;
  const auto& launch = constants.launch;
  const Problem& problem = facts.problem;
  const Schedule& s = facts.schedule;
  const double bandwidth = gpu.gigabytesPerSecond * 1e9;
  const double busy = facts.cycles / (gpu.megahertz * 1e6);
  const double sums = fusedGradients(s.loop) > 1 ? streamedRows(facts) * problem.keySize : 0;
  const double memory = (facts.bytes + k.addedSum * sums) / bandwidth;
  if (streamsCache(problem, s))
    return launch.wave * kMicrosecond * std::ceil(items.count() / gpu.processors / s.resident) +
           overlapped(busy, memory / k.pagesShare, k.decodingSharpness);

  const double arithmetic = facts.flops / (peakTeraflops(problem, gpu) * 1e12);
  const double sag = gpu.family != Family::Hopper ? 0
                     : problem.gradient           ? constants.sag.backward
                                                  : constants.sag.forward;
  const double exposed = k.exposed * std::min<double>(items.count(), gpu.processors) *
                         (s.blockM + 1.0 * s.blockN / problem.group) *
                         (problem.keySize * (problem.byteKeys ? 1 : 2) + 2 * problem.valueSize);
  const bool counts = isUneven(problem) && items.count() > gpu.processors;
  return (launch.attention + (counts ? launch.counter : 0)) * kMicrosecond + exposed / bandwidth +
         overlapped(std::max(busy + sag * arithmetic, arithmetic), memory, k.sharpness);
}

double rowKernelSeconds(const Traffic& traffic, const Gpu& gpu, const Constants& constants) {
  return constants.launch.helper * kMicrosecond +
         traffic.bytes / (constants.memory.rowsShare * gpu.gigabytesPerSecond * 1e9) +
         constants.launch.lookup * traffic.lookups / (gpu.processors * 1e6 * gpu.megahertz);
}

} // namespace

void predictTime(Explanation& explanation, const Gpu& gpu, const Constants& constants) {
  explanation.seconds = 0;
  for (AttentionFacts& facts : explanation.attentions) {
    const WorkItems items(facts, gpu);
    facts.cycles = finishOf(facts, items, costsOf(facts, items, gpu, constants), gpu);
    facts.seconds = helperSeconds(facts, items, gpu, constants) +
                    attentionSeconds(facts, items, gpu, constants);
    explanation.seconds += facts.seconds;
  }
  for (const Traffic& traffic : explanation.rowKernels)
    explanation.seconds += rowKernelSeconds(traffic, gpu, constants);
}

} // namespace attnc
