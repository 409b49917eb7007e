#include "compiler/interpreter/Tables.h"

#include "compiler/interpreter/Vectorize.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace attnc::interpreter {
namespace {

constexpr int64_t kMaxCells = 64;

bool isEmpty(const Tensor& table) {
  return std::ranges::count(std::span(table.view.sizes.data(), table.rank), 0) != 0;
}

/// Adds to each of `offsets` what one axis contributes.
void addOffsets(Array& offsets, const Array& indices, int64_t size, int64_t stride) {
  const int64_t columns = offsets.columns();
  auto offsetOf = [stride, last = static_cast<int32_t>(size - 1)](int32_t index) {
    return std::clamp(index, 0, last) * stride;
  };
  for (int64_t r = 0; r < offsets.rows(); ++r) {
    auto* sums = offsets.row<int64_t>(r);
    const auto* own = indices.row<int32_t>(indices.rows() == 1 ? 0 : r);
    if (indices.columns() == 1)
      vectorized([sums, columns, offset = offsetOf(*own)] {
        for (int64_t c = 0; c < columns; ++c) sums[c] += offset;
      });
    else
      vectorized([=] {
        for (int64_t c = 0; c < columns; ++c) sums[c] += offsetOf(own[c]);
      });
  }
}

/// An element of an array that broadcasts. True is 1, and a float is its rank among all.
int64_t integerAt(const Array& array, int64_t row, int64_t column) {
  if (array.rows() == 1) row = 0;
  if (array.columns() == 1) column = 0;
  if (array.type() == DType::F32) {
    const auto bits = std::bit_cast<int32_t>(array.row<float>(row)[column]);
    return bits < 0 ? bits ^ INT32_MAX : bits;
  }
  if (array.type() == DType::I64) return array.row<int64_t>(row)[column];
  return array.row<int32_t>(row)[column] * (array.type() == DType::Bool ? int64_t{-1} : 1);
}

float realOf(int64_t rank) {
  return std::bit_cast<float>(static_cast<int32_t>(rank < 0 ? rank ^ INT32_MAX : rank));
}

void setInteger(Array& array, int64_t row, int64_t column, int64_t value) {
  Array::ofInteger(value, array.type())
      .spreadRow(0, 1, array.row<std::byte>(row) + column * array.elementBytes());
}

} // namespace

Array lookUp(const Tensor& table, Arrays indices) {
  if (isEmpty(table)) {
    Array zero(table.type, 1, 1);
    std::memset(zero.row<std::byte>(), 0, zero.elementBytes());
    return zero;
  }
  // The offsets widen only when an axis needs them to, and the batch and head seldom do.
  Array offsets = Array::ofInteger(0, DType::I64);
  for (int axis = 0; axis < table.rank; ++axis) {
    const Array* own = indices[axis];
    const auto [rows, columns] = broadcastShape(std::array<const Array*, 2>{&offsets, own});
    offsets = offsets.broadcast(rows, columns);
    if (offsets.size() != 0)
      addOffsets(offsets, *own, table.view.sizes[axis], table.view.strides[axis]);
  }
  return table.gather(offsets);
}

void Summary::Bounds::include(Bounds other) {
  low = std::min(low, other.low);
  high = std::max(high, other.high);
}

Summary::Summary(const Tensor& table, std::span<const int64_t> cell)
    : table_(table), cells_{table.rank},
      type_(table.type == DType::Bool || table.type == DType::I64 ? table.type : DType::I32) {
  std::ranges::copy(cell, cell_.begin());
  for (int axis = 0; axis < table.rank; ++axis)
    cells_.sizes[axis] = (table.view.sizes[axis] + cell[axis] - 1) / cell[axis];
  if (isEmpty(table) || std::ranges::max(cell) == 1) return;
  bounds_.resize(cells_.rows() * cells_.columns());
  const Box whole{table.rank, {}, table.view.sizes};
  for (int64_t r = 0; r < whole.rows(); ++r) summarizeRow(whole.indexOf(r));
}

void Summary::summarizeRow(Index row) {
  const int last = table_.rank - 1;
  const Array values =
      table_.read(Box::around(table_.rank, row).with(last, 0, table_.view.sizes[last]));
  for (int axis = 0; axis < last; ++axis) row[axis] /= cell_[axis];
  Bounds* cells = &bounds_[cells_.rowOf(row) * cells_.columns()];
  for (int64_t first = 0; first < values.columns(); first += cell_[last], ++cells)
    for (int64_t c = first; c < std::min(first + cell_[last], values.columns()); ++c) {
      const int64_t value = integerAt(values, 0, c);
      cells->include({value, value});
    }
}

Summary::Bounds Summary::boundsOfCell(const Index& cell) const {
  if (!bounds_.empty())
    return bounds_[cells_.rowOf(cell) * cells_.columns() + cell[table_.rank - 1]];
  const int64_t value = integerAt(table_.read(Box::around(table_.rank, cell)), 0, 0);
  return {value, value};
}

Summary::Bounds Summary::boundsOfBox(const Index& first, const Index& last) const {
  if (isEmpty(table_)) return {0, 0};
  Box touched{table_.rank};
  int64_t count = 1;
  for (int axis = 0; axis < table_.rank; ++axis) {
    auto cellOf = [&](int64_t index) {
      return std::clamp<int64_t>(index, 0, table_.view.sizes[axis] - 1) / cell_[axis];
    };
    touched.begin[axis] = cellOf(first[axis]);
    touched.sizes[axis] = cellOf(std::max(first[axis], last[axis])) - touched.begin[axis] + 1;
    count *= touched.sizes[axis];
    if (count > kMaxCells)
      return type_ == DType::Bool  ? Bounds{0, 1}
             : type_ == DType::I32 ? Bounds{INT32_MIN, INT32_MAX}
                                   : Bounds{INT64_MIN, INT64_MAX};
  }
  Bounds bounds;
  for (int64_t r = 0; r < touched.rows(); ++r) {
    Index cell = touched.indexOf(r);
    for (int64_t c = 0; c < touched.columns(); ++c, ++cell[table_.rank - 1])
      bounds.include(boundsOfCell(cell));
  }
  return bounds;
}

std::pair<Array, Array> Summary::range(Arrays corners) const {
  const auto [rows, columns] = broadcastShape(corners);
  const bool isReal = table_.type != type_;
  Array low(isReal ? DType::F32 : type_, rows, columns), high(low.type(), rows, columns);
  for (int64_t r = 0; r < rows; ++r)
    for (int64_t c = 0; c < columns; ++c) {
      Index first{}, last{};
      for (int axis = 0; axis < table_.rank; ++axis) {
        first[axis] = integerAt(*corners[axis], r, c);
        last[axis] = integerAt(*corners[table_.rank + axis], r, c);
      }
      const Bounds bounds = boundsOfBox(first, last);
      if (isReal) {
        const float least = realOf(bounds.low), most = realOf(bounds.high);
        const bool hasNan = std::isnan(least) || std::isnan(most);
        low.row<float>(r)[c] = hasNan ? NAN : least, high.row<float>(r)[c] = hasNan ? NAN : most;
      } else {
        setInteger(low, r, c, bounds.low);
        setInteger(high, r, c, bounds.high);
      }
    }
  return {low, high};
}

} // namespace attnc::interpreter
