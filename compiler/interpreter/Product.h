// Matrix products. Free of MLIR.
#pragma once

#include <cstdint>

namespace attnc::interpreter {

/// `result = a * b + addend`, for dense, row-major matrices.
struct Product {
  const float* a = nullptr;      ///< rows x depth
  const float* b = nullptr;      ///< depth x columns, or its transpose
  const float* addend = nullptr; ///< optional
  float* result = nullptr;
  std::int64_t rows = 0, depth = 0, columns = 0;
  bool transposeB = false;

  /// Sums as a kernel does.
  void computeInFloat() const;
  /// Sums in double, and rounds once.
  void computeInDouble() const;
};

} // namespace attnc::interpreter
