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

/// Where the region takes its two products only as `s c + x` and `t - y`, with a uniform `c`, and
/// `byColumn` is `x` and `y`: makes it take `s + x / c` and `t - y` as its products instead, and
/// gives those two addends. Otherwise changes and gives nothing.
Values takeAddends(mlir::Region& region, mlir::ValueRange byColumn);

} // namespace attnc
