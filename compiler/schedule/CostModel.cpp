// Cycles for a launch: the time of a block of keys, times the blocks that the busiest SM takes.
// The constants come from timings on an H100; docs/performance.md has the command.
#include "compiler/schedule/Choice.h"

#include <algorithm>
#include <cmath>

namespace attnc {
namespace {

constexpr double kSharedBytesPerCycle = 128;
constexpr double kExponentialsPerCycle = 16;

struct Rates {
  double block = 0; ///< cycles in which an SM's resident blocks each take one block of keys
  double item = 0;  ///< further cycles for each work item
};

/// Two units that work at once, though never perfectly.
double overlapped(double a, double b, double friction) {
  return std::max(a, b) + friction * std::min(a, b);
}

double productsPerCycle(const Gpu& gpu) {
  return gpu.teraflops * 1e6 / 2 / gpu.processors / gpu.megahertz;
}

Rates hopperRates(const Problem& problem, const Schedule& s, const Gpu& gpu) {
  const double keySize = paddedKeySize(problem);
  const double valueSize = static_cast<double>(paddedValueSize(problem, s)) / s.columnSplits;
  // One warpgroup's share. Queries in shared memory are read again for every block.
  const double scores = s.bandRows * s.blockN;
  const double traffic =
      2 * (s.blockN * (keySize + valueSize) + (s.queryInRegisters != 0 ? 0 : s.bandRows * keySize));
  const double products = overlapped(scores * (keySize + valueSize) / productsPerCycle(gpu),
                                     traffic / kSharedBytesPerCycle, 0.08);
  const double exponentials = scores / kExponentialsPerCycle;
  // Alone, a warpgroup waits for its products, but for a part that runs under its softmax.
  const double hidden = s.parts > 1 ? products * valueSize / (keySize + valueSize) / 2 : 0;
  const double alone = products - hidden + 1.7 * exponentials + 350;
  const double units = s.instances() * overlapped(products, exponentials, 0.15);
  double block = overlapped(units, alone, 0.2);
  if (s.parts > 1 && products < 1.5 * exponentials) block *= 1.1; // it only interrupts the softmax
  // The ring must cover the latency of a load, and shallow rings stall outright.
  block *= 1 + (s.stages < 2 ? 0.5 : 0) + 100 / ((s.slots() - 1) * block);

  const bool waitsForQuery = s.queryInRegisters == 0 && s.queryBuffers == 1;
  const double store = s.storeColumns == 0 ? 4 * valueSize : 100 * valueSize / s.storeColumns;
  return {block, 800 + store + (waitsForQuery ? 400 : 0)};
}

Rates ampereRates(const Problem& problem, const Schedule& s, const Gpu& gpu) {
  const double keySize = paddedKeySize(problem);
  const double valueSize = static_cast<double>(paddedValueSize(problem, s)) / s.columnSplits;
  const double warps = s.instances() * s.resident;
  const double scores = s.bandRows * s.blockN;
  const double loaded = 2.0 * s.resident * s.blockN * (keySize + valueSize * s.columnSplits);
  const double read =
      2 * (s.blockN * (keySize + valueSize) + (s.queryInRegisters != 0 ? 0 : s.bandRows * keySize));
  const double products = overlapped(warps * scores * (keySize + valueSize) / productsPerCycle(gpu),
                                     (warps * read + 2 * loaded) / kSharedBytesPerCycle, 0.5);
  const double rescaling = s.lazyMaximum != 0 ? 0 : s.bandRows * (s.blockN + valueSize) / 100;
  const double softmax = warps * (scores / kExponentialsPerCycle + rescaling + 20);
  // Blocks that share an SM drift apart and fill each other's gaps; the warps of one don't.
  const double block = overlapped(products, softmax, 1.0 / s.resident) * std::max(1.0, 4 / warps) +
                       (300 + 300.0 / s.slots()) / s.resident;
  return {block, 3000};
}

} // namespace

double estimateCycles(const Problem& problem, const Schedule& s, const Gpu& gpu) {
  const Rates rates =
      gpu.family == Family::Hopper ? hopperRates(problem, s, gpu) : ampereRates(problem, s, gpu);
  const auto queries = static_cast<double>(std::max<std::int64_t>(problem.queries, 1));
  const auto keys = static_cast<double>(std::max<std::int64_t>(problem.keys, 1));
  const double longest = std::ceil(keys / s.blockN);
  const double mean = problem.triangular
                          ? std::min(longest, (longest + std::ceil(1.0 * s.blockM / s.blockN)) / 2)
                          : longest;
  const double items = static_cast<double>(problem.heads) * std::ceil(queries / s.blockM);
  const double waves = items / (gpu.processors * s.resident);
  // Items of unequal length fill the last wave; equal ones leave it part empty.
  const double total =
      (problem.triangular ? waves : std::ceil(waves)) * (mean * rates.block + rates.item);
  return std::max(total, longest * rates.block + rates.item);
}

} // namespace attnc
