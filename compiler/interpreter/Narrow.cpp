#include "compiler/interpreter/Narrow.h"

#include <cmath>

namespace attnc::interpreter {
namespace {

template <typename Visit> void forEachBlock(const Tensor& tensor, int64_t rows, Visit visit) {
  const Index& sizes = tensor.view.sizes;
  for (int64_t batch = 0; batch < sizes[0]; ++batch)
    for (int64_t head = 0; head < sizes[1]; ++head)
      for (int64_t row = 0; row < sizes[2]; row += rows)
        visit(Tensor::Corner{batch, head, row}, tensor.load({batch, head, row}, rows, sizes[3]));
}

} // namespace

void copyTensor(const Tensor& source, const Tensor& target) {
  constexpr int64_t kRows = 64;
  forEachBlock(source, kRows,
               [&](Tensor::Corner at, const Array& block) { target.store(at, block); });
}

void transposeBlocks(const Tensor& source, const Tensor& target) {
  const int64_t rows = target.view.sizes[3], blocks = (source.view.sizes[2] + rows - 1) / rows;
  forEachBlock(source, rows, [&](Tensor::Corner at, const Array& block) {
    target.store({at.batch * blocks + at.row / rows, at.head}, transposed(block));
  });
}

Array transposed(const Array& matrix) {
  Array result(DType::F32, matrix.columns(), matrix.rows());
  for (int64_t r = 0; r < matrix.rows(); ++r)
    for (int64_t c = 0; c < matrix.columns(); ++c)
      result.row<float>(c)[r] = matrix.row<float>(r)[c];
  return result;
}

Array addScaledRows(const Array& factors, const Array& matrix, const Array& addend, float sign) {
  Array result(DType::F32, matrix.rows(), matrix.columns());
  for (int64_t r = 0; r < matrix.rows(); ++r)
    for (int64_t c = 0; c < matrix.columns(); ++c)
      result.row<float>(r)[c] =
          std::fma(sign * *factors.row<float>(r), matrix.row<float>(r)[c], addend.row<float>(r)[c]);
  return result;
}

} // namespace attnc::interpreter
