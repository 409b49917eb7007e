// The Hopper family. Each SM runs one persistent block: a producer thread picks work items and
// feeds shared memory through TMA, and consumer warpgroups take turns on the tensor cores.
#include "compiler/schedule/hopper/Hopper.h"

#include "compiler/schedule/Families.h"
#include "compiler/support/Places.h"

#include <numeric>

using namespace mlir;

namespace attnc {
namespace {

/// A tail's result goes to the next tail, or to the next round, and nowhere else.
bool isTail(tile::MatmulOp matmul) {
  if (!matmul.getAddend() || !matmul->hasOneUse() || KernelParts::loadOf(matmul.getA()))
    return false;
  Operation* user = *matmul->user_begin();
  auto next = dyn_cast<tile::MatmulOp>(user);
  return user == matmul->getBlock()->getTerminator() || (next && isTail(next));
}

LogicalResult sortMatmuls(HopperPlan& plan) {
  for (tile::MatmulOp matmul : plan.parts.matmuls) {
    const bool relays =
                   (plan.schedule.loop == Loop::SharedP || plan.schedule.loop == Loop::DkDvSplit),
               inOrder = isBackward(plan.schedule.loop);
    const bool startsAnew =
        !matmul.getAddend() || (inOrder && plan.schedule.loop == Loop::DkDvDqWarpgroup &&
                                tile::matrixOf(matmul.getAddend()).rows == 1);
    const bool head = KernelParts::loadOf(matmul.getA()) && startsAnew && plan.tails.empty();
    const tile::LoadOp load = KernelParts::loadOf(matmul.getB());
    auto feeds = [&](const Channel& channel) { return channel.load == load; };
    if (!head && (!isTail(matmul) || (!inOrder && llvm::any_of(plan.early, feeds) != relays)))
      return matmul.emitOpError("can't be scheduled: on Hopper a loop first multiplies resident "
                                "operands, and then accumulates over other loads");
    (head ? plan.heads : plan.tails).push_back(matmul);
    SmallVector<Channel>& channels = head || relays || inOrder ? plan.early : plan.late;
    if (llvm::none_of(channels, feeds)) channels.push_back({load, sharedTypeOf(load)});
  }
  if (plan.heads.empty())
    return plan.parts.kernel->emitOpError(
        "can't be scheduled: on Hopper it must multiply a resident operand");
  for (const tile::LoadOp load : plan.parts.resident)
    plan.resident.push_back({load, sharedTypeOf(load, plan.schedule.bandRows)});
  return success();
}

Value describe(Builder& host, Value tensor, int64_t rows) {
  return host.make<tile::DescribeOp>((nameOf(tensor) + "Map").str(), tensor, rows);
}

Value sourceOf(Builder& host, Value tensor, int64_t rows) {
  constexpr int64_t kSwizzleRows = 8, kWarps = 4, kLanes = 32;
  auto gather = tensor.getDefiningOp<attn::GatherOp>();
  const int64_t run = gather ? runOf(gather, std::gcd(rows / kWarps, kLanes)) : rows;
  return run % kSwizzleRows == 0 && !isDequantized(tensor) ? describe(host, tensor, run) : tensor;
}

void describeTensors(Builder& host, HopperPlan& plan) {
  for (Channel& channel : llvm::concat<Channel>(plan.resident, plan.early, plan.late))
    channel.source = sourceOf(host, channel.load.getSource(), channel.type.getRows());
  if (plan.schedule.storeColumns == 0) return;
  for (Operation* op = plan.parts.loop; op != nullptr; op = op->getNextNode())
    if (auto store = dyn_cast<tile::StoreOp>(op))
      if (attn::isHalf(store.getValue().getType().getElementType()) && !isView(store.getTarget()))
        plan.storeDescriptors[store.getTarget()] =
            describe(host, store.getTarget(), tile::kWarpRows);
}

void declareSharedMemory(Builder& b, HopperPlan& plan) {
  const Schedule& schedule = plan.schedule;
  auto ring = [&](StringRef name, int64_t depth, int64_t bytes, int banks, int readers) {
    return b.make<tile::RingOp>((name + "Ring").str(), depth, bytes, banks, readers,
                                /*lockstep=*/false, IntegerAttr(), IntegerAttr());
  };
  for (Channel& channel : plan.resident) {
    const bool crossed = llvm::any_of(channel.load->getUsers(), llvm::IsaPred<tile::AddProductOp>);
    channel.ring = ring(channel.name(), schedule.queryBuffers, channel.type.getBytes(),
                        schedule.bands(), schedule.instances() / (crossed ? 1 : schedule.bands()));
  }

  // Operands of one size share a ring, in which a spare slot serves them all. But a head's operand
  // then waits for a tail's slot, which leaves too little time to gather it.
  auto streams = llvm::concat<Channel>(plan.early, plan.late);
  const tile::SharedType first = plan.early.front().type;
  Value shared;
  const bool gathersLate =
      schedule.spareSlot != 0 && schedule.stages > 1 && isView(plan.early.front().load.getSource());
  if (!isBackward(schedule.loop) && !gathersLate && llvm::all_of(streams, [&](const Channel& c) {
        return c.type.getBytes() == first.getBytes();
      })) {
    const auto count = static_cast<int64_t>(plan.parts.streamed.size());
    shared = ring("block", count * schedule.stages + schedule.spareSlot, first.getBytes(), 1,
                  schedule.instances());
  }
  for (Channel& channel : streams) {
    const bool hasSpare = &channel == (plan.late.empty() ? &plan.early.front() : &plan.late.back());
    const int depth = schedule.stages + (hasSpare ? schedule.spareSlot : 0);
    channel.ring =
        shared ? shared
               : ring(channel.name(), depth, channel.type.getBytes(), 1, schedule.instances());
  }
  if (!plan.columnValues.empty()) {
    const int64_t bytes =
        (plan.addsColumns() ? tile::kAddendBytes : 4 * std::ssize(plan.columnValues)) *
        tile::matrixOf(plan.columnValues.front().getResult()).columns;
    plan.columnRing = ring("column", kStatisticsSlots, llvm::divideCeilSigned(bytes, 1024) * 1024,
                           1, schedule.instances());
  }
  if (!plan.parts.crossings.empty())
    plan.shareRing = ring(
        "share", kDsSlots, 2 * std::ssize(plan.parts.crossings) * 64 * schedule.bandRows,
        schedule.instances(), schedule.loop == Loop::DkDvDqWarpgroup ? 1 : schedule.instances());
  if (isBackward(schedule.loop) &&
      (schedule.loop == Loop::SharedP || schedule.loop == Loop::DkDvSplit)) {
    const int64_t bytes = tile::matrixOf(plan.tails.front().getA()).columns * 4 * schedule.bandRows;
    plan.relayRing = ring("relay", 1, bytes, 1, 1);
  }
  const auto columns = std::max<int64_t>(
      plan.storeDescriptors.empty() ? 0 : schedule.storeColumns,
      llvm::divideCeilSigned(plan.parts.reserveColumns, tile::kPanelColumns) * tile::kPanelColumns);
  if (columns != 0)
    plan.scratch = b.make<tile::ScratchOp>("staging", 2 * columns * schedule.bandRows,
                                           schedule.instances(), IntegerAttr());
}

void storeByCopyEngine(Builder& b, const HopperPlan& plan, tile::StoreOp store, Value instance) {
  const Value descriptor = plan.storeDescriptors.lookup(store.getTarget());
  if (!descriptor) return;
  const tile::Matrix whole = tile::matrixOf(store.getValue());
  for (int64_t column = 0; column < whole.columns; column += plan.schedule.storeColumns) {
    const int64_t columns = std::min<int64_t>(plan.schedule.storeColumns, whole.columns - column);
    const Value part = b.columnsOf(store.getValue(), column, columns);
    tile::StoreAsyncOp::create(b, part, descriptor, store.getBatch(), store.getHead(),
                               store.getRow(), b.add(store.getColumn(), column), plan.scratch,
                               instance);
  }
  store.erase();
}

} // namespace

void cloneEnding(Builder& b, const HopperPlan& plan, Band& band, Value instance, Value foreign) {
  for (Operation* op = plan.parts.loop->getNextNode(); op != nullptr; op = op->getNextNode()) {
    if (foreign && llvm::any_of(op->getOperands(), [&](Value x) { return dependsOn(x, foreign); }))
      continue;
    band.clone(*op);
    if (isa<tile::StoreOp>(op))
      storeByCopyEngine(b, plan, cast<tile::StoreOp>(b.getBlock()->back()), instance);
  }
}

DenseMap<Value, Value> openStreams(Builder& b, const HopperPlan& plan) {
  DenseMap<Value, Value> ports;
  for (const Channel& channel : llvm::concat<const Channel>(plan.early, plan.late)) {
    const std::string name = nameOf(channel.ring).drop_back(strlen("Ring")).str() + "Port";
    Value& port = ports[channel.ring];
    if (!port) port = b.make<tile::OpenOp>(name, channel.ring, b.i32(0));
  }
  return ports;
}

LogicalResult scheduleForHopper(Builder& b, const KernelParts& parts, const Schedule& schedule,
                                const WorkOrder& order) {
  HopperPlan plan{parts, schedule, order};
  if (failed(sortMatmuls(plan)) || (isBackward(schedule.loop) && failed(planInOrder(plan))))
    return failure();
  const bool relays = (schedule.loop == Loop::SharedP || schedule.loop == Loop::DkDvSplit) &&
                      !isBackward(schedule.loop);
  const std::optional<int64_t> relayed = relays ? relayBytes(plan) : 0;
  if (!relayed) return failure();
  describeTensors(b, plan);
  plan.grid = setName(b.min(order.total(), b.make<tile::ProcessorsOp>("processors")), "blocks");
  if (order.isUneven()) plan.counter = b.make<tile::CounterOp>("counter");

  auto kernel = tile::KernelOp::create(b, tile::KernelOp(parts.kernel).getSchedule(), plan.grid, 1,
                                       IntegerAttr());
  Block* body = b.enter(kernel.getBodyRegion());
  declareSharedMemory(b, plan);
  if (relays)
    plan.relayRing = b.make<tile::RingOp>("relayRing", 1, llvm::alignTo(*relayed, 1024), 1, 1,
                                          /*lockstep=*/false, IntegerAttr(), IntegerAttr());
  tile::StartOp::create(b);

  auto enterRole = [&](StringRef name, int count, int budget, bool solo) {
    b.setInsertionPointToEnd(body);
    auto role = tile::RoleOp::create(
        b, name, count, 4, budget != 0 ? b.getI64IntegerAttr(budget) : IntegerAttr(), solo);
    return b.enter(role.getBodyRegion(), {name})->getArgument(0);
  };
  // One warp can't start all the copies that gathered rows take.
  const bool gathers =
      llvm::any_of(llvm::concat<Channel>(plan.resident, plan.early, plan.late),
                   [](Channel& channel) { return isView(channel.load.getSource()); });
  const bool keepsRows =
      llvm::any_of(llvm::concat<Channel>(plan.early, plan.late), [&](Channel& channel) {
        return isView(channel.load.getSource()) && plan.findsAhead(channel);
      });
  const RoleRegisters registers = roleRegisters(
      schedule, keepsRows                                               ? Needs::ForProducer
                : parts.reserveColumns > kMostWithRoom && !parts.filter ? Needs::ForConsumers
                                                                        : Needs::Usual);
  enterRole("producer", 1, registers.producer, /*solo=*/!gathers);
  buildProducer(b, plan);
  if (relays) {
    for (const bool leads : {true, false}) {
      enterRole(leads ? "leader" : "follower", 1, registers.consumer, false);
      buildRelay(b, plan, leads);
    }
    return success();
  }
  if (schedule.loop == Loop::DkDvDqWarpgroup && plan.shareRing) {
    enterRole("adder", 1, registers.dq, false);
    buildAdder(b, plan);
  }
  const Value instance = enterRole("consumer", schedule.instances(), registers.consumer, false);
  (!isBackward(schedule.loop)                                             ? buildConsumer
   : (schedule.loop == Loop::SharedP || schedule.loop == Loop::DkDvSplit) ? buildDivided
   : schedule.loop == Loop::DkDvDqWarpgroup ? buildStaggered
                                            : buildWhole)(b, plan, instance);
  kernel.walk([&](Operation* op) {
    if (isa<tile::SetAsideOp, tile::TakeBackOp>(op))
      op->insertOperands(op->getNumOperands(), {plan.scratch, instance});
  });
  return success();
}

} // namespace attnc
