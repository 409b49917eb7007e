// The time of a launch whose sizes are known. Pure functions, free of MLIR.
#pragma once

#include "compiler/explain/Explanation.h"

namespace attnc {

/// Of the SM that finishes an attention's kernel last.
double predictCycles(const AttentionFacts& facts, const Gpu& gpu);

/// Seconds for that kernel, and for those that prepare its operands and finish its results. Needs
/// `facts.cycles`.
double predictSeconds(const AttentionFacts& facts, const Gpu& gpu);

/// Seconds for a kernel that passes once over its tensors.
double predictPass(const Traffic& traffic, const Gpu& gpu);

} // namespace attnc
