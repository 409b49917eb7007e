// IR to and from text, with the values' names kept.
#pragma once

#include "dialect/tile/Tile.h"

#include <llvm/Support/SourceMgr.h>
#include <mlir/IR/BuiltinOps.h>

namespace attnc {

/// Parses and verifies a module of one graph from the main buffer of `sources`. Reports what is
/// wrong through the context's diagnostics.
mlir::OwningOpRef<mlir::ModuleOp> parseGraph(const llvm::SourceMgr& sources,
                                             mlir::MLIRContext& context);

/// The graph of a module that parseGraph accepted.
attn::GraphOp graphOf(mlir::ModuleOp module);

std::string printGraph(attn::GraphOp graph);

/// Refuses text that is too long or too deeply nested to parse safely, and strips a byte-order
/// mark. Throws Error.
std::string_view screenGraphText(std::string_view text, std::string_view fileName);

} // namespace attnc
