// An LSE near -1e9 has no bits left for the count of keys, which a sink of that size must be
// weighed against. So an epilogue also takes the residual: what the LSE's rounding to f32 has lost.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

/// Up to here, an LSE's rounding changes the weights by under 2^-16.
inline constexpr float kPreciseLse = 256;

/// Gives an epilogue a third argument, the residual, and adds that to each difference with the LSE.
Value takeResidual(mlir::Region& epilogue);

/// Of `lse`, which is shift + log(total).
Value residualOf(Builder& b, Value lse, Value shift, Value total);

} // namespace attnc
