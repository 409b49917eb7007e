// TileAttention. Needs: every attention has a schedule. Gives: a kernel for each fused op, which
// loops over work items. An attention's has an inner loop over blocks of keys, which runs at least
// once.
#include "compiler/passes/Passes.h"
#include "compiler/schedule/Attribute.h"
#include "compiler/tiling/ItemKernel.h"

using namespace mlir;

namespace attnc {

LogicalResult tileAttention(attn::GraphOp graph, const LoweringOptions& options) {
  const Gpu* gpu = options.gpu;
  for (attn::AttentionOp op : llvm::make_early_inc_range(graph.getOps<attn::AttentionOp>())) {
    const std::optional<Problem> problem = problemOf(op);
    const std::optional<ChosenSchedule> chosen =
        problem ? readSchedule(op, op.getScheduleAttr()) : std::nullopt;
    if (!problem || !chosen) return failure();
    gpu = chosen->gpu;
    if (const std::optional<Misfit> misfit = misfitOf(*problem, chosen->schedule, *gpu))
      return op.emitError(misfit->reason);
    tileAttentionOp(op, *problem, chosen->schedule, *gpu);
  }
  for (attn::RowsOp op : llvm::make_early_inc_range(graph.getOps<attn::RowsOp>())) {
    if (gpu == nullptr) return op.emitError("tiling needs a GPU's name");
    tileRowsOp(op, gpu->name);
  }
  if (auto left = graph.getOps<attn::ScatterOp>(); !left.empty())
    return (*left.begin())
        .emitOpError("must take the result of an attn.attention or attn.rows here");
  simplify(graph);
  return success();
}

} // namespace attnc
