// The meaning of each scalar op, applied to whole arrays.
#pragma once

#include "compiler/interpreter/Array.h"
#include "dialect/attn/ScalarOps.h"

namespace attnc::interpreter {

/// A comparison, as the outcomes for which it holds.
struct Comparison {
  bool less = false, equal = false, greater = false, unordered = false;
  bool isUnsigned = false;
};

struct ScalarOp {
  attn::ScalarKind kind; ///< any but Constant
  DType result;
  Comparison comparison; ///< for CmpI and CmpF
};

/// Sizes of 1 broadcast. Integers wrap, a division by zero gives zero, too long a shift moves every
/// bit out, and a float that no integer can hold saturates.
Array applyElementwise(const ScalarOp& op, Arrays operands);

} // namespace attnc::interpreter
