// Values are named through their locations, so that names reach dumps and emitted code.
#pragma once

#include "dialect/tile/Tile.h"

namespace attnc {

/// `location` under another name.
mlir::Location named(llvm::StringRef name, mlir::Location location);

/// The name that a value was given, or nothing.
llvm::StringRef nameOf(mlir::Value value);
/// The same, but a branch's result with none has that of what the branch passes on.
llvm::StringRef nameThrough(mlir::Value value);

/// Names a block argument, or the op that defines `value`.
mlir::Value setName(mlir::Value value, llvm::StringRef name);

} // namespace attnc
