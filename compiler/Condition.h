// The conditions that a graph `requires` of its sizes and scalars. Free of MLIR.
#pragma once

#include "compiler/Signature.h"

namespace attnc {

/// Throws Error (InvalidGraph) for a condition that doesn't parse, or names what isn't an input's.
void verifyConditions(const Signature& signature);

/// Throws Error (InvalidArgument), with the values, for the first condition that these break.
void checkConditions(const Signature& signature, std::span<const std::int64_t> symbols,
                     std::span<const double> scalars);

} // namespace attnc
