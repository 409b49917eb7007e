#include "compiler/schedule/hopper/InOrder.h"

#include <llvm/ADT/SetVector.h>
#include <mlir/Transforms/RegionUtils.h>

using namespace mlir;

namespace attnc {
namespace {

constexpr int64_t kPiece = tile::kPanelColumns;

bool isColumnValue(const KernelParts& parts, tile::MapOp map) {
  const tile::Matrix row = tile::matrixOf(map.getResult());
  auto columns = map.getInputs()[0].getDefiningOp<tile::IotaOp>();
  if (row.rows != 1 || map.getInputs().size() != 1 || !columns ||
      !(row.elementType.isF32() || row.elementType.isInteger(32)))
    return false;
  llvm::SetVector<Value> scalars;
  scalars.insert(columns.getFirst());
  getUsedValuesDefinedAbove(map.getBodyRegion(), scalars);
  return llvm::all_of(scalars, [&](Value x) { return parts.isPlainScalar(x); });
}

} // namespace

LogicalResult planInOrder(HopperPlan& plan) {
  const KernelParts& parts = plan.parts;
  const Schedule& schedule = plan.schedule;
  if (schedule.queryInRegisters != 0 || schedule.columnSplits > 1 ||
      schedule.stages + schedule.spareSlot < 2)
    return parts.kernel->emitOpError(
        "can't be scheduled with inOrder=1: that takes two stages, queries in shared "
        "memory, and no split columns");
  for (tile::MapOp map : scf::ForOp(parts.loop).getOps<tile::MapOp>())
    if (isColumnValue(parts, map) &&
        (plan.columnValues.empty() || tile::matrixOf(map.getResult()).columns ==
                                          tile::matrixOf(plan.columnValues[0].getResult()).columns))
      plan.columnValues.push_back(map);
  for (tile::AddProductOp op : parts.crossings) {
    tile::AddProductOp first = parts.crossings.front();
    const int64_t columns = op.getB().getType().getColumns();
    if (schedule.instances() != 2 || plan.tails.empty() || op->getParentOp() != parts.loop ||
        !op.getB().getDefiningOp<tile::LoadOp>() || KernelParts::loadOf(op.getA()) ||
        !llvm::equal(op->getOperands().slice(1, 4), first->getOperands().slice(1, 4)) ||
        !(parts.crossings.size() == 1 ? columns == 2 * kPiece
                                      : parts.crossings.size() == 2 && columns <= kPiece))
      return op.emitOpError(
          "can't be scheduled: a round's crossed products must give each of two consumers 64 "
          "rows and up to 64 columns of one buffer");
  }
  if ((schedule.loop == Loop::SharedP || schedule.loop == Loop::DkDvSplit))
    return verifyDivided(plan);
  return schedule.loop == Loop::DkDvDqWarpgroup ? verifyStaggered(plan) : success();
}

InOrder::InOrder(Builder& b, const HopperPlan& plan, Value instance)
    : b_(b), plan_(plan), parts_(plan.parts), loop_(plan.parts.loop), instance_(instance),
      band_(b, plan.parts, plan.schedule,
            (plan.schedule.loop == Loop::SharedP || plan.schedule.loop == Loop::DkDvSplit)
                ? b.i32(0)
                : instance),
      streamPorts_(openStreams(b, plan)) {
  for (const Channel& channel : plan.resident) {
    residents_.push_back(&channel);
    residentPorts_.push_back(
        b.make<tile::OpenOp>(channel.name("Port"), channel.ring, band_.index()));
  }
  if (plan.columnRing) columnPort_ = b.make<tile::OpenOp>("columnPort", plan.columnRing, b.i32(0));
  if (plan.shareRing) sharePort_ = b.make<tile::OpenOp>("sharePort", plan.shareRing, instance);
  if (plan.schedule.instances() > 1) turns_ = b.make<tile::TurnsOp>("turns");
}

void InOrder::run() {
  awaitFirst();
  b_.loopWhile(receiveItem(), [&](ValueRange held) {
    first_ = held.take_front(first_.size());
    runItem(held.drop_front(first_.size()));
    return receiveItem();
  });
  if (plan_.scratch) tile::FinishStoresOp::create(b_);
}

Values InOrder::receiveItem() {
  Values held = first_;
  const Value slot = held.emplace_back(await(residents_[0]->name("Slot"), residentPorts_[0]));
  llvm::append_range(held, b_.make<tile::FetchOp>("item", residentPorts_[0], slot).getResults());
  held.back() = setName(b_.compare(Builder::Predicate::ne, held.back(), b_.i32(0)), "hasItem");
  return held;
}

void InOrder::runItem(ValueRange held) {
  residentSlots_ = {held[0]};
  for (auto [channel, port] : llvm::drop_begin(llvm::zip(residents_, residentPorts_)))
    residentSlots_.push_back(await(channel->name("Slot"), port));
  const Item item = plan_.order.rowsFrom(b_, setName(held[1], "batch"), setName(held[2], "head"),
                                         setName(held[3], "row"), plan_.schedule.blockM);
  const Value begin =
      parts_.filter ? first_[1] : parts_.recompute(b_, loop_.getLowerBound(), parts_.at(item));
  band_.begin(item, plan_.order.rowsFrom(b_, item.batch, item.head,
                                         setName(b_.add(item.row, band_.rowOffset()), "bandRow"),
                                         plan_.schedule.bandRows));
  const Values ahead = beginItem();
  const size_t count = loop_.getNumResults();
  auto resume = [&](ValueRange originals, ValueRange carried) {
    band_.map(originals, carried.take_front(count));
    band_.map(ahead, carried.slice(count, ahead.size()));
    first_ = carried.drop_front(count + ahead.size());
  };
  auto state = [&](ValueRange originals) {
    return llvm::to_vector_of<Value>(
        llvm::concat<const Value>(band_.lookup(originals), band_.lookup(ahead), first_));
  };
  auto body = [&](Value index, ValueRange carried) {
    resume(loop_.getRegionIterArgs(), carried);
    round(index ? index : first_[1], begin);
    return state(loop_.getYieldedValues());
  };
  auto filtered = [&](ValueRange carried) {
    Values next = body({}, carried);
    next.push_back(first_.back());
    return next;
  };
  resume(loop_.getResults(),
         parts_.filter
             ? b_.repeat(state(loop_.getInitArgs()), filtered)
             : b_.loop("block", begin, parts_.recompute(b_, loop_.getUpperBound(), parts_.at(item)),
                       state(loop_.getInitArgs()), body));
  endItem();
  for (auto [port, slot] : llvm::zip(residentPorts_, residentSlots_))
    tile::ReleaseOp::create(b_, port, slot);
  cloneEnding(b_, plan_, band_, instance_, foreignResult());
}

void InOrder::awaitFirst() {
  first_ = {await(plan_.early.front().name("Slot"), portOf(0))};
  if (!parts_.filter) return;
  auto message = b_.make<tile::FetchOp>("nextBlock", portOf(0), first_[0]);
  first_.push_back(message.getFirst());
  first_.push_back(
      setName(b_.compare(Builder::Predicate::ne, message.getSecond(), b_.i32(0)), "continues"));
}

size_t InOrder::residentOf(Value matrix) const {
  return llvm::find(parts_.resident, KernelParts::loadOf(matrix)) - parts_.resident.begin();
}

size_t InOrder::streamOf(tile::MatmulOp matmul) const {
  return llvm::find_if(
             plan_.early,
             [&](const Channel& c) { return c.load == KernelParts::loadOf(matmul.getB()); }) -
         plan_.early.begin();
}

Value InOrder::slotOf(size_t stream) {
  if (!slots_[stream]) slots_[stream] = await(plan_.early[stream].name("Slot"), portOf(stream));
  return slots_[stream];
}

Value InOrder::residentView(size_t n) {
  return b_.make<tile::ViewOp>(residents_[n]->name(), residents_[n]->type, residentPorts_[n],
                               residentSlots_[n]);
}

Value InOrder::blockOf(tile::MatmulOp matmul) {
  const size_t n = streamOf(matmul);
  return b_.make<tile::ViewOp>(plan_.early[n].name(), plan_.early[n].type, portOf(n), slotOf(n));
}

void InOrder::takeTurn() {
  if (turns_) tile::TakeTurnOp::create(b_, turns_);
}

void InOrder::passTurn() {
  if (turns_) tile::PassTurnOp::create(b_, turns_);
}

void InOrder::beginRound() {
  slots_.assign(plan_.early.size(), Value());
  slots_[0] = first_[0];
}

bool InOrder::isScalarWork(Operation& op) const {
  return op.getNumResults() > 0 && parts_.isPlainScalar(op.getResult(0));
}

void InOrder::cloneScalars(Value index, Value begin) {
  band_.map(loop_.getInductionVar(), index);
  for (Operation& op : loop_.getBody()->without_terminator())
    if (parts_.testsForFirst(op))
      band_.map(op.getResult(0), b_.equal(index, begin));
    else if (isScalarWork(op))
      band_.clone(op);
}

bool InOrder::isInMiddle(Operation& op) const {
  return !isa<tile::MatmulOp, tile::AddProductOp>(op) && !isScalarWork(op) &&
         !(op.getNumResults() == 1 && KernelParts::loadOf(op.getResult(0)));
}

tile::RowOp InOrder::readColumns(tile::MapOp value, Value slot) {
  auto row = b_.make<tile::RowOp>(
      nameOf(value.getResult()), value.getResult().getType(), columnPort_, slot,
      llvm::find(plan_.columnValues, value) - plan_.columnValues.begin());
  band_.map(value.getResult(), row.getResult());
  return row;
}

tile::PendingType InOrder::pending(int64_t columns) {
  return tile::PendingType::get(b_.getContext(), plan_.schedule.bandRows, columns, b_.getF32Type());
}

void InOrder::issue(tile::MatmulOp matmul) {
  const Value a = llvm::is_contained(plan_.heads, matmul) ? residentView(residentOf(matmul.getA()))
                                                          : band_.lookup(matmul.getA());
  const Value block = blockOf(matmul);
  band_.map(matmul.getResult(),
            b_.make<tile::MatmulAsyncOp>(
                  (nameOf(matmul) + "Soon").str(), pending(matmul.getType().getColumns()), a,
                  band_.streamedOperand(matmul, block), matmul.getTransposeB(),
                  matmul.getAddend() ? band_.lookup(matmul.getAddend()) : Value())
                .getResult());
}

void InOrder::wait(ArrayRef<tile::MatmulOp> matmuls, size_t leaving) {
  for (tile::MatmulOp matmul : matmuls)
    if (const Value product = band_.lookup(matmul.getResult()); product.use_empty())
      band_.map(matmul.getResult(),
                b_.make<tile::WaitOp>(nameOf(matmul), product, leaving).getResult());
}

tile::WriteOp InOrder::share(Value slot) {
  auto weightsOf = [&](tile::AddProductOp op) { return band_.lookup(op.getA()); };
  return tile::WriteOp::create(b_, sharePort_, slot,
                               llvm::map_to_vector(parts_.crossings, weightsOf));
}

} // namespace attnc
