// `--model` and `--layer`, turned into the flags that they stand for.
#pragma once

#include "tools/attnc/flags/Options.h"

namespace attnc::cli {

/// Fills in what the flags leave open from --model, and notes what that leaves out. Gives a graph's
/// options for each kind of layer that differs from the others, or for the one that --layer names.
/// `defaultSeq` is the command's length where no flag gives one.
std::vector<GraphOptions> withModel(const GraphOptions& flags, std::int64_t defaultSeq);

} // namespace attnc::cli
