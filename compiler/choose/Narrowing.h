// Lets an attention multiply 8-bit codes as they are, where a GPU's tensor cores can.
#pragma once

#include "compiler/choose/Fields.h"
#include "dialect/attn/Attn.h"

namespace attnc {

/// Whether a value of a score region is a product whose second factor is the same for a whole head.
bool isUniformlyScaled(mlir::Value score);

/// Whether weights in e4m3 will do.
bool takesByteWeights(attn::AttentionOp op);

/// Makes the codes of dequantized queries and keys the op's operands, and those of its values too
/// where it can. Does nothing to codes that are gathered or have scales.
void narrowOperands(attn::AttentionOp op, const Gpu& gpu, const FixedFields& fixed);
/// The same for a selection that runs on Hopper's warpgroups, where both operands are e4m3.
void narrowOperands(attn::SelectionOp op);

} // namespace attnc
