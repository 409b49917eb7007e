// What matmuls on 8-bit operands need. Free of MLIR.
#pragma once

#include "compiler/interpreter/Tensor.h"

namespace attnc::interpreter {

/// As tile.widen, from its source's values, and tile.transpose.
void copyTensor(const Tensor& source, const Tensor& target);
void transposeBlocks(const Tensor& source, const Tensor& target);

Array transposed(const Array& matrix);

/// `factors * matrix + addend`, with a factor for each row.
Array addScaledRows(const Array& factors, const Array& matrix, const Array& addend, float sign = 1);

} // namespace attnc::interpreter
