// ScheduleKernels. Needs: stage 3 kernels. Gives: kernels with a grid, roles, rings and fences, in
// the family that their schedule names, whose ops each have one way to run.
#include "compiler/choose/Attribute.h"
#include "compiler/passes/Passes.h"
#include "compiler/schedule/Families.h"

using namespace mlir;

namespace attnc {
namespace {

/// The schedule's tile sizes are already in the IR, and the two must agree.
LogicalResult verifyBands(const KernelParts& parts, const Schedule& schedule, Family family) {
  tile::ItemsOp items = parts.items;
  const bool hopper = schedule.family == Family::Hopper;
  if (!hopper && needsWarpgroups(schedule.loop))
    return items.emitOpError("can't be scheduled: its loop needs family=hopper");
  if (items.getStep() != static_cast<uint64_t>(schedule.blockM) ||
      schedule.blockM % schedule.bandRows != 0 || (hopper && family != Family::Hopper) ||
      (hopper ? schedule.bandRows != 64 || schedule.instances() > 4 : schedule.bandRows > 32))
    return items.emitOpError() << "has " << items.getStep()
                               << " rows, which the schedule's family, blockM and bandRows don't "
                                  "share out among warps";
  const WalkResult walk = items.walk([&](Operation* op) -> WalkResult {
    for (const Value result : op->getResults()) {
      const tile::Matrix matrix = tile::matrixOf(result);
      if (matrix.rows <= 1 || KernelParts::loadOf(result)) continue;
      if (matrix.rows != schedule.blockM)
        return op->emitOpError("can't be scheduled: a tile in registers has the item's rows");
      if (matrix.columns > kMaxProductColumns &&
          matrix.columns % (64 * int64_t{schedule.columnSplits}) != 0)
        return op->emitOpError("can't be scheduled: its columns don't split into panels of 64");
    }
    return success();
  });
  return failure(walk.wasInterrupted());
}

int64_t widestSums(const KernelParts& parts) {
  int64_t columns = 0;
  for (const Value sums : parts.loop->getResults())
    columns = std::max(columns, tile::matrixOf(sums).columns);
  return columns;
}

LogicalResult scheduleKernel(tile::KernelOp kernel, const Gpu* target) {
  const Gpu* gpu = gpuOf(kernel);
  if (gpu == nullptr || (target != nullptr && failed(verifyTarget(kernel, *gpu, *target))))
    return failure();
  if (choosesKeys(kernel)) return scheduleChoosing(kernel, *gpu);
  const std::optional<KernelParts> parts = KernelParts::of(kernel);
  if (!parts) return failure();
  const auto rows = static_cast<int>(tile::ItemsOp(parts->items).getStep());
  const bool byWarpgroups = gpu->family == Family::Hopper && rows % 64 == 0;
  const Schedule pointwise{.family = byWarpgroups ? Family::Hopper : Family::Ampere,
                           .blockM = rows,
                           .bandRows = byWarpgroups ? 64 : 16};
  const std::optional<ChosenSchedule> chosen =
      parts->loop ? readSchedule(kernel, kernel.getSchedule(), widestSums(*parts))
                  : ChosenSchedule{pointwise, gpu};
  if (!chosen || failed(verifyBands(*parts, chosen->schedule, gpu->family))) return failure();

  if (!parts->dqProducts.empty() && fusedGradients(chosen->schedule.loop) < 2)
    return parts->dqProducts.front()->emitOpError("can be scheduled only in a loop with dQ");

  if (parts->outerColumns != 0 && chosen->schedule.family != Family::Hopper)
    return kernel.emitOpError("sets sums aside, so it can be scheduled only on Hopper");

  Builder b(named("", kernel.getLoc()), kernel);
  const WorkOrder order(b, *parts, chosen->schedule, *gpu);
  if (!parts->loop)
    schedulePointwise(b, *parts, chosen->schedule, order);
  else if (chosen->schedule.family == Family::Ampere)
    scheduleForAmpere(b, *parts, chosen->schedule, order, *gpu);
  else if (failed(scheduleForHopper(b, *parts, chosen->schedule, order)))
    return failure();
  kernel.erase();
  return success();
}

} // namespace

LogicalResult scheduleKernels(attn::GraphOp graph, const LoweringOptions& options) {
  simplify(graph);
  // Attentions go first, since they may take work from the pointwise kernels beside them.
  for (const bool pointwise : {false, true})
    for (const tile::KernelOp kernel :
         llvm::filter_to_vector(graph.getOps<tile::KernelOp>(), [&](tile::KernelOp kernel) {
           return !kernel.getGrid() && kernel.getSchedule().getFields().empty() == pointwise;
         }))
      if (failed(scheduleKernel(kernel, options.gpu))) return failure();
  simplify(graph);
  planInKernels(graph);
  llvm::for_each(graph.getOps<tile::KernelOp>(), countSweeps);
  listFacts(graph);
  simplify(graph);
  llvm::for_each(graph.getOps<tile::KernelOp>(), selectInstructions);
  markOverlaps(graph);
  return success();
}

} // namespace attnc
