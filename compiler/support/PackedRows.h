// Sequences that lie end to end in one tensor, so that TMA can move whole tiles of them.
#pragma once

#include "compiler/support/Places.h"

namespace attnc {

/// A gather or scatter that has row i of batch b at row start(b) + i of a tensor with one batch,
/// perhaps only below a length. No start is negative.
class PackedRows {
public:
  /// For a gather or a scatter's result, if it is one.
  static std::optional<PackedRows> of(Value tensor);

  /// Where a row is stored, and the stored row at which its sequence ends. That is within the
  /// tensor, and at most `limit` rows on from the sequence's start.
  struct Span {
    Value head, row, end;
  };
  Span spanOf(Builder& b, Place at, Value limit = {}) const;

  /// The tensor that holds the rows.
  [[nodiscard]] Value stored() const;

private:
  mlir::Operation* mover_ = nullptr;
  Value start_, length_; ///< of its region
};

/// Whether a tensor is a view whose rows must be found a few at a time.
inline bool isGathered(Value tensor) { return isView(tensor) && !PackedRows::of(tensor); }

/// Whether an op's result goes to one buffer: as it is, or packed by its only user.
bool fillsOneBuffer(mlir::Operation* op);

} // namespace attnc
