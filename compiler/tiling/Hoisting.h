// Finds the parts of a score region that can be worked out ahead of the rest.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

/// The last values of f32 or i32 on the way to `roots` that take a look-up or a random number by
/// `index`, and depend on none of `others`.
Values sharedAlong(mlir::Region& region, mlir::ValueRange roots, Value index,
                   mlir::ValueRange others);

/// The last f32 through which all that `roots` take of the region's first argument passes, short of
/// any second product. Null if that is the argument itself.
Value narrowestPoint(mlir::Region& region, mlir::ValueRange roots);

} // namespace attnc
