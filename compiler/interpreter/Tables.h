// Reads tensors at computed indices. Free of MLIR.
#pragma once

#include "compiler/interpreter/Tensor.h"

#include <vector>

namespace attnc::interpreter {

/// As `attn.lookup`. There are i32 indices for each axis, whose sizes of 1 broadcast.
Array lookUp(const Tensor& table, Arrays indices);

/// As `tile.summary`: the least and greatest value in each cell of a table.
class Summary {
public:
  Summary(const Tensor& table, std::span<const std::int64_t> cell);

  /// As `tile.range`. `corners` has the first index of each axis, and then the last of each.
  [[nodiscard]] std::pair<Array, Array> range(Arrays corners) const;

private:
  struct Bounds {
    std::int64_t low = INT64_MAX, high = INT64_MIN;
    void include(Bounds other);
  };

  void summarizeRow(Index row);
  [[nodiscard]] Bounds boundsOfCell(const Index& cell) const;
  [[nodiscard]] Bounds boundsOfBox(const Index& first, const Index& last) const;

  const Tensor& table_;
  Index cell_{};
  Box cells_;
  std::vector<Bounds> bounds_; ///< empty where a cell is one element
  DType type_;                 ///< of the bounds, which for floats are their ranks
};

} // namespace attnc::interpreter
