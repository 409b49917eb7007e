// Runs scalar code. Each op is applied once, to whole arrays.
#pragma once

#include "compiler/interpreter/Scope.h"

namespace attnc::interpreter {

/// If `op` is a scalar op, an `attn.dim` or reads a table, binds its results and gives true.
bool evaluateScalarOp(mlir::Operation* op, Scope& scope);

/// What a region yields for `arguments`, broadcast to the rows and columns of `box`. The box also
/// gives `attn.index` its values.
Array evaluateRegion(mlir::Region& region, llvm::ArrayRef<Array> arguments, const Box& box,
                     const Scope& outer);

/// The same, for each operand of a terminator that has several.
llvm::SmallVector<Array, 4> evaluateResults(mlir::Region& region, llvm::ArrayRef<Array> arguments,
                                            const Box& box, const Scope& outer);

} // namespace attnc::interpreter
