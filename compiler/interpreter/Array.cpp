#include "compiler/interpreter/Array.h"

#include "compiler/interpreter/Floats.h"
#include "compiler/interpreter/Vectorize.h"

#include <cstring>

namespace attnc::interpreter {

Array::Array(DType type, int64_t rows, int64_t columns)
    : type_(byteSize(type) < 4 && type != DType::Bool ? DType::F32 : type), rows_(rows),
      columns_(columns) {
  if (size() > 1)
    heap_.reset(::operator new(size() * elementBytes()), [](void* p) { ::operator delete(p); });
}

Array Array::ofFloat(float value) {
  Array result(DType::F32, 1, 1);
  *result.row<float>() = value;
  return result;
}

Array Array::ofInteger(int64_t value, DType type) {
  Array result(type, 1, 1);
  if (type == DType::I64)
    *result.row<int64_t>() = value;
  else
    *result.row<int32_t>() = static_cast<int32_t>(type == DType::Bool ? -(value & 1) : value);
  return result;
}

Array Array::iota(int64_t first, int64_t rows, int64_t columns) {
  Array result(DType::I32, rows, columns);
  std::generate_n(result.row<int32_t>(), result.size(),
                  [&] { return static_cast<int32_t>(first++); });
  return result;
}

void Array::spreadRow(int64_t index, int64_t columns, void* target) const {
  if (rows_ == 1) index = 0;
  if (columns_ == columns)
    std::memcpy(target, row<std::byte>(index), columns * elementBytes());
  else if (type_ == DType::F32)
    std::fill_n(static_cast<float*>(target), columns, *row<float>(index));
  else if (type_ == DType::I64)
    std::fill_n(static_cast<int64_t*>(target), columns, *row<int64_t>(index));
  else
    std::fill_n(static_cast<int32_t*>(target), columns, *row<int32_t>(index));
}

Array Array::broadcast(int64_t rows, int64_t columns) const {
  if (rows == rows_ && columns == columns_) return *this;
  Array result(type_, rows, columns);
  for (int64_t r = 0; r < rows; ++r) spreadRow(r, columns, result.row<std::byte>(r));
  return result;
}

Array Array::slice(int64_t firstRow, int64_t firstColumn, int64_t rows, int64_t columns) const {
  if (rows == rows_ && columns == columns_) return *this;
  Array result(type_, rows, columns);
  for (int64_t r = 0; r < rows; ++r)
    std::memcpy(result.row<std::byte>(r),
                row<std::byte>(firstRow + r) + firstColumn * elementBytes(),
                columns * elementBytes());
  return result;
}

void Array::copyColumns(const Array& source, Columns columns) {
  auto copy = [&]<typename T>(T) {
    for (int64_t r = 0; r < rows_; ++r)
      for (int64_t n = 0; n < columns.count; ++n)
        row<T>(r)[columns.to + n * columns.toStep] =
            source.row<T>(r)[columns.from + n * columns.fromStep];
  };
  if (type_ == DType::F32)
    copy(float{});
  else if (type_ == DType::I64)
    copy(int64_t{});
  else
    copy(int32_t{});
}

Array Array::reshaped(int64_t rows, int64_t columns) const {
  Array result = *this;
  result.rows_ = rows;
  result.columns_ = columns;
  return result;
}

Array Array::rounded(DType to) const {
  if (byteSize(to) != 2 && to != DType::E4M3) return *this;
  Array result(to, rows_, columns_);
  vectorized([to, begin = row<float>(), end = row<float>(rows_), target = result.row<float>()] {
    if (to == DType::F16)
      std::transform(begin, end, target, [](float x) { return roundToF16(x); });
    else if (to == DType::E4M3)
      std::transform(begin, end, target, [](float x) { return roundToE4M3(x); });
    else
      std::transform(begin, end, target, [](float x) { return roundToBf16(x); });
  });
  return result;
}

std::pair<int64_t, int64_t> broadcastShape(Arrays arrays) {
  int64_t rows = 1, columns = 1;
  for (const Array* array : arrays) {
    if (array->rows() != 1) rows = array->rows();
    if (array->columns() != 1) columns = array->columns();
  }
  return {rows, columns};
}

} // namespace attnc::interpreter
