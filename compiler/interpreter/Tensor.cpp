#include "compiler/interpreter/Tensor.h"

#include "compiler/interpreter/Fault.h"
#include "compiler/interpreter/Floats.h"
#include "compiler/interpreter/Vectorize.h"

#include <cstring>

namespace attnc::interpreter {
namespace {

/// The address of a row of `box`.
template <typename Stored> Stored* addressOf(const Tensor& tensor, const Box& box, int64_t row) {
  const Index index = box.indexOf(row);
  int64_t offset = 0;
  for (int axis = 0; axis < box.rank; ++axis) offset += index[axis] * tensor.view.strides[axis];
  return static_cast<Stored*>(tensor.view.data) + offset;
}

/// Calls `visit(stored, decode, encode)` with a value of the C++ type that `type` has in memory,
/// and its conversions to and from what an Array holds.
template <typename Visit> void withConversions(DType type, Visit visit) {
  auto same = [](auto x) { return x; };
  auto toFloat = [](auto x) { return static_cast<float>(x); };
  switch (type) {
  case DType::F16: return visit(uint16_t{}, [](uint16_t x) { return decodeF16(x); }, encodeF16);
  case DType::BF16: return visit(uint16_t{}, [](uint16_t x) { return decodeBf16(x); }, encodeBf16);
  case DType::F32: return visit(float{}, same, same);
  case DType::I32: return visit(int32_t{}, same, same);
  case DType::I64: return visit(int64_t{}, same, same);
  case DType::E4M3: return visit(uint8_t{}, [](uint8_t x) { return decodeE4M3(x); }, encodeE4M3);
  case DType::E5M2: return visit(uint8_t{}, [](uint8_t x) { return decodeE5M2(x); }, encodeE5M2);
  case DType::I8: return visit(int8_t{}, toFloat, encodeInteger<int8_t>);
  case DType::U8: return visit(uint8_t{}, toFloat, encodeInteger<uint8_t>);
  case DType::Bool:
    return visit(uint8_t{}, [](uint8_t x) { return x != 0 ? -1 : 0; }, [](int x) { return x & 1; });
  }
}

/// Reads `box` into the top left corner of `target`.
void readInto(const Tensor& tensor, const Box& box, Array& target) {
  const int64_t rows = box.rows(), columns = box.columns();
  const int64_t stride = tensor.view.strides[box.rank - 1];
  withConversions(tensor.type, [&]<typename Stored>(Stored, auto decode, auto) {
    for (int64_t r = 0; r < rows && columns > 0; ++r) {
      const Stored* from = addressOf<Stored>(tensor, box, r);
      auto* to = target.row<decltype(decode(*from))>(r);
      if (stride == 1)
        vectorized([=] { std::transform(from, from + columns, to, decode); });
      else
        for (int64_t c = 0; c < columns; ++c) to[c] = decode(from[c * stride]);
    }
  });
}

/// A tensor of rank 3, seen as one with a single column.
Tensor asMatrices(Tensor tensor) {
  if (tensor.rank == 3) tensor.view.sizes[tensor.rank++] = 1;
  return tensor;
}

/// The part of a tile that lies inside a tensor of rank 4.
Box clip(const Tensor& tensor, Tensor::Corner at, int64_t rows, int64_t columns) {
  const Index& sizes = tensor.view.sizes;
  if (at.row >= sizes[2] && at.column >= 0) return {4, {}, {1, 1, 0, 0}}; // so nothing is touched
  if (at.batch < 0 || at.batch >= sizes[0] || at.head < 0 || at.head >= sizes[1] || at.row < 0 ||
      at.column < 0)
    throw Fault("is out of bounds at batch {}, head {}, row {}, column {} of a [{}, {}, {}, {}] "
                "tensor",
                at.batch, at.head, at.row, at.column, sizes[0], sizes[1], sizes[2], sizes[3]);
  return {4,
          {at.batch, at.head, at.row, at.column},
          {1, 1, std::clamp<int64_t>(sizes[2] - at.row, 0, rows),
           std::clamp<int64_t>(sizes[3] - at.column, 0, columns)}};
}

} // namespace

Box Box::around(int rank, const Index& index) {
  Box box{rank, index};
  std::fill_n(box.sizes.begin(), rank, 1);
  return box;
}

int64_t Box::rows() const {
  int64_t count = 1;
  for (int axis = 0; axis < rank - 1; ++axis) count *= sizes[axis];
  return count;
}

Index Box::indexOf(int64_t row) const {
  Index index = begin;
  for (int axis = rank - 2; row != 0; row /= sizes[axis--]) index[axis] += row % sizes[axis];
  return index;
}

int64_t Box::rowOf(const Index& index) const {
  int64_t row = 0;
  for (int axis = 0; axis < rank - 1; ++axis) row = row * sizes[axis] + index[axis] - begin[axis];
  return row;
}

Array Box::positions(int axis) const {
  if (axis == rank - 1 || sizes[axis] == 1) return Array::iota(begin[axis], 1, sizes[axis]);
  Array result(DType::I32, rows(), 1);
  for (int64_t r = 0; r < result.rows(); ++r)
    *result.row<int32_t>(r) = static_cast<int32_t>(indexOf(r)[axis]);
  return result;
}

Box Box::with(int axis, int64_t first, int64_t size) const {
  Box box = *this;
  box.begin[axis] = first;
  box.sizes[axis] = size;
  return box;
}

Array Tensor::read(const Box& box) const {
  Array result(type, box.rows(), box.columns());
  readInto(*this, box, result);
  return result;
}

void Tensor::write(const Box& box, const Array& values) const {
  const int64_t rows = box.rows(), columns = box.columns(), stride = view.strides[rank - 1];
  withConversions(type, [&]<typename Stored>(Stored, auto decode, auto encode) {
    for (int64_t r = 0; r < rows && columns > 0; ++r) {
      auto* to = addressOf<Stored>(*this, box, r);
      const auto* from = values.row<decltype(decode(*to))>(r);
      for (int64_t c = 0; c < columns; ++c) to[c * stride] = encode(from[c]);
    }
  });
}

Array Tensor::gather(const Array& offsets) const {
  Array result(type, offsets.rows(), offsets.columns());
  withConversions(type, [&]<typename Stored>(Stored, auto decode, auto) {
    const auto* from = static_cast<const Stored*>(view.data);
    std::transform(offsets.row<int64_t>(), offsets.row<int64_t>(offsets.rows()),
                   result.row<decltype(decode(*from))>(),
                   [=](int64_t offset) { return decode(from[offset]); });
  });
  return result;
}

Array Tensor::load(Corner corner, int64_t rows, int64_t columns) const {
  const Tensor matrices = asMatrices(*this);
  const Box inside = clip(matrices, corner, rows, columns);
  Array tile(type, rows, columns);
  if (inside.rows() < rows || inside.columns() < columns)
    std::memset(tile.row<std::byte>(), 0, tile.size() * tile.elementBytes());
  readInto(matrices, inside, tile);
  return tile;
}

void Tensor::store(Corner corner, const Array& tile) const {
  if (rank == 3) corner.column = 0;
  const Tensor matrices = asMatrices(*this);
  matrices.write(clip(matrices, corner, tile.rows(), tile.columns()), tile);
}

} // namespace attnc::interpreter
