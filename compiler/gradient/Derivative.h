// Derivatives of scalar code. A null value stands for zero throughout.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc::gradient {

/// Thrown for a gradient that can't be derived, and reported by the pass.
struct Refusal {
  mlir::Location location;
  std::string reason;
};

Value plus(Builder& b, Value x, Value y);
Value minus(Builder& b, Value x, Value y);
Value times(Builder& b, Value x, Value y);
Value orZero(Builder& b, Value x);

/// A region's ops, cloned and folded at the builder's position.
class Inlined {
public:
  Inlined(Builder& b, mlir::Region& region, mlir::ValueRange arguments);

  /// What stands for a value of the region.
  Value operator[](Value original) const { return mapping_.lookupOrDefault(original); }
  [[nodiscard]] Value result() const { return (*this)[block_.back().getOperand(0)]; }

  /// Of the result, by an argument or a look-up of the region. It goes forward from the variable,
  /// so a branch that isn't taken adds no NaN.
  Value derivative(Value variable);

private:
  Builder& b_;
  mlir::Block& block_;
  mlir::IRMapping mapping_;
};

} // namespace attnc::gradient
