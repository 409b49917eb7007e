// A tile scheduler's launch takes some microseconds, which is much of a small batch's time. So a
// kernel with KV splits plans a few requests itself, and the scheduler is left with large batches.
#include "compiler/schedule/Families.h"

using namespace mlir;

namespace attnc {
namespace {

void planIn(tile::KernelOp kernel, tile::SplitOp split) {
  for (tile::StartOp start : kernel.getOps<tile::StartOp>()) start.setHolds(true);
  Builder b(named("", kernel.getLoc()), *kernel.getOps<tile::RoleOp>().begin());
  auto plan = b.make<tile::PlanOp>("plan", split.getBatches(), split.getWorkers(), split.getHeads(),
                                   split.getPartials(), split.getItems(), split.getMerges(),
                                   split.getStep(), split.getWhole());
  for (auto [from, to] : llvm::zip(split->getRegions(), plan->getRegions())) {
    IRMapping mapping;
    from.cloneInto(&to, mapping);
  }
  for (OpOperand& use : llvm::make_early_inc_range(split.getItems().getUses())) {
    if (isa<tile::EntryOp>(use.getOwner())) use.set(plan.getList());
    if (auto count = dyn_cast<attn::LookupOp>(use.getOwner()))
      count.replaceAllUsesWith(plan.getCount());
  }
  split.setMany(true);
}

} // namespace

void planInKernels(attn::GraphOp graph) {
  for (tile::SplitOp split : graph.getOps<tile::SplitOp>())
    for (Operation* user : split.getItems().getUsers())
      if (isa<tile::EntryOp>(user)) {
        planIn(user->getParentOfType<tile::KernelOp>(), split);
        break;
      }
}

} // namespace attnc
