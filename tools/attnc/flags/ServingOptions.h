// What the serving flags mean for the standard graph.
#pragma once

#include "tools/attnc/flags/Options.h"

namespace attnc::cli {

/// Sets the layouts and the formats, in a graph that has its type and its head sizes.
void setServing(StandardGraph& graph, const ServingOptions& options);

// Each of these reads the value of `flag`, or throws Error.
CacheType parseCacheType(std::string_view flag, std::string_view text);
CacheScales parseCacheScales(std::string_view flag, std::string_view text);

} // namespace attnc::cli
