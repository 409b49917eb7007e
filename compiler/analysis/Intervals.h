// Evaluates a scalar region over intervals of its indices, by emitting the code that does so.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

/// Inclusive bounds on an integer, or on a condition (false < true). Integer bounds are i32 where
/// they can't overflow it, and otherwise i64.
struct Interval {
  Value low, high;
  double magnitude = 0; ///< neither bound's absolute value can pass this

  /// Nothing is known of a value without bounds.
  explicit operator bool() const { return static_cast<bool>(low); }
};

class Intervals {
public:
  /// Emits at the builder's position. Values from outside `block` are single points.
  Intervals(Builder& builder, mlir::Block& block) : b_(builder), block_(block) {}

  /// Gives an argument of the block one index, or a range of them.
  void setPoint(Value argument, Value index);
  void setRange(Value argument, Value first, Value last);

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
  Interval remainder(Interval a, Value divisor);
  Interval negate(Interval a);
  /// Converts both to a type that also holds a result of `magnitude`; false if none does.
  bool widen(Interval& a, Interval& c, double magnitude = 0);

  Builder& b_;
  mlir::Block& block_;
  mlir::IRMapping points_;
  Values ranges_;
  llvm::DenseMap<Value, Interval> known_;
};

} // namespace attnc
