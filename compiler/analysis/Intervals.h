// Evaluates a scalar region over intervals of its indices, by emitting the code that does so.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

/// Inclusive bounds on a number, or on a condition (false < true). Integer bounds are i32 where
/// they can't overflow it, and otherwise i64.
struct Interval {
  Value low, high;
  double magnitude = 0; ///< neither bound's absolute value can pass this

  /// Nothing is known of a value without bounds.
  explicit operator bool() const { return static_cast<bool>(low); }
};

/// Indices `first` to `last`, which lie between two neighbouring multiples of `count`.
struct IndexRange {
  Value first, last;
  int64_t count = 0;
};

/// Of an input's elements from `first` to `last`, by its summary in such cells. `b` stands in a
/// kernel.
Interval rangeIn(Builder& b, Value table, llvm::ArrayRef<int64_t> cell, mlir::ValueRange first,
                 mlir::ValueRange last);

class Intervals {
public:
  /// Emits at the builder's position. Values from outside `block` are single points.
  Intervals(Builder& builder, mlir::Block& block) : b_(builder), block_(block) {}

  /// Gives an argument of the block one index, or a range of them.
  void setPoint(Value argument, Value index);
  void setRange(Value argument, IndexRange range);
  void setUnknown(Value argument);
  void setReals(Value argument, Interval bounds);

  /// From here on, arithmetic on 64-bit values assumes them to be modest. Every interval then holds
  /// only where isSound() does.
  void assumeModest() { sound_ = b_.boolean(true); }
  Value isSound() { return sound_ ? sound_ : b_.boolean(true); }

  /// Follows arithmetic on floats too, whose bounds may then be off by its rounding.
  void allowRounding() { isRough_ = true; }

  /// May be too wide, never too narrow. A condition always has bounds.
  Interval of(Value value);

  /// The interval of a single value that is already computed.
  Interval point(Value value);
  Interval add(Interval a, Interval c);
  Interval multiply(Interval a, Interval c);
  Interval constant(int64_t value);

private:
  Interval evaluate(mlir::Operation* op);
  Interval compare(mlir::arith::CmpIPredicate predicate, Interval a, Interval c);
  Interval divide(mlir::Operation* op, Interval a, Value divisor);
  Interval remainder(Interval a, Value divisor, bool floored);
  /// For an op that takes or gives floats.
  Interval evaluateReal(mlir::Operation* op);
  Interval compareReals(mlir::arith::CmpFPredicate predicate, Interval a, Interval c);
  Interval lookUp(attn::LookupOp op);
  /// How far an index moves while the ranges are crossed, roughly.
  int64_t spanOf(Value index);
  Interval modest(Interval a, double magnitude);
  Interval negate(Interval a);
  /// Converts both to a type that also holds a result of `magnitude`; false if none does.
  bool widen(Interval& a, Interval& c, double magnitude = 0);

  Builder& b_;
  mlir::Block& block_;
  mlir::IRMapping points_;
  Values ranges_;
  llvm::DenseMap<Value, int64_t> spans_;
  Value sound_;
  bool isRough_ = false;
  llvm::DenseMap<Value, Interval> known_;
};

} // namespace attnc
