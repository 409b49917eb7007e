// The cycles of a main-loop iteration and of a work item, and from those the cycles of a launch
// whose sizes are only hinted at. Of candidates that cost the same the first wins, so a field that
// makes no difference must stay out of the arithmetic.
#include "compiler/cost/CostModel.h"

#include "compiler/choose/AmpereSpec.h"
#include "compiler/choose/HopperSpec.h"

#include <algorithm>
#include <cmath>

namespace attnc {
namespace {

// Of one SM.
constexpr double kSharedBytesPerCycle = 128;
constexpr double kExponentialsPerCycle = 16;
constexpr int kWarpSchedulers = 4;

double multiplyAddsPerCycle(const Gpu& gpu) {
  return gpu.teraflops * 1e6 / 2 / gpu.processors / gpu.megahertz;
}

/// Cycles of each of an SM's units, at its peak, for one band and one block of keys.
struct Work {
  Work(const Problem& problem, const Schedule& s, const Gpu& gpu)
      : keySize(paddedKeySize(problem, s) * (problem.byteKeys ? 0.5 : 1) +
                paddedDpSize(problem, s)),
        valueSize((paddedValueSize(problem, s) * (problem.byteValues ? 0.5 : 1) +
                   (fusedGradients(s.loop) > 0 ? paddedDpSize(problem, s) : 0)) /
                  s.columnSplits),
        keys(s.splitsWeights() ? s.blockN / 2 : s.blockN),
        gemms(s.bandRows * (keys * keySize + s.blockN * valueSize) / multiplyAddsPerCycle(gpu)),
        fills(2 * (keys * keySize + s.blockN * valueSize) / kSharedBytesPerCycle),
        reads(fills +
              (s.queryInRegisters != 0 ? 0 : 2 * s.bandRows * keySize / kSharedBytesPerCycle)),
        softmax(problem.scoreCost * s.bandRows * keys / kExponentialsPerCycle) {
    // Three products for one, of twice the bytes, which are read and written once more to be split.
    if (problem.floats) gemms *= 3, fills *= 6, reads *= 2;
  }

  double keySize, valueSize; ///< the first GEMM's depth and the second's width, in pairs of bytes
  int keys;                  ///< of a block, whose scores one instance works out
  double gemms, fills, reads, softmax;
};

Cycles forwardCycles(const Problem& problem, const Work& work, const Schedule& s,
                     const Constants& constants) {
  const auto& k = constants.forward;
  const double gemms = work.gemms + k.reads * work.reads, both = work.keySize + work.valueSize;
  // On its own, a warpgroup waits for its GEMMs. A trailing part of the second runs under its
  // softmax instead, but interrupts it.
  double chain = gemms + k.chainSoftmax * work.softmax + k.chainLatency;
  if (s.parts > 1)
    chain += k.partsSoftmax * work.softmax - k.partsHidden * work.gemms * work.valueSize / both;
  if (s.loop == Loop::SharedP) { // nothing overlaps, and the other warpgroup's GEMM comes on top
    chain += work.gemms * work.valueSize / both;
    return {s.stages < 2 ? k.sharedOneStage * chain : chain, k.sharedItem};
  }
  const double units = s.instances() * (overlapped(gemms, k.softmax * work.softmax) + k.pingPong);
  double iteration = overlapped(units, chain) + k.fills * work.fills + k.ringWait / (s.slots() - 1);
  // A short block's overheads hide only under a costly score.
  const bool isShort = s.blockN < 64 && problem.scoreCost < 2 && !problem.weighted;
  if (!problem.gathered)
    iteration *= (s.instances() == 1 ? k.oneConsumer : 1) * (isShort ? k.shortBlock : 1);

  const double stored = s.storeColumns == 0
                            ? k.storedColumn
                            : k.storedBox / std::clamp<double>(work.valueSize, 1, s.storeColumns);
  const bool waitsForQuery = s.queryInRegisters == 0 && s.queryBuffers == 1;
  return {s.stages < 2 ? k.oneStage * iteration : iteration,
          k.item + s.instances() * work.valueSize * stored + (waitsForQuery ? k.queryWait : 0)};
}

/// Two warpgroups share one band's GEMMs.
Cycles splitCycles(const Work& work, const Schedule& s, const Constants& constants) {
  const auto& k = constants.split;
  return {k.gemms * work.gemms + k.softmax * work.softmax + k.wait + k.spareSlot * s.spareSlot,
          k.item + (s.storeColumns == 0 ? k.storedColumn : k.boxedColumn) * work.valueSize +
              (s.queryBuffers == 1 ? k.keyWait : 0)};
}

/// Shared memory is the limit: the first GEMMs read both operands there, the LSE and delta pass
/// through it, and so does dS on its way to dQ.
Cycles backwardCycles(const Problem& problem, const Work& work, const Schedule& s,
                      const Constants& constants) {
  const auto& k = constants.backward;
  const double dq = fusedGradients(s.loop) > 1 ? s.blockN * paddedKeySize(problem, s) / 32.0 : 0;
  const double gemms = work.gemms + dq;
  const double reads = work.reads + k.statistics * s.blockN + k.dqReads * dq;
  const double busy =
      std::max(s.instances() * overlapped(gemms, reads), gemms + k.chainSoftmax * work.softmax);
  // The LSE and delta take registers in proportion to a part, and those of 128 rows don't fit.
  const int part = s.blockN / s.parts;
  const bool spills =
      hopperSpec().tileRegisters(problem, s) + part / 2 > (problem.gathered ? 208 : 224);
  const double relief = s.loop != Loop::DkDvDqWarpgroup ? 1
                        : problem.biased                ? k.dqBiased
                        : s.parts == 1                  ? k.dqOnePart
                                                        : k.dqTwoParts;
  const double iteration = (busy + k.barriers + k.part * s.parts) * relief *
                           (spills ? k.spills : 1) * (s.blockN < 64 ? k.shortBlock : 1) *
                           (s.stages < 2 ? k.oneStage : 1) * (1 + k.spareSlot * s.spareSlot);
  const double stored = s.storeColumns == 0 ? k.storedColumn : k.storedBox / s.storeColumns;
  return {iteration, k.item + stored * work.valueSize + (s.queryBuffers == 1 ? k.keyWait : 0)};
}

Cycles ampereCycles(const Problem& problem, const Work& work, const Schedule& s, const Gpu& gpu,
                    const Constants& constants) {
  const auto& k = constants.ampere;
  // It takes two warps on each scheduler to keep it busy.
  const double warps = s.instances() * s.resident;
  const double busy = std::max(warps, kWarpSchedulers + warps / 2);
  // Of one warp: the weights that it passes on, and its part of dQ, which the CTA adds up.
  const double passed = exchangedTiles(s) * s.bandRows * s.blockN / 32.0;
  const double sums = s.loop == Loop::DkDvDq ? s.blockN * roundUp(problem.keySize, 16) : 0;
  const double dq = sums * s.blockM / s.instances() / multiplyAddsPerCycle(gpu);
  const double gemms = busy * (work.gemms + k.dq * dq + k.reads * (work.reads + passed)) +
                       s.resident * (k.fills * work.fills + k.dqSum * sums);
  const double rescaling =
      s.lazyMaximum != 0 ? 0 : s.bandRows * (s.blockN + work.valueSize) / k.rescaled;
  const double softmax =
      busy * (k.softmax * (sums > 0 ? k.dqSoftmax : 1) * work.softmax + rescaling);
  return {gemms + (softmax + k.barriers) / std::pow(s.resident, k.drift),
          k.item + warps * s.bandRows * (work.keySize + work.valueSize) / k.moved};
}

/// A CTA waits for its loads, as far as none are in flight ahead, and then for its arithmetic.
Cycles memoryBoundCycles(const Problem& problem, const Work& work, const Schedule& s,
                         const Constants& constants) {
  const auto& k = constants.memoryBound;
  const int streams = readsKeysOnce(problem, s) ? 1 : 2;
  // A warp holds up to 32 rows of codes, and 4 KiB.
  const double held = s.instances() * std::min(32.0, 4096 / work.keySize) / s.blockN;
  const double ahead = convertsCodes(problem, s)
                           ? (held < 1 ? k.partlyAhead : 1)
                           : (lockstepSlots(s, streams, false) - 1.0) / streams;
  const double chain =
      k.barriers + (problem.dequantized ? k.codedGemms : k.gemms) * (work.gemms + work.reads);
  return {k.latency / ahead + chain, 0};
}

/// Cycles of one SM for each key of a memory-bound problem. The memory sets a floor, which takes
/// enough bytes in flight to reach, and enough CTAs that none has to wait for its own arithmetic.
double cyclesPerKey(const Problem& problem, double iteration, const Schedule& s, const Gpu& gpu,
                    const Constants& constants) {
  const auto& k = constants.memoryBound;
  const double bytes = (problem.dequantized ? 1
                        : problem.floats    ? 4
                                            : 2) *
                       (problem.keySize + (readsKeysOnce(problem, s) ? 0 : problem.valueSize));
  const double memory = bytes / (1e3 * gpu.gigabytesPerSecond / gpu.processors / gpu.megahertz);
  // A warp that has no queries is idle, unless it converts codes.
  const std::int64_t queries = problem.queries * (s.packedHeads != 0 ? problem.group : 1);
  const std::int64_t busy =
      convertsCodes(problem, s)
          ? s.instances()
          : std::min<std::int64_t>(s.bands(), (queries + s.bandRows - 1) / s.bandRows) *
                s.columnSplits;
  // Each further CTA is one more KV split to start and to merge.
  const double crowding =
      (1 + k.resident * s.resident) * (s.resident * busy < kWarpSchedulers ? k.fewWarps : 1);
  return overlapped(memory, iteration / (s.resident * s.blockN)) * crowding;
}

/// Cycles of one SM for each query and key, in the work that dK's kernel leaves to others.
double unfusedCycles(const Problem& problem, const Schedule& s, const Gpu& gpu,
                     const Constants& constants) {
  const auto& k = constants.unfused;
  const int fused = fusedGradients(s.loop);
  const double both = problem.keySize + problem.dpSize;
  const double depth =
      (fused < 1 && problem.fusable > 0 ? both : 0) +
      (fused < 2 && problem.fusable > 1 ? (problem.addsTerms ? 0 : both) + problem.keySize : 0);
  const auto rows = static_cast<double>(std::max<std::int64_t>(problem.queries, 1));
  return (problem.triangular ? 0.5 : 1) * (problem.floats ? 3 : 1) *
             (s.family == Family::Hopper ? k.hopper : k.ampere) * depth /
             multiplyAddsPerCycle(gpu) +
         (fused > 1
              ? k.dqSum * (problem.summedHeads > 1 ? k.dqSumOfGroup : 1) * problem.keySize / rows
              : 0);
}

} // namespace

double peakTeraflops(const Problem& problem, const Gpu& gpu) {
  const double bytes =
      (problem.byteKeys ? problem.keySize : 0) + (problem.byteValues ? problem.valueSize : 0);
  if (problem.floats) return gpu.teraflops / 3.0;
  return gpu.teraflops / (1 - bytes / 2 / (problem.keySize + problem.valueSize));
}

double overlapped(double a, double b, double sharpness) {
  return std::pow(std::pow(a, sharpness) + std::pow(b, sharpness), 1 / sharpness);
}

Cycles cyclesOf(const Problem& problem, const Schedule& s, const Gpu& gpu,
                const Constants& constants) {
  const Work work(problem, s, gpu);
  if (streamsCache(problem, s)) return memoryBoundCycles(problem, work, s, constants);
  if (s.family == Family::Ampere) return ampereCycles(problem, work, s, gpu, constants);
  if (s.loop == Loop::DkDvSplit) return splitCycles(work, s, constants);
  return (problem.gradient ? backwardCycles : forwardCycles)(problem, work, s, constants);
}

double estimateCycles(const Problem& problem, const Schedule& s, const Gpu& gpu,
                      const Constants& constants) {
  auto [iteration, item] = cyclesOf(problem, s, gpu, constants);
  const std::int64_t batches = problem.ragged ? problem.heads : 1;
  const auto splits = static_cast<double>(
      headSplitRule(problem, s, gpu)
          .splitsFor<std::int64_t>({batches, problem.heads / std::max<std::int64_t>(batches, 1),
                                    batches * problem.queries, batches * problem.keys}));
  iteration *= problem.summedHeads / splits;
  const double group = s.packedHeads != 0 ? problem.group : 1;
  const auto queries = group * static_cast<double>(std::max<std::int64_t>(problem.queries, 1));
  const auto keys = static_cast<double>(std::max<std::int64_t>(problem.keys, 1));
  const double items =
      splits * static_cast<double>(problem.heads) / group * std::ceil(queries / s.blockM);
  if (streamsCache(problem, s))
    return items * keys * cyclesPerKey(problem, iteration, s, gpu, constants) / gpu.processors;
  const double longest = std::ceil(keys / s.blockN);
  // Of the blocks on the diagonal, Hopper's bands skip some that only other bands see.
  const double diagonal = std::ceil(1.0 * s.blockM / s.blockN);
  const double skipped = s.family == Family::Hopper && s.bands() > 2 ? (diagonal - 1) / 4 : 0;
  const double mean =
      problem.triangular ? std::min(longest, (longest + diagonal) / 2 - skipped) : longest;
  if (s.splits > 1) return items * (longest * iteration + item) / (gpu.processors * s.resident);
  // The last wave is half empty on average; hints don't pin the sizes closely enough to say more.
  const double waves = items / (gpu.processors * s.resident) + 0.5;
  const double others = static_cast<double>(problem.heads) * problem.summedHeads * queries * keys *
                        unfusedCycles(problem, s, gpu, constants) / gpu.processors;
  // Their kernels have about as many items, whose ends only Hopper hides.
  if (s.family == Family::Ampere) item *= 1 + problem.fusable - fusedGradients(s.loop);
  // Few items would leave SMs idle in the other gradients' kernels too.
  const double idle = std::max(waves, 1.0) / std::max(waves - 0.5, 1e-3);
  return idle * others + std::max(waves * (mean * iteration + item), longest * iteration + item);
}

} // namespace attnc
