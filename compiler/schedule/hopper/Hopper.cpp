// The Hopper family. Each SM runs one persistent CTA: a producer thread picks work items and
// feeds shared memory through TMA, and consumer warpgroups ping-pong on the tensor cores.
#include "compiler/schedule/hopper/Hopper.h"

#include "compiler/schedule/Families.h"
#include "compiler/support/Places.h"

#include <llvm/ADT/ScopeExit.h>
#include <mlir/Dialect/Utils/StaticValueUtils.h>

#include <numeric>

using namespace mlir;

namespace attnc {
namespace {

/// A second GEMM's result goes to the next one, or to the next iteration, and nowhere else.
bool isSecondGemm(tile::MatmulOp matmul) {
  if (!matmul.getAddend() || !matmul->hasOneUse() || KernelParts::loadOf(matmul.getA()))
    return false;
  Operation* user = *matmul->user_begin();
  auto next = dyn_cast<tile::MatmulOp>(user);
  return user == matmul->getBlock()->getTerminator() || (next && isSecondGemm(next));
}

LogicalResult sortMatmuls(HopperPlan& plan) {
  const Loop loop = plan.schedule.loop;
  for (tile::MatmulOp matmul : plan.parts.matmuls) {
    const bool startsAnew = !matmul.getAddend() || (loop == Loop::DkDvDqWarpgroup &&
                                                    tile::matrixOf(matmul.getAddend()).rows == 1);
    const bool isFirst =
        KernelParts::loadOf(matmul.getA()) && startsAnew && plan.secondGemms.empty();
    const tile::LoadOp load = KernelParts::loadOf(matmul.getB());
    if (tile::matrixOf(matmul.getB()).elementType.isF32())
      return matmul.emitOpError("can't be scheduled: f32 operands need family=ampere");
    auto feeds = [&](const Channel& channel) { return channel.load == load; };
    const bool rereads = llvm::any_of(plan.early, feeds);
    if (!isFirst &&
        (!isSecondGemm(matmul) || (!isBackward(loop) && rereads != (loop == Loop::SharedP))))
      return matmul.emitOpError("can't be scheduled: on Hopper a loop first multiplies stationary "
                                "operands, and then accumulates over other loads");
    (isFirst ? plan.firstGemms : plan.secondGemms).push_back(matmul);
    SmallVector<Channel>& channels = isFirst || loop != Loop::Forward ? plan.early : plan.late;
    if (llvm::none_of(channels, feeds)) channels.push_back({load, sharedTypeOf(load)});
  }
  if (plan.firstGemms.empty())
    return plan.parts.kernel->emitOpError(
        "can't be scheduled: on Hopper it must multiply a stationary operand");
  for (const tile::LoadOp load : plan.parts.stationary)
    plan.stationary.push_back({load, sharedTypeOf(load, plan.schedule.bandRows)});
  return success();
}

Value tensorMapOf(Builder& host, Value tensor, int64_t rows, bool packed = false) {
  return host.make<tile::TensorMapOp>((nameOf(tensor) + "Map").str(), tensor, rows, packed);
}

void makeTensorMaps(Builder& host, HopperPlan& plan) {
  for (Channel& channel : llvm::concat<Channel>(plan.stationary, plan.early, plan.late)) {
    const Value tensor = channel.source = channel.load.getSource();
    if (channel.passesThrough()) continue;
    if (isView(tensor) && isZeroInteger(channel.load.getBounds().front()))
      channel.packed = PackedRows::of(tensor);
    const int64_t rows = channel.type.getRows();
    channel.source = channel.packed ? tensorMapOf(host, channel.packed->stored(), rows, true)
                                    : sourceOf(host, tensor, rows);
  }
  if (plan.schedule.storeColumns == 0) return;
  for (Operation* op = plan.parts.loop; op != nullptr; op = op->getNextNode()) {
    auto store = dyn_cast<tile::StoreOp>(op);
    if (!store || !attn::isHalf(store.getValue().getType().getElementType())) continue;
    const Value target = store.getTarget(), stored = tile::storageOf(target);
    if (!isView(target) || (PackedRows::of(target) && stored.getDefiningOp<tile::BufferOp>()))
      plan.storeMaps[target] = tensorMapOf(host, stored, tile::kWarpRows, isView(target));
  }
}

void declareSharedMemory(Builder& b, HopperPlan& plan) {
  const Schedule& schedule = plan.schedule;
  auto ring = [&](StringRef name, int64_t depth, int64_t bytes, int banks, int readers) {
    return b.make<tile::RingOp>((name + "Ring").str(), depth, bytes, banks, readers,
                                /*lockstep=*/false, IntegerAttr(), IntegerAttr());
  };
  for (Channel& channel : plan.stationary) {
    const bool dq = llvm::any_of(channel.load->getUsers(), llvm::IsaPred<tile::AddProductOp>);
    channel.ring = ring(channel.name(), schedule.queryBuffers, channel.type.getBytes(),
                        schedule.bands(), schedule.instances() / (dq ? 1 : schedule.bands()));
  }

  // Operands of one size share a ring, in which a spare slot serves them all. But an early operand
  // then waits for a late one's slot, which leaves too little time to gather it.
  auto streams = llvm::concat<Channel>(plan.early, plan.late);
  const tile::SharedType first = plan.early.front().type;
  Value shared;
  const bool gathersLate =
      schedule.spareSlot != 0 && schedule.stages > 1 && plan.early.front().gathers();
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
  if (!plan.rowStatistics.empty()) {
    const int64_t bytes =
        (plan.addsStatistics() ? tile::kAddendBytes : 4 * std::ssize(plan.rowStatistics)) *
        tile::matrixOf(plan.rowStatistics.front().getResult()).columns;
    plan.statisticsRing = ring("statistics", kStatisticsSlots,
                               llvm::divideCeilSigned(bytes, 1024) * 1024, 1, schedule.instances());
  }
  if (!plan.parts.dqProducts.empty())
    plan.dsRing = ring(
        "ds", kDsSlots, 2 * std::ssize(plan.parts.dqProducts) * 64 * schedule.bandRows,
        schedule.instances(), schedule.loop == Loop::DkDvDqWarpgroup ? 1 : schedule.instances());
  if (schedule.loop == Loop::DkDvSplit) {
    const int64_t bytes =
        tile::matrixOf(plan.secondGemms.front().getA()).columns * 4 * schedule.bandRows;
    plan.pRing = ring("p", 1, bytes, 1, 1);
  }
  const auto columns = std::max<int64_t>(
      plan.storeMaps.empty() ? 0 : schedule.storeColumns,
      llvm::divideCeilSigned(plan.parts.outerColumns, tile::kPanelColumns) * tile::kPanelColumns);
  if (columns != 0)
    plan.scratch = b.make<tile::ScratchOp>("scratch", 2 * columns * schedule.bandRows,
                                           schedule.instances(), IntegerAttr());
}

Needs needsOf(const HopperPlan& plan) {
  const auto streams = llvm::concat<const Channel>(plan.early, plan.late);
  if (llvm::any_of(streams, std::mem_fn(&Channel::passesThrough))) return Needs::ForCodes;
  if (llvm::any_of(streams, [&](const Channel& c) { return c.gathers() && plan.findsAhead(c); }))
    return Needs::ForProducer;
  return plan.parts.outerColumns > kMostWithRoom && !plan.parts.filter ? Needs::ForConsumers
                                                                       : Needs::Usual;
}

} // namespace

Value sourceOf(Builder& host, Value tensor, int64_t rows) {
  constexpr int64_t kSwizzleRows = 8, kWarps = 4, kLanes = 32;
  auto gather = tensor.getDefiningOp<attn::GatherOp>();
  const int64_t run = gather ? runOf(gather, std::gcd(rows / kWarps, kLanes)) : rows;
  return run % kSwizzleRows == 0 ? tensorMapOf(host, tensor, run) : tensor;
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
  if (failed(sortMatmuls(plan)) || (isBackward(schedule.loop) && failed(planBackward(plan))))
    return failure();
  const bool sharesP = schedule.loop == Loop::SharedP;
  const std::optional<int64_t> passed = sharesP ? sharedPBytes(plan) : 0;
  if (!passed) return failure();
  makeTensorMaps(b, plan);
  plan.grid = setName(order.gridFor(b, b.make<tile::ProcessorsOp>("processors")), "ctas");
  plan.interleaving = Interleaving::of(b, parts, order, plan.grid);
  const llvm::scope_exit cleanup([&] {
    if (plan.interleaving) plan.interleaving->finish();
  });
  if (order.isUneven() || plan.interleaving) plan.counter = b.make<tile::CounterOp>("counter");

  auto kernel = tile::KernelOp::create(b, tile::KernelOp(parts.kernel).getSchedule(), plan.grid, 1,
                                       IntegerAttr());
  Block* body = b.enter(kernel.getBodyRegion());
  declareSharedMemory(b, plan);
  if (sharesP)
    plan.pRing = b.make<tile::RingOp>("pRing", 1, llvm::alignTo(*passed, 1024), 1, 1,
                                      /*lockstep=*/false, IntegerAttr(), IntegerAttr());
  tile::StartOp::create(b);

  auto enterRole = [&](StringRef name, int count, int budget, bool solo) {
    b.setInsertionPointToEnd(body);
    auto role = tile::RoleOp::create(
        b, name, count, 4, budget != 0 ? b.getI64IntegerAttr(budget) : IntegerAttr(), solo);
    return b.enter(role.getBodyRegion(), {name})->getArgument(0);
  };
  // One warp can't start all the copies that gathered rows take, nor wait for each row statistic in
  // turn.
  const bool gathers = llvm::any_of(llvm::concat<Channel>(plan.stationary, plan.early, plan.late),
                                    std::mem_fn(&Channel::gathers));
  const RoleRegisters registers = roleRegisters(schedule, needsOf(plan));
  enterRole("producer", 1, registers.producer, /*solo=*/!gathers && plan.rowStatistics.empty());
  buildProducer(b, plan);
  if (sharesP) {
    for (const bool leads : {true, false})
      buildSharedP(b, plan, enterRole(leads ? "leader" : "follower", 1, registers.consumer, false),
                   leads);
    return success();
  }
  if (schedule.loop == Loop::DkDvDqWarpgroup) {
    enterRole("dq", 1, registers.dq, false);
    buildDqWarpgroup(b, plan);
  }
  const Value instance = enterRole("consumer", schedule.instances(), registers.consumer, false);
  (schedule.loop == Loop::Forward           ? buildForward
   : schedule.loop == Loop::DkDvSplit       ? buildDkDvSplit
   : schedule.loop == Loop::DkDvDqWarpgroup ? buildBesideDq
                                            : buildGradients)(b, plan, instance);
  kernel.walk([&](Operation* op) {
    if (isa<tile::PromoteOp, tile::AddOuterOp>(op))
      op->insertOperands(op->getNumOperands(), {plan.scratch, instance});
  });
  return success();
}

} // namespace attnc
