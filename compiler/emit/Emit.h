// Turns a scheduled graph into CUDA C++ and a launch plan. Each op becomes the primitive of
// templates/ that its types and attributes name.
#pragma once

#include "compiler/Compiler.h"
#include "dialect/tile/Tile.h"

namespace attnc {

/// Reports, through the context's diagnostics, a graph that isn't scheduled or doesn't fit `gpu`.
std::optional<EmittedCode> emitGraph(attn::GraphOp graph, const Gpu& gpu);

} // namespace attnc
