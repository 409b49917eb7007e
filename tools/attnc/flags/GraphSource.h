// The text of the graph that a command works on: a file's, or a standard graph's.
#pragma once

#include "runtime/bundle/Request.h"
#include "tools/attnc/flags/Options.h"

#include <string>
#include <vector>

namespace attnc::cli {

struct GraphSource {
  std::string text;
  std::string name;                      ///< for diagnostics
  std::optional<std::string> kind;       ///< of layer, where a model has several
  std::optional<StandardGraph> standard; ///< what the text was built from, if it is no file's

  [[nodiscard]] KernelRequest request() const {
    return standard ? KernelRequest{*standard} : KernelRequest{text};
  }
};

/// The sizes of a standard graph where neither a flag nor a model gives them.
struct DefaultSizes {
  std::int64_t heads = 0;
  std::int64_t seq = 0;
};
inline constexpr DefaultSizes kSizesToCompile{.heads = 16, .seq = 4096};
inline constexpr DefaultSizes kSizesToRun{.heads = 4, .seq = 256};

GraphSource readGraph(const std::string& path);

/// The standard graph, with the sizes as its hints.
GraphSource buildStandardGraph(const GraphOptions& options, DefaultSizes defaults);

/// The graphs to compile: the file's, or one for each kind of layer.
std::vector<GraphSource> sourcesOf(const GraphOptions& options);

/// A graph file leaves no room for the flags that describe a standard graph. Sizes and the scale
/// are arguments of a run, so they don't count `whenRunning`.
void refuseFlagsBesideFile(const GraphOptions& options, bool whenRunning);

} // namespace attnc::cli
