// What the choice of a schedule depends on. Free of MLIR.
#pragma once

#include <algorithm>
#include <cstdint>

namespace attnc {

/// Of one accumulator.
inline constexpr int kMaxProductColumns = 256;

struct Problem {
  /// Up to this length, a sequence's partial tiles cost more than gathering its heads into one.
  static constexpr std::int64_t kShort = 256;

  int keySize = 0, valueSize = 0; ///< no values where a pass only finds a statistic
  int dpSize = 0;                 ///< the depth of a gradient's dP = dO V^T, if it needs that
  bool triangular = false; ///< a mask bounds each query's keys, so that about half are hidden
  bool sliding = false;    ///< its first key follows the query, as in a window
  bool sparse = false;     ///< blocks are tested one by one, and may be skipped
  bool weighted = false;   ///< weights are multiplied by a factor after the softmax
  /// Registers that the score function and mask need for each 16 keys of a block, and the epilogue
  /// for each 16 columns.
  int scoreRegisters = 0, epilogueRegisters = 0;
  double scoreCost = 1; ///< of one score, where a plain softmax's is 1
  /// Likely sizes. `heads` counts those of every batch.
  std::int64_t heads = 0, queries = 0, keys = 0;

  int group = 1;             ///< query heads that share their keys and values
  bool sharesValues = false; ///< the values are the keys' leading columns
  bool cached = false;       ///< the keys are gathered or dequantized
  bool packedKeys = false;   ///< they are whole sequences, end to end, and no cache
  bool chosen = false;       ///< each batch or head picks its own from keys that all share
  bool gathered = false;     ///< TMA can't load whole tiles of some operand
  bool dequantized = false;  ///< keys or values
  bool scattered = false;    ///< its output goes through a scatter that TMA can't follow
  bool ragged = false;       ///< only the device knows how many queries a batch has
  bool mergeable = false;    ///< KV splits can be merged by their LSEs
  bool invariant = false;    ///< nothing may depend on the other batches
  bool folds = false;        ///< it is also a softmax with values, whose keys come in KeyChunks

  /// Of keys or values that are dequantized: as `!tile.code` has them.
  struct Codes {
    int bits = 0, group = 0, rowBytes = 0;
  } keyCodes, valueCodes;

  bool floats = false;     ///< all operands are f32
  bool byteKeys = false;   ///< queries and keys are multiplied as 8-bit codes
  bool floatKeys = false;  ///< which are e4m3
  bool byteValues = false; ///< so are weights and values

  bool gradient = false;
  int summedHeads = 1;    ///< of the keys, for each head of the queries
  int fusable = 0;        ///< other gradients that can share this dK's kernel: dV, and then dQ
  bool factored = false;  ///< dS is P times a factor that doesn't need the scores
  bool addsTerms = false; ///< dQ's own kernel, which this may be, also adds to a table's gradient
  bool biased = false;    ///< its score takes more than the LSE and delta from tables and indices

  /// Whether a row's bits must not depend on the other rows, nor on any length.
  [[nodiscard]] bool keepsBits() const { return invariant && !gradient; }

  /// Whether so few queries read each key that memory limits the speed.
  [[nodiscard]] bool isMemoryBound() const { return cached && !gradient && queries * group <= 32; }

  /// Items of one small tile wait for memory, and only several CTAs on an SM hide that.
  [[nodiscard]] bool isTiny() const { return std::max(queries, keys) <= 64; }

  /// Whether packed sequences fill a tile or two, so that most of their blocks are partial.
  [[nodiscard]] bool hasShortSequences() const {
    return packedKeys && std::max(queries, keys) <= kShort;
  }

  /// Whether a window's edges would cut many blocks of a tile, since narrow heads take tall ones.
  /// With its heads packed, a tile spans fewer queries.
  [[nodiscard]] bool packsWindow() const {
    return sliding && keySize <= 64 && group > 1 && !cached && !byteKeys && scoreRegisters == 0;
  }

  /// Whether its rows can be gathered, as packed heads and KV splits need. 8-bit queries on whole
  /// sequences can't.
  [[nodiscard]] bool canGather() const { return cached || !byteKeys; }

  /// Whether rows pass through the registers of Hopper's producer, to be converted or transposed.
  [[nodiscard]] bool passesThrough() const { return dequantized || (byteValues && cached); }

  /// Whether two warpgroups can each take half of the output, from one P and one load of the keys.
  [[nodiscard]] bool canShareP() const {
    return sharesValues && valueSize > kMaxProductColumns && !sparse && !gradient;
  }
};

} // namespace attnc
