// Kernels that stream nothing need no shared memory, and differ little between the families.
#include "compiler/schedule/Band.h"
#include "compiler/schedule/Families.h"

using namespace mlir;

namespace attnc {

void schedulePointwise(Builder& b, const KernelParts& parts, const Schedule& schedule,
                       const WorkOrder& order) {
  const int warps = schedule.bandRows / static_cast<int>(tile::kWarpRows);

  auto kernel = tile::KernelOp::create(b, tile::KernelOp(parts.kernel).getSchedule(), order.total(),
                                       1, IntegerAttr());
  b.enter(kernel.getBodyRegion());
  if (warps > 1) tile::StartOp::create(b); // only Hopper has warpgroups, and dependent launches
  auto role = tile::RoleOp::create(b, "rows", schedule.bands(), warps, IntegerAttr(), false);
  Band band(b, parts, schedule, b.enter(role.getBodyRegion(), {"band"})->getArgument(0));
  order.whenBusy(b, [&] {
    const Item item = order.item(b, b.make<tile::CtaOp>("workIndex"));
    band.begin(item, order.rowsFrom(b, item.batch, item.head, b.add(item.row, band.rowOffset()),
                                    schedule.bandRows));
  });
}

} // namespace attnc
