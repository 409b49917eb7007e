// Runs a graph of any stage on the CPU.
#pragma once

#include "compiler/Signature.h"
#include "dialect/attn/Attn.h"

namespace attnc {

/// Runs a verified graph on host memory. It changes neither the IR nor its context, so many threads
/// may run one graph at once. Throws Error, which names the op and the cause, if the program
/// faults.
void interpretGraph(attn::GraphOp graph, const Arguments& arguments);

} // namespace attnc
