#include "compiler/interpreter/Sums.h"

#include "compiler/interpreter/Fault.h"
#include "compiler/interpreter/Floats.h"

#include <bit>
#include <cmath>
#include <mutex>

namespace attnc::interpreter {
namespace {

constexpr std::uint32_t kInfinityBits = 0x7f800000;

std::mutex& adding() {
  static std::mutex mutex;
  return mutex;
}

Box boxOf(const Tensor& tensor) { return {tensor.rank, {}, tensor.view.sizes}; }

std::uint32_t& bitsIn(const Tensor& largest) {
  return *static_cast<std::uint32_t*>(largest.view.data);
}

/// What an integer sum counts in.
double unitUnder(const Tensor& largest) {
  return std::ldexp(1.0, static_cast<int>(bitsIn(largest) >> 23) - 126 - 34);
}

} // namespace

Tensor rowsBefore(Tensor tensor, std::int64_t row, std::int64_t end) {
  std::int64_t& rows = tensor.view.sizes[2];
  if (row < 0 || end < 0 || end > rows)
    throw Fault("is out of range: it goes from row {} to an end of {}, among {}", row, end, rows);
  rows = end;
  return tensor;
}

void fill(const Tensor& tensor, float value) {
  const Box box = boxOf(tensor);
  if (box.rows() == 0 || box.columns() == 0) return;
  const bool isInteger = tensor.type == DType::I32 || tensor.type == DType::I64;
  tensor.write(box, (isInteger ? Array::ofInteger(0, tensor.type) : Array::ofFloat(value))
                        .broadcast(box.rows(), box.columns()));
}

void clearRows(const Tensor& sums, Tensor::Corner corner) {
  constexpr std::int64_t kRows = 64;
  if (corner.row % kRows != 0)
    throw Fault("is misaligned: row {} must be a multiple of {}", corner.row, kRows);
  sums.store(corner, Array::ofFloat(0).broadcast(kRows, sums.view.sizes[3]));
}

std::int32_t& countAt(const Tensor& counts, std::int64_t index) {
  if (index < 0 || index >= counts.view.sizes[0])
    throw Fault("is out of range: count {} of {}", index, counts.view.sizes[0]);
  return static_cast<std::int32_t*>(counts.view.data)[index];
}

void addTile(Tensor sums, Tensor::Corner corner, std::int64_t end, const Array& tile) {
  sums = rowsBefore(sums, corner.row, end);
  const std::scoped_lock lock(adding());
  Array total = sums.load(corner, tile.rows(), tile.columns());
  for (std::int64_t n = 0; n < tile.size(); ++n) total.row<float>()[n] += tile.row<float>()[n];
  sums.store(corner, total);
}

void scatterAdd(const Array& values, const Array& places, const Tensor& sums,
                const Tensor* largest) {
  const Array all = places.broadcast(values.rows(), values.columns());
  const std::int64_t count = boxOf(sums).rows() * boxOf(sums).columns();
  const std::scoped_lock lock(adding());
  if (largest != nullptr && bitsIn(*largest) >= kInfinityBits) return;
  const double unit = largest != nullptr ? unitUnder(*largest) : 1;
  for (std::int64_t n = 0; n < values.size(); ++n) {
    const float value = values.row<float>()[n];
    const std::int64_t place =
        all.row<std::int64_t>()[n] + (places.columns() == 1 ? n % values.columns() : 0);
    if (sums.type == DType::I32)
      bitsIn(sums) = std::max(bitsIn(sums), std::bit_cast<std::uint32_t>(std::abs(value)));
    else if (place >= 0 && place < count && largest != nullptr)
      static_cast<std::uint64_t*>(sums.view.data)[place] += std::llrint(value / unit);
    else if (place >= 0 && place < count)
      static_cast<float*>(sums.view.data)[place] += value;
  }
}

void convertSums(const Tensor& target, const Tensor& sums, const Tensor* largest) {
  const Box box = boxOf(target);
  if (box.rows() == 0 || box.columns() == 0) return;
  Array values(DType::F32, box.rows(), box.columns());
  const std::int64_t end = boxOf(sums).rows() * boxOf(sums).columns();
  auto total = [&]<typename T>(std::int64_t n, T sum) {
    for (; n < end; n += values.size()) sum += static_cast<const T*>(sums.view.data)[n];
    return sum;
  };
  const double unit =
      largest != nullptr && bitsIn(*largest) < kInfinityBits ? unitUnder(*largest) : kNan;
  for (std::int64_t n = 0; n < values.size(); ++n)
    values.row<float>()[n] =
        largest == nullptr
            ? total(n, 0.0F)
            : static_cast<float>(unit * static_cast<double>(
                                            static_cast<std::int64_t>(total(n, std::uint64_t{0}))));
  target.write(box, values.rounded(target.type));
}

} // namespace attnc::interpreter
