// Finds the parts of a score region that can be worked out ahead of the rest.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

/// Adds the ops of another region to `region`, where it lacks them, and gives that one's result.
/// The other takes the first argument and the four indices.
Value mergeInto(mlir::Region& region, mlir::Region& other);

/// The last values of f32 or i32 on the way to `roots` that take a look-up or a random number by
/// `index`, and depend on none of `others`.
Values sharedAlong(mlir::Region& region, mlir::ValueRange roots, Value index,
                   mlir::ValueRange others);

/// The last f32 through which all that `roots` take of the region's first argument passes, short of
/// any second product. Null if that is the argument itself.
Value narrowestPoint(mlir::Region& region, mlir::ValueRange roots);

} // namespace attnc
