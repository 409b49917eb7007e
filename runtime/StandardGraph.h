// The one builder of standard attention graphs, for the CLI, the C API and Python.
#pragma once

#include "compiler/Signature.h"

#include <cstdint>
#include <optional>
#include <string>

namespace attnc {

enum class Causal : std::uint8_t { None, TopLeft, BottomRight };

/// Its tensors are q, k, v, out and lse; its symbols B, H, M and N; its one scalar is scale.
struct StandardGraph {
  DType type = DType::BF16;
  std::int64_t headSize = 128;
  std::optional<std::int64_t> valueSize;      ///< else headSize
  std::int64_t groupSize = 1;                 ///< query heads for each head of K
  std::optional<std::int64_t> valueGroupSize; ///< for each head of V; else groupSize
  Causal causal = Causal::None;
  std::optional<double> scale; ///< else 1 / sqrt(headSize)
  bool returnsLse = false;

  std::optional<std::int64_t> batchHint;
  std::optional<std::int64_t> headsHint; ///< query heads
  std::optional<std::int64_t> queryLengthHint;
  std::optional<std::int64_t> keyLengthHint;
};

/// The graph as stage 1 text. Runs no MLIR. Throws Error for an impossible shape.
std::string buildGraph(const StandardGraph& graph);

/// The length that stands for `length`'s class: decode, short or long.
std::int64_t lengthClass(std::int64_t length);

} // namespace attnc
