// The one builder of standard attention graphs, for the CLI, the C API and Python.
#pragma once

#include "compiler/Signature.h"

#include <cstdint>
#include <optional>
#include <string>

namespace attnc {

enum class Causal : std::uint8_t { None, TopLeft, BottomRight };

/// Which columns of a head turn together: c with c + size / 2, or 2c with 2c + 1.
enum class Rotary : std::uint8_t { None, Half, Interleaved };

/// Its tensors are q, k, v, slopes, sinks, cos, sin, out and lse; its symbols B, H, M, N and P; its
/// scalars scale, window_left, window_right and softcap. It has those that its features need.
struct StandardGraph {
  std::string name = "attention"; ///< an identifier
  DType type = DType::BF16;
  std::int64_t headSize = 128;
  std::optional<std::int64_t> valueSize;      ///< else headSize
  std::int64_t groupSize = 1;                 ///< query heads for each head of K
  std::optional<std::int64_t> valueGroupSize; ///< for each head of V; else groupSize
  Causal causal = Causal::None;
  std::optional<double> scale; ///< else 1 / sqrt(headSize)
  bool returnsLse = false;

  /// The features below place the last query at the last key. Causal::BottomRight implies it.
  bool alignsBottomRight = false;
  std::optional<std::int64_t> windowLeft;  ///< visible keys before a query's own; else all
  std::optional<std::int64_t> windowRight; ///< and after it
  std::optional<std::int64_t> chunkSize;   ///< a query sees only its own chunk of keys
  Rotary rotary = Rotary::None;
  std::optional<std::int64_t> rotarySize; ///< the leading columns that turn; else headSize
  // After the scale, in this order:
  std::optional<double> softCap;
  bool alibi = false;
  std::optional<std::string> scoreFormula;
  std::optional<std::string> maskFormula;
  bool sinks = false;

  std::optional<std::int64_t> batchHint;
  std::optional<std::int64_t> headsHint; ///< query heads
  std::optional<std::int64_t> queryLengthHint;
  std::optional<std::int64_t> keyLengthHint;
};

/// The graph as stage 1 text. Runs no MLIR. Throws Error for an impossible shape or a
/// wrong formula.
std::string buildGraph(const StandardGraph& graph);

/// The length that stands for `length`'s class: decode, short or long.
std::int64_t lengthClass(std::int64_t length);

} // namespace attnc
