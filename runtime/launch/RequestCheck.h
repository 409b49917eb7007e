// The checking mode: reads a launch's offsets, lengths and page table, which the launch only
// clamps.
#pragma once

#include "compiler/frontend/standard/StandardGraph.h"

namespace attnc {

/// Throws Error, naming the first request at fault. `signature` is that of `graph`. With a
/// `device`, waits for it and reads its memory; else the tensors are on the host.
void checkRequests(const StandardGraph& graph, const Signature& signature,
                   const Arguments& arguments, std::optional<int> device);

} // namespace attnc
