// Functions of the rows of an f32 array. Free of MLIR.
#pragma once

#include "compiler/interpreter/Array.h"

namespace attnc::interpreter {

// As the graph's ops define them, with sums in double.
Array softmax(const Array& scores);
Array logSumExp(const Array& scores);
Array total(const Array& scores);
Array largest(const Array& scores);
Array largestOrNan(const Array& scores);
Array kthLargest(const Array& scores, std::int64_t k);

// The steps of `attn.dequantize`.
Array unpackCodes(const Array& bytes, int bits);
/// Of e8m0 bytes.
Array powersOfTwo(const Array& exponents);
/// Each of a row's scales multiplies an equal share of it.
Array scaleGroups(const Array& codes, const Array& scales);

// As the tile ops define them, in f32.
Array rowMax(const Array& tile);
Array rowSum(const Array& tile);
Array addPartialSums(const Array& tile, const Array& addend);
/// Either bound may be null.
Array keepColumns(const Array& tile, const Array* begin, const Array* end, float elsewhere);

} // namespace attnc::interpreter
