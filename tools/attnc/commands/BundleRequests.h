// Which kernels `attnc bundle` compiles.
#pragma once

#include "runtime/bundle/Request.h"
#include "tools/attnc/flags/Options.h"

namespace attnc::cli {

struct Wanted {
  KernelRequest request;
  std::string source;    ///< the file, or the line of one, that asked for it
  bool isStored = false; ///< it comes from --from
};

/// Those of --from, then those of the graph, if there is one or no --from. Throws Error.
std::vector<Wanted> wantedBy(const BundleOptions& options);

} // namespace attnc::cli
