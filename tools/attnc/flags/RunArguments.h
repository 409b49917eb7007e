// The run-time sizes and scalars that `attnc run` gives a graph.
#pragma once

#include "runtime/launch/Binding.h"
#include "tools/attnc/flags/Options.h"

namespace attnc::cli {

/// From the flags, else from the graph's hints. Where `stored` has the values that an input file
/// gives, those hold, and a flag must agree with them. Without it, a packed length is that of the
/// longest request.
SymbolValues chooseSymbols(const Signature& signature, const RunOptions& options,
                           const std::optional<SymbolValues>& stored);

/// From the flags, else from the graph's defaults.
std::vector<double> chooseScalars(const Signature& signature, const RunOptions& options);

} // namespace attnc::cli
