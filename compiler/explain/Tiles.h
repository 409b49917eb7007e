// Runs the tests by which a kernel skips and masks tiles, on the CPU.
#pragma once

#include "compiler/explain/Explanation.h"
#include "compiler/interpreter/Scope.h"

namespace attnc {

/// Scalars take their defaults, and requests are as long as they can be. A term of the mask that
/// needs more hides nothing.
TileMap judgeTiles(attn::AttentionOp op, const interpreter::Symbols& symbols,
                   const AttentionFacts& facts);

} // namespace attnc
