// The meaning of the ops of stages 1 and 2. Each computes any box of its result from a box of each
// operand, so that no tensor need be whole in memory. A new op needs a case in both functions.
#pragma once

#include "compiler/interpreter/Scope.h"

namespace attnc::interpreter {

/// Part of a tensor.
struct Piece {
  Box box;
  Array values;
};

/// For each tensor operand of the op that defines `result`, the box from which `box` is computed.
/// Those operands come before any scalar. A gather asks for none, and reads its source in memory.
llvm::SmallVector<Box, 3> operandBoxes(mlir::Value result, const Box& box, const Scope& scope);

/// Computes a box that isn't empty, from the pieces that `operandBoxes` asked for.
Array computeBox(mlir::Value result, const Box& box, llvm::ArrayRef<Piece> operands,
                 const Scope& scope);

} // namespace attnc::interpreter
