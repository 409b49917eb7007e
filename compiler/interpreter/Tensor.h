// Tensors in host memory, and moving parts of them to and from arrays. Free of MLIR.
#pragma once

#include "compiler/interpreter/Array.h"

#include <compare>

namespace attnc::interpreter {

using Index = std::array<std::int64_t, kMaxRank>;

/// A range of indices along each axis. As an Array, its last axis makes the columns, and all the
/// others the rows.
struct Box {
  int rank = 0;
  Index begin{}, sizes{};

  /// The box of one element.
  static Box around(int rank, const Index& index);

  [[nodiscard]] std::int64_t rows() const;
  [[nodiscard]] std::int64_t columns() const { return sizes[rank - 1]; }
  /// The index of a row's first element.
  [[nodiscard]] Index indexOf(std::int64_t row) const;
  /// The row that holds an index.
  [[nodiscard]] std::int64_t rowOf(const Index& index) const;
  /// Each element's position along `axis`, as an i32 row or column that broadcasts to the box.
  [[nodiscard]] Array positions(int axis) const;
  /// The same box with another range along `axis`.
  [[nodiscard]] Box with(int axis, std::int64_t first, std::int64_t size) const;

  auto operator<=>(const Box&) const = default;
};

struct Tensor {
  DType type = DType::F32;
  int rank = 0;
  TensorView view;

  /// `box` must lie inside the tensor.
  [[nodiscard]] Array read(const Box& box) const;
  void write(const Box& box, const Array& values) const;

  /// The elements at i64 offsets from the first, which must lie inside the tensor.
  [[nodiscard]] Array gather(const Array& offsets) const;

  /// Where a tile starts.
  struct Corner {
    std::int64_t batch = 0, head = 0, row = 0, column = 0;
    bool operator==(const Corner&) const = default;
  };
  /// A tile is cut off at the last row and column, past which a load gives zeros. Any other index
  /// outside the tensor throws Fault. A tensor of rank 3 has one column.
  [[nodiscard]] Array load(Corner corner, std::int64_t rows, std::int64_t columns) const;
  void store(Corner corner, const Array& tile) const;
};

} // namespace attnc::interpreter
