// The ops of a scheduled graph that each become a launch.
#pragma once

#include "dialect/tile/Tile.h"

namespace attnc {

/// Marks a launch that needn't wait for those before it until it ends.
inline constexpr llvm::StringLiteral kOverlaps = "overlaps";

/// Where every cell is one integer, a table is its own summary.
inline bool isComputed(tile::SummaryOp summary) {
  return !summary.getTable().getType().getElementType().isInteger() ||
         llvm::any_of(summary.getCell(), [](int64_t size) { return size > 1; });
}

/// In their order, in which the summaries come first.
inline llvm::SmallVector<mlir::Operation*> launchesOf(attn::GraphOp graph) {
  llvm::SmallVector<mlir::Operation*> launches;
  for (const tile::SummaryOp summary : graph.getOps<tile::SummaryOp>())
    if (isComputed(summary)) launches.push_back(summary);
  for (mlir::Operation& op : *graph.getBody())
    if (llvm::isa<tile::KernelOp, tile::SchedulerOp, tile::SplitOp, tile::MergeOp, tile::ClearOp,
                  tile::ConvertOp, tile::WidenOp, tile::TransposeOp>(op))
      launches.push_back(&op);
  return launches;
}

} // namespace attnc
