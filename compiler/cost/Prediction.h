// The time of a launch whose sizes are known. Pure functions, free of MLIR.
#pragma once

#include "compiler/cost/Constants.h"
#include "compiler/explain/Explanation.h"

namespace attnc {

/// Sets the cycles and seconds of each attention, and the seconds of the whole.
void predictTime(Explanation& explanation, const Gpu& gpu, const Constants& constants = {});

} // namespace attnc
