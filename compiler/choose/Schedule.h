// Every decision about how one attention runs. Free of MLIR.
#pragma once

#include "compiler/Gpu.h"
#include "compiler/choose/Problem.h"

namespace attnc {

/// The form of a kernel's main loop.
enum class Loop : std::uint8_t {
  Forward,         ///< on Hopper, software-pipelined
  SharedP,         ///< one warpgroup passes P to another, and each has half of the output (MLA)
  Gradient,        ///< one gradient alone
  DkDv,            ///< dK with dV
  DkDvDq,          ///< and dQ too, by atomics
  DkDvDqWarpgroup, ///< the same, where a further warpgroup takes dQ
  DkDvSplit,       ///< one warpgroup takes dV, and passes P to another for dK
};

constexpr bool isBackward(Loop loop) { return loop != Loop::Forward && loop != Loop::SharedP; }

/// Whether the loop gives warpgroups different work, or shares work between them.
constexpr bool needsWarpgroups(Loop loop) {
  return loop == Loop::SharedP || loop == Loop::DkDvDqWarpgroup || loop == Loop::DkDvSplit;
}

/// Other gradients in dK's kernel, as Problem::fusable counts them.
constexpr int fusedGradients(Loop loop) {
  return loop == Loop::DkDvDq || loop == Loop::DkDvDqWarpgroup ? 2
         : loop == Loop::DkDv || loop == Loop::DkDvSplit       ? 1
                                                               : 0;
}

struct Schedule {
  Family family = Family::Ampere; ///< a Hopper GPU runs both
  Loop loop = Loop::Forward;
  int blockM = 0;    ///< queries in a work item
  int blockN = 0;    ///< keys in a block
  int stages = 0;    ///< blocks of keys and of values in shared memory
  int spareSlot = 0; ///< 1: one more buffer, for half a stage
  int bandRows = 0;  ///< queries of one warpgroup (Hopper) or warp (Ampere)
  int parts = 1;     ///< into which P V is cut along the keys
  int queryInRegisters = 0;
  int queryBuffers = 1;
  int storeColumns = 0; ///< that TMA stores at a time; 0 stores from registers
  int lazyMaximum = 1;  ///< 1: the maximum is sought only in peaked rows
  int resident = 1;     ///< CTAs that share an SM
  int keepsCodes = 0;   ///< 1: codes stay packed in shared memory, and each warp widens them
  int readsOnce = 0;    ///< 1: gathered keys and values needn't stay in the L2 cache
  int packedHeads = 0;  ///< 1: the query heads that share their keys go in one tile
  int splits = 1;       ///< the most KV splits of a tile
  int splitBlocks = 1;  ///< the least blocks in one
  int splitFill = 0;    ///< KV splits wanted, in percent of what runs at once; 0 cuts all alike

  int columnSplits = 1; ///< no decision, and so not in the text: see splitColumns

  /// Has two instances share each band, if an output of so many columns, or a fused dV, is too much
  /// for one.
  void splitColumns(std::int64_t columns, std::int64_t dvColumns) {
    constexpr int kMostOfTwo = 2048; // elements of each of a warp's two accumulators
    const bool isWide = family == Family::Ampere && fusedGradients(loop) > 0
                            ? std::max(columns, dvColumns) * bandRows > kMostOfTwo
                            : columns > kMaxProductColumns;
    columnSplits = isWide ? 2 : 1;
  }
  /// Whether they then each work out half of a block's weights, and pass them to the other.
  [[nodiscard]] bool splitsWeights() const { return columnSplits > 1 && fusedGradients(loop) > 0; }

  [[nodiscard]] int bands() const { return blockM / bandRows; }
  /// Consumer warpgroups (Hopper) or warps (Ampere).
  [[nodiscard]] int instances() const {
    return bands() * (loop == Loop::DkDvSplit ? 2 : columnSplits);
  }
  /// Whether the Hopper forward loop has a band skip an item's last blocks, where they hold nothing
  /// for it.
  [[nodiscard]] bool skipsIdleBlocks() const {
    return stages >= 2 && (bands() > 2 || blockN <= blockM - bandRows);
  }
  /// Unequal items that must come longest first at the end, for all CTAs to finish together.
  [[nodiscard]] int lastItems(const Gpu& gpu) const { return 2 * gpu.processors * resident; }
  [[nodiscard]] int slots() const { return 2 * stages + spareSlot; }
  bool operator==(const Schedule&) const = default;
};

/// Columns of the tiles that hold queries and keys, values and outputs, and the operands of dP.
int paddedKeySize(const Problem& problem, const Schedule& schedule);
int paddedValueSize(const Problem& problem, const Schedule& schedule);
int paddedDpSize(const Problem& problem, const Schedule& schedule);

/// Whether one load serves as keys and as values.
bool readsKeysOnce(const Problem& problem, const Schedule& schedule);

/// Whether codes are converted on their way into shared memory.
inline bool convertsCodes(const Problem& problem, const Schedule& schedule) {
  return problem.dequantized && schedule.keepsCodes == 0;
}

/// Whether the schedule is one of small CTAs that keep the memory busy.
inline bool streamsCache(const Problem& problem, const Schedule& schedule) {
  return problem.isMemoryBound() && schedule.family == Family::Ampere;
}

constexpr int roundUp(int value, int step) { return (value + step - 1) / step * step; }

} // namespace attnc
