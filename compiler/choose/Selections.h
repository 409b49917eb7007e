// An attn.selection's problem and schedule, as the IR holds them.
#pragma once

#include "compiler/choose/SelectionSpec.h"
#include "dialect/tile/Tile.h"

namespace attnc {

/// Reports a selection whose operands no schedule can take.
std::optional<SelectionProblem> problemOf(attn::SelectionOp op);

/// Gives it a whole schedule, and the codes that the GPU can multiply. Unless it `takesFields`, it
/// heeds only the family of the `fixed` ones.
mlir::LogicalResult scheduleSelection(attn::SelectionOp op, const Gpu& gpu,
                                      const std::string& fixed, bool takesFields);

} // namespace attnc
