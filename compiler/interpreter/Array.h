// The interpreter's one kind of number: a scalar, a tile, or part of a tensor. Free of MLIR.
#pragma once

#include "compiler/Signature.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace attnc::interpreter {

/// A dense, row-major matrix. Copies share the elements, so only its maker writes to it.
///
/// Every float and 8-bit code is held as an f32, every i1 as an i32 that is 0 or -1.
class Array {
public:
  Array() = default;
  /// The elements are left for the caller to set.
  Array(DType type, std::int64_t rows, std::int64_t columns);

  static Array ofFloat(float value);
  /// Wraps `value` to the width of `type`.
  static Array ofInteger(std::int64_t value, DType type = DType::I32);
  /// `first`, `first + 1` and so on, as i32.
  static Array iota(std::int64_t first, std::int64_t rows, std::int64_t columns);

  /// F32, I32, I64 or Bool.
  [[nodiscard]] DType type() const { return type_; }
  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] std::int64_t columns() const { return columns_; }
  [[nodiscard]] std::int64_t size() const { return rows_ * columns_; }
  [[nodiscard]] std::int64_t elementBytes() const { return type_ == DType::I64 ? 8 : 4; }

  template <typename T> [[nodiscard]] const T* row(std::int64_t index = 0) const {
    const auto* start = static_cast<const std::byte*>(heap_ ? heap_.get() : scalar_);
    return reinterpret_cast<const T*>(start + index * columns_ * elementBytes());
  }
  template <typename T> [[nodiscard]] T* row(std::int64_t index = 0) {
    return const_cast<T*>(static_cast<const Array*>(this)->row<T>(index));
  }

  /// The first element of an array of integers.
  [[nodiscard]] std::int64_t integer() const {
    return type_ == DType::I64 ? *row<std::int64_t>() : *row<std::int32_t>();
  }

  /// Repeats the array along each axis of size 1.
  [[nodiscard]] Array broadcast(std::int64_t rows, std::int64_t columns) const;
  [[nodiscard]] Array slice(std::int64_t firstRow, std::int64_t firstColumn, std::int64_t rows,
                            std::int64_t columns) const;
  /// Copies `count` columns of `source`, in each row: column `from + n * fromStep` goes to column
  /// `to + n * toStep`.
  struct Columns {
    std::int64_t count = 0, from = 0, fromStep = 1, to = 0, toStep = 1;
  };
  void copyColumns(const Array& source, Columns columns);
  /// The same elements, in another shape.
  [[nodiscard]] Array reshaped(std::int64_t rows, std::int64_t columns) const;
  /// Rounds to nearest even, if `to` is a 16-bit float or e4m3.
  [[nodiscard]] Array rounded(DType to) const;

  /// Writes one row, broadcast to `columns`, to `target`.
  void spreadRow(std::int64_t index, std::int64_t columns, void* target) const;

private:
  DType type_ = DType::F32;
  std::int64_t rows_ = 0, columns_ = 0;
  std::shared_ptr<void> heap_;
  alignas(std::int64_t) std::byte scalar_[sizeof(std::int64_t)]{};
};

using Arrays = std::span<const Array* const>;

/// The rows and columns to which the arrays broadcast.
std::pair<std::int64_t, std::int64_t> broadcastShape(Arrays arrays);

} // namespace attnc::interpreter
