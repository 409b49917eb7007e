// Solves a mask for the key index. A mask is a conjunction; each term of the form
// `j < f(b, h, i)` or `j >= f(b, h, i)` is a bound, and the other terms are its remainder.
#pragma once

#include "compiler/analysis/Intervals.h"

namespace attnc {

/// Rows `first` to `last` of one batch and head.
struct RowRange {
  Value batch, head, first, last;
  int64_t count = 0; ///< as in an IndexRange
};

/// Intervals over one tile, for a block whose last four arguments are a score's indices. They
/// assume 64-bit values to be modest.
Intervals intervalsOver(Builder& b, mlir::Block& block, RowRange rows, IndexRange keys);

/// Keys from `begin` up to `end`. A missing `begin` is 0.
struct KeyRange {
  Value begin, end;
};

class MaskBounds {
public:
  /// `mask` takes the batch, head, query and key index.
  explicit MaskBounds(mlir::Region& mask);

  [[nodiscard]] bool boundsKeys() const { return !begins_.empty() || !ends_.empty(); }
  [[nodiscard]] bool hasBegin() const { return !begins_.empty(); }
  [[nodiscard]] bool beginFollowsRow() const { return followsRow(begins_); }
  [[nodiscard]] bool endFollowsRow() const { return followsRow(ends_); }
  /// Whether the bounds are the same in all heads, and look nothing up by the row.
  [[nodiscard]] bool hasPlainBounds() const;
  [[nodiscard]] bool hasRemainder() const { return !remainder_.empty(); }
  [[nodiscard]] mlir::ValueRange remainder() const { return remainder_; }

  /// By the bounds alone: the keys that some of the rows see, and those that all of them see. All
  /// four values lie from 0 to `keys`.
  struct Reach {
    KeyRange some, all;
  };
  Reach reach(Builder& b, RowRange rows, Value keys) const;

  /// By the bounds alone, exactly the keys that one row sees.
  KeyRange ofRow(Builder& b, Value batch, Value head, Value row, Value keys) const;

  /// For each term of the remainder, whether it holds everywhere in a tile (`low`), and may hold
  /// anywhere (`high`).
  llvm::SmallVector<Interval> termsOver(Builder& b, RowRange rows, IndexRange keys) const;

private:
  /// constant + the sum of factor * value, over values that don't depend on the key.
  struct Sum {
    int64_t constant = 0;
    llvm::SmallVector<std::pair<int64_t, Value>> terms;
  };

  [[nodiscard]] bool followsRow(llvm::ArrayRef<Sum> bounds) const;
  bool solve(Value condition);
  bool collect(Value value, int64_t factor, Sum& sum, int64_t& keyFactor, int& steps) const;
  Reach evaluate(Builder& b, Intervals& intervals, Value keys) const;

  mlir::Block& block_;
  llvm::SmallVector<Sum> begins_, ends_;
  Values remainder_;
};

} // namespace attnc
