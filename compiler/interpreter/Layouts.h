// Reads and writes rows through the places that a gather or scatter gives them.
#pragma once

#include "compiler/interpreter/Scope.h"

namespace attnc::interpreter {

/// Where the rows of a box lie. In a tensor of rank 3, each element is a row.
class Places {
public:
  /// `move` is an `attn.gather` or `attn.scatter`, whose own sizes don't limit `box`.
  Places(mlir::Operation* move, const Box& box, const Scope& scope);

  /// What a scatter's region gives for the first row, if it has a length.
  [[nodiscard]] std::optional<std::int64_t> length() const;

  /// Throws Fault unless `count` rows from `first` are consecutive in one batch and head.
  void checkTogether(std::int64_t first, std::int64_t count) const;

  /// Gives `columns` of each row, from the gather's source. Only rows `begin` to `end - 1` of the
  /// box are read, and all else is zero.
  [[nodiscard]] Array read(std::int64_t begin, std::int64_t end, std::int64_t columns) const;

  /// Puts the box's leading rows in `target`, from `column` on.
  void write(const Array& rows, const Tensor& target, std::int64_t column = 0) const;

private:
  using Visit = llvm::function_ref<void(std::int64_t first, std::int64_t count, Tensor::Corner)>;

  [[nodiscard]] Tensor::Corner at(std::int64_t row) const;
  /// Visits each longest run of rows that lie together, and inside `tensor`.
  void forEachRun(const Tensor& tensor, std::int64_t begin, std::int64_t end, Visit visit) const;

  mlir::Operation* move_;
  const Scope& scope_;
  llvm::SmallVector<Array, 4> indices_; ///< the operands of the `attn.place`, a column of each
};

/// As `attn.dequantize`, for whole rows of each of its operands.
Array dequantize(attn::DequantizeOp op, llvm::ArrayRef<Array> operands);

} // namespace attnc::interpreter
