// Sums that many work items add to, from any thread.
#pragma once

#include "compiler/interpreter/Tensor.h"

namespace attnc::interpreter {

/// Cuts a tensor off at row `end`, for an access from `row` on that nothing else keeps inside it.
Tensor rowsBefore(Tensor tensor, std::int64_t row, std::int64_t end);

/// Integers become zeros.
void fill(const Tensor& tensor, float value);

/// As tile.clear_rows.
void clearRows(const Tensor& sums, Tensor::Corner corner);

/// An element of a buffer of i32, for tile.signal and its readers.
std::int32_t& countAt(const Tensor& counts, std::int64_t index);

/// Drops what lies past the last row and column.
void addTile(Tensor sums, Tensor::Corner corner, std::int64_t end, const Array& tile);

/// As tile.atomic_add and tile.convert. `sums` is compact, and `largest` may be null.
void scatterAdd(const Array& values, const Array& places, const Tensor& sums,
                const Tensor* largest);
void convertSums(const Tensor& target, const Tensor& sums, const Tensor* largest);

} // namespace attnc::interpreter
