// Derivatives of scalar code. A null value stands for zero throughout.
#pragma once

#include "compiler/support/Builder.h"
#include "compiler/support/Refusal.h"

namespace attnc::gradient {

Value plus(Builder& b, Value x, Value y);
Value minus(Builder& b, Value x, Value y);
Value times(Builder& b, Value x, Value y);
Value orZero(Builder& b, Value x);

/// A product, as the factors that depend on any of `variables` and those that don't. Here a null
/// value stands for one.
struct Factors {
  Factors(Builder& b, Value product, mlir::ValueRange variables);
  Value varying, uniform;
};

/// Whether `value` is finite, whatever `variables` are.
bool isBounded(Value value, mlir::ValueRange variables, int depth = 0);

/// A region's ops, cloned and folded at the builder's position.
class Inlined {
public:
  /// Without `checks`, each `attn.nan_if` is left out: a softmax's LSE already holds that NaN.
  Inlined(Builder& b, mlir::Region& region, mlir::ValueRange arguments, bool checks = true);

  /// What stands for a value of the region.
  Value operator[](Value original) const { return mapping_.lookupOrDefault(original); }
  [[nodiscard]] Value result() const { return (*this)[block_.back().getOperand(0)]; }

  /// Of the result, or `of` another value, by an argument or a look-up of the region. It goes
  /// forward from the variable, so a branch that isn't taken adds no NaN.
  Value derivative(Value variable, Value of = {});

private:
  Builder& b_;
  mlir::Block& block_;
  mlir::IRMapping mapping_;
};

} // namespace attnc::gradient
