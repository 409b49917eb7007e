// Cycles for a launch: the time of a block of keys, times the blocks that the busiest SM takes.
// The bare constants are fitted to timings of schedules on an H200 and an H100.
#include "compiler/cost/CostModel.h"

#include "compiler/choose/AmpereSpec.h"
#include "compiler/choose/HopperSpec.h"

#include <algorithm>
#include <cmath>

namespace attnc {
namespace {

constexpr double kSharedBytesPerCycle = 128;
constexpr double kExponentialsPerCycle = 16;

/// Cycles of each of an SM's units for one band and one block of keys.
struct Work {
  Work(const Problem& problem, const Schedule& s, const Gpu& gpu)
      : keySize(paddedKeySize(problem, s) * (problem.byteKeys ? 0.5 : 1) + paddedDpSize(problem)),
        valueSize(paddedValueSize(problem, s) * (problem.byteValues ? 0.5 : 1) / s.columnSplits +
                  (fusedGradients(s.loop) > 0 ? paddedDpSize(problem) : 0)),
        products(s.bandRows * s.blockN * (keySize + valueSize) /
                 (gpu.teraflops * 1e6 / 2 / gpu.processors / gpu.megahertz)),
        fills(2 * s.blockN * (keySize + valueSize) / kSharedBytesPerCycle),
        reads(fills +
              (s.queryInRegisters != 0 ? 0 : 2 * s.bandRows * keySize / kSharedBytesPerCycle)),
        exponentials(problem.scoreCost * s.bandRows * s.blockN / kExponentialsPerCycle) {}

  double keySize, valueSize; ///< in pairs of bytes
  double products, fills, reads, exponentials;
};

Rates hopperRates(const Problem& problem, const Work& work, const Schedule& s) {
  const double products = work.products + 0.27 * work.reads;
  // Alone, a warpgroup waits for its products. A trailing part runs under its softmax instead,
  // but interrupts it.
  double alone = products + 1.57 * work.exponentials + 345;
  if (s.parts > 1)
    alone += 0.87 * work.exponentials -
             0.94 * work.products * work.valueSize / (work.keySize + work.valueSize);
  if (s.loop == Loop::SharedP) { // nothing overlaps, and the other warpgroup's product comes on top
    alone += work.products * work.valueSize / (work.keySize + work.valueSize);
    return {s.stages < 2 ? 2 * alone : alone, 5000};
  }
  const double units = s.instances() * (overlapped(products, 1.44 * work.exponentials) + 25);
  double block = overlapped(units, alone) + 0.08 * work.fills + 184.0 / (s.slots() - 1);
  // A lone consumer takes no turns. A short block's overheads hide only under a costly score.
  const bool isShort = s.blockN < 64 && problem.scoreCost < 2 && !problem.weighted;
  if (!problem.cached) block *= (s.instances() == 1 ? 0.85 : 1) * (isShort ? 1.1 : 1);

  const double stored =
      s.storeColumns == 0 ? 6 : 29 / std::clamp<double>(work.valueSize, 1, s.storeColumns);
  const bool waitsForQuery = s.queryInRegisters == 0 && s.queryBuffers == 1;
  return {s.stages < 2 ? 1.5 * block : block, // with one stage, every load's latency shows
          585 + s.instances() * work.valueSize * stored + (waitsForQuery ? 140 : 0)};
}

/// Shared memory sets a gradient's pace: its heads read both operands there, its values by column
/// pass through it, and so do the weights of a crossed product.
Rates inOrderRates(const Problem& problem, const Work& work, const Schedule& s) {
  if (s.loop == Loop::DkDvSplit) // two warpgroups share one band's products, and the follower waits
                                 // for weights
    return {0.66 * work.products + 1.4 * work.exponentials + 540 + 4 * s.spareSlot,
            500 + (s.storeColumns == 0 ? 3 : 4) * work.valueSize +
                (s.queryBuffers == 1 ? 1500 : 0)};
  const double crossed =
      fusedGradients(s.loop) > 1 ? s.blockN * paddedKeySize(problem, s) / 32.0 : 0;
  const double products = work.products + crossed,
               reads = work.reads + 3 * s.blockN + 2.5 * crossed;
  const double round =
      std::max(s.instances() * overlapped(products, reads), products + 3 * work.exponentials);
  // The values by column take registers in proportion to a part, and those of 128 keys don't fit.
  const int part = s.blockN / s.parts;
  const bool tight =
      hopperSpec().tileRegisters(problem, s) + part / 2 > (problem.cached ? 208 : 224);
  // Beside an adder, a bias spills registers.
  const double relief = s.loop != Loop::DkDvDqWarpgroup ? 1
                        : problem.biased                ? 1.13
                        : s.parts == 1                  ? 0.9
                                                        : 0.98;
  const double block = (round + 200 + 30 * s.parts) * relief * (tight ? 1.1 : 1) *
                       (s.blockN < 64 ? 1.2 : 1) * (s.stages < 2 ? 1.03 : 1) *
                       (1 + 0.002 * s.spareSlot);
  const double stored = s.storeColumns == 0 ? 6 : 400.0 / s.storeColumns;
  return {block, 1500 + stored * work.valueSize + (s.queryBuffers == 1 ? 2500 : 0)};
}

/// Cycles of one SM for each query and key, in the kernels that a gradient's partners then need.
double leftOver(const Problem& problem, const Schedule& s, const Gpu& gpu) {
  const double both = problem.keySize + problem.dpSize;
  const double depth =
      (fusedGradients(s.loop) < 1 && problem.fusable > 0 ? both : 0) +
      (fusedGradients(s.loop) < 2 && problem.fusable > 1 ? both + problem.keySize : 0);
  // A crossed product's sums are cleared, added to and collected, at the speed of memory.
  const double sums =
      fusedGradients(s.loop) > 1
          ? 0.55 * problem.keySize / static_cast<double>(std::max<std::int64_t>(problem.queries, 1))
          : 0;
  return (problem.triangular ? 0.5 : 1) * (s.family == Family::Hopper ? 1.25 : 2) * depth /
             (gpu.teraflops * 1e6 / 2 / gpu.processors / gpu.megahertz) +
         sums;
}

Rates ampereRates(const Work& work, const Schedule& s) {
  // It takes two warps on each of the four schedulers to keep them busy.
  const double warps = s.instances() * s.resident, busy = std::max(warps, 4 + warps / 2);
  const double products =
      busy * (work.products + 0.33 * work.reads) + 0.06 * s.resident * work.fills;
  const double rescaling = s.lazyMaximum != 0 ? 0 : s.bandRows * (s.blockN + work.valueSize) / 100;
  const double softmax = busy * (1.2 * work.exponentials + rescaling);
  // Blocks that share an SM drift apart and fill each other's gaps; the warps of one don't.
  return {products + (softmax + 445) / std::pow(s.resident, 0.67),
          3500 + warps * s.bandRows * (work.keySize + work.valueSize) / 32};
}

/// A block waits for its loads, as far as none are in flight ahead, and then for its arithmetic.
Rates thinRates(const Problem& problem, const Work& work, const Schedule& s) {
  constexpr double kLatency = 1500;
  const int streams = readsKeysOnce(problem, s) ? 1 : 2;
  // A warp prepares up to 32 rows of codes, and 4 KiB.
  const double prepared = s.instances() * std::min(32.0, 4096 / work.keySize) / s.blockN;
  const double ahead = convertsCodes(problem, s)
                           ? (prepared < 1 ? 0.25 : 1)
                           : (lockstepSlots(s, streams, false) - 1.0) / streams;
  const double alone = 600 + (problem.dequantized ? 12 : 4) * (work.products + work.reads);
  return {kLatency / ahead + alone, 0};
}

/// Cycles of one SM for each key of a thin problem. The memory sets a floor, which takes enough
/// bytes in flight to reach, and enough blocks on the SM that none has to wait for its own
/// arithmetic.
double thinCycles(const Problem& problem, Rates rates, const Schedule& s, const Gpu& gpu) {
  const double bytes = (problem.dequantized ? 1 : 2) *
                       (problem.keySize + (readsKeysOnce(problem, s) ? 0 : problem.valueSize));
  const double memory = bytes / (1e3 * gpu.gigabytesPerSecond / gpu.processors / gpu.megahertz);
  // A warp that has no queries is idle, unless it prepares codes.
  const std::int64_t queries = problem.queries * (s.packedHeads != 0 ? problem.group : 1);
  const std::int64_t busy =
      convertsCodes(problem, s)
          ? s.instances()
          : std::min<std::int64_t>(s.bands(), (queries + s.bandRows - 1) / s.bandRows) *
                s.columnSplits;
  // Each further block is one more piece to start and to merge, but an SM has four schedulers.
  const double crowding = (1 + 0.01 * s.resident) * (s.resident * busy < 4 ? 1.05 : 1);
  return overlapped(memory, rates.block / (s.resident * s.blockN)) * crowding;
}

} // namespace

double peakTeraflops(const Problem& problem, const Gpu& gpu) {
  const double narrow =
      (problem.byteKeys ? problem.keySize : 0) + (problem.byteValues ? problem.valueSize : 0);
  return gpu.teraflops / (1 - narrow / 2 / (problem.keySize + problem.valueSize));
}

double overlapped(double a, double b, double sharpness) {
  return std::pow(std::pow(a, sharpness) + std::pow(b, sharpness), 1 / sharpness);
}

Rates ratesOf(const Problem& problem, const Schedule& s, const Gpu& gpu) {
  const Work work(problem, s, gpu);
  return s.family == Family::Hopper && problem.gradient ? inOrderRates(problem, work, s)
         : s.family == Family::Hopper                   ? hopperRates(problem, work, s)
         : problem.isMemoryBound()                      ? thinRates(problem, work, s)
                                                        : ampereRates(work, s);
}

double estimateCycles(const Problem& problem, const Schedule& s, const Gpu& gpu) {
  Rates rates = ratesOf(problem, s, gpu);
  rates.block *= problem.summedHeads;
  const double group = s.packedHeads != 0 ? problem.group : 1;
  const auto queries = group * static_cast<double>(std::max<std::int64_t>(problem.queries, 1));
  const auto keys = static_cast<double>(std::max<std::int64_t>(problem.keys, 1));
  const double items = static_cast<double>(problem.heads) / group * std::ceil(queries / s.blockM);
  if (streamsCache(problem, s))
    return items * keys * thinCycles(problem, rates, s, gpu) / gpu.processors;
  const double longest = std::ceil(keys / s.blockN);
  // Of the blocks on the diagonal, Hopper's bands skip some that only other bands see.
  const double diagonal = std::ceil(1.0 * s.blockM / s.blockN);
  const double skipped = s.family == Family::Hopper && s.bands() > 2 ? (diagonal - 1) / 4 : 0;
  const double mean =
      problem.triangular ? std::min(longest, (longest + diagonal) / 2 - skipped) : longest;
  if (s.splits > 1)
    return items * (longest * rates.block + rates.item) / (gpu.processors * s.resident);
  // The last wave is half empty on average; hints don't pin the sizes closely enough to say more.
  const double waves = items / (gpu.processors * s.resident) + 0.5;
  const double others = static_cast<double>(problem.heads) * problem.summedHeads * queries * keys *
                        leftOver(problem, s, gpu) / gpu.processors;
  // Few items would leave SMs idle in the partners' kernels too.
  const double idle = std::max(waves, 1.0) / std::max(waves - 0.5, 1e-3);
  return idle * others +
         std::max(waves * (mean * rates.block + rates.item), longest * rates.block + rates.item);
}

} // namespace attnc
