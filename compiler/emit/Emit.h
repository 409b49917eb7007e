// Turns a scheduled graph into CUDA C++ and a launch plan. It decides nothing: each op becomes one
// call to a primitive of templates/.
#pragma once

#include "compiler/Compiler.h"
#include "dialect/tile/Tile.h"

namespace attnc {

/// Reports, through the context's diagnostics, a graph that isn't scheduled or doesn't fit `gpu`.
std::optional<EmittedCode> emitGraph(attn::GraphOp graph, const Gpu& gpu);

} // namespace attnc
