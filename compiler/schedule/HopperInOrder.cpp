// A consumer that runs each round in order. A gradient's accumulators and products fill its
// registers, which leaves none to hold one round's weights beside the next one's products. So a
// round takes two turns on the tensor cores, and the other consumer's turns hide what lies between
// them:
//
//     heads | middle | tails, crossed product | add that to its sums
//
// A crossed product runs down the rows of both bands. The consumers pass their weights to each
// other through shared memory, and each takes 64x64 of the result.
#include "compiler/schedule/Hopper.h"

#include <llvm/ADT/SetVector.h>
#include <mlir/Transforms/RegionUtils.h>

using namespace mlir;

namespace attnc {
namespace {

constexpr int64_t kPiece = tile::kPanelColumns;

/// Makes each branch read its values by column for itself, so that they hold no registers before.
void sinkIntoBranches(tile::RowOp row) {
  DenseMap<Block*, Value> copies{{row->getBlock(), row}};
  for (OpOperand& use : llvm::make_early_inc_range(row->getUses())) {
    Block* block = use.getOwner()->getBlock();
    Value& copy = copies[block];
    if (!copy) copy = OpBuilder::atBlockBegin(block).clone(*row)->getResult(0);
    if (copy != row) use.set(copy);
  }
  if (row->use_empty()) row.erase();
}

/// Whether a value by column is used outside any branch.
bool isUsedEarly(tile::MapOp value) {
  return llvm::any_of(value->getUsers(),
                      [&](Operation* user) { return user->getBlock() == value->getBlock(); });
}

class InOrder {
public:
  InOrder(Builder& b, const HopperPlan& plan, Value instance)
      : b_(b), plan_(plan), parts_(plan.parts), loop_(plan.parts.loop), instance_(instance),
        band_(b, plan.parts, plan.schedule, instance), streamPorts_(openStreams(b, plan)) {
    auto open = [&](StringRef name, Value ring, Value bank) {
      return b_.make<tile::OpenOp>(name, ring, bank);
    };
    for (const Channel& channel : plan.resident) {
      residents_.push_back(&channel);
      residentPorts_.push_back(open(channel.name("Port"), channel.ring, instance));
    }
    if (plan.columnRing) columnPort_ = open("columnPort", plan.columnRing, b_.i32(0));
    if (plan.shareRing && plan.schedule.adder != 0) {
      sharePorts_ = {open("sharePort", plan.shareRing, instance)};
    } else if (plan.shareRing) {
      const Value other = setName(b_.sub(b_.i32(1), instance), "other");
      crossedResident_ = residentOf(tile::AddProductOp(parts_.crossings.front()).getB());
      residents_.push_back(residents_[crossedResident_]);
      residentPorts_.push_back(open("otherPort", residents_.back()->ring, other));
      sharePorts_ = {open("sharePort", plan.shareRing, instance),
                     open("otherSharePort", plan.shareRing, other)};
    }
    if (plan.schedule.instances() > 1) turns_ = b_.make<tile::TurnsOp>("turns");
  }

  void run() {
    awaitFirst();
    b_.loopWhile(receiveItem(), [&](ValueRange held) {
      first_ = held.take_front(first_.size());
      runItem(held.drop_front(first_.size()));
      return receiveItem();
    });
    if (plan_.scratch) tile::FinishStoresOp::create(b_);
  }

private:
  [[nodiscard]] size_t residentOf(Value matrix) const {
    return llvm::find(parts_.resident, KernelParts::loadOf(matrix)) - parts_.resident.begin();
  }
  [[nodiscard]] size_t streamOf(tile::MatmulOp matmul) const {
    return llvm::find_if(
               plan_.early,
               [&](const Channel& c) { return c.load == KernelParts::loadOf(matmul.getB()); }) -
           plan_.early.begin();
  }
  Value portOf(size_t stream) { return streamPorts_[plan_.early[stream].ring]; }
  Value await(StringRef name, Value port) { return b_.make<tile::AwaitOp>(name, port, 0); }

  void takeTurn() {
    if (turns_) tile::TakeTurnOp::create(b_, turns_);
  }
  void passTurn() {
    if (turns_) tile::PassTurnOp::create(b_, turns_);
  }

  /// The first operand of the next round, which may be the next item's. Where rounds are filtered,
  /// it says which round that is, and whether it continues the item.
  void awaitFirst() {
    first_ = {await(plan_.early.front().name("Slot"), portOf(0))};
    if (plan_.schedule.adder != 0 && columnPort_)
      first_.push_back(await("columnSlot", columnPort_));
    if (!parts_.filter) return;
    auto message = b_.make<tile::FetchOp>("nextBlock", portOf(0), first_[0]);
    first_.insert(first_.begin() + 1, message.getFirst());
    first_.push_back(
        setName(b_.compare(Builder::Predicate::ne, message.getSecond(), b_.i32(0)), "continues"));
  }

  /// `first_`, then the first resident slot, the item's batch, head and row, and whether there is
  /// one.
  Values receiveItem() {
    Values held = first_;
    const Value slot = held.emplace_back(await(residents_[0]->name("Slot"), residentPorts_[0]));
    llvm::append_range(held, b_.make<tile::FetchOp>("item", residentPorts_[0], slot).getResults());
    held.back() = setName(b_.compare(Builder::Predicate::ne, held.back(), b_.i32(0)), "hasItem");
    return held;
  }

  void runItem(ValueRange held) {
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
    const bool staggers = plan_.schedule.adder != 0;
    Values ahead; // the product that goes round the loop
    if (staggers) {
      ahead = plan_.heads.front()->getResults();
      for (tile::MapOp value : columnValues(true)) ahead.push_back(value.getResult());
      takeTurn();
      issueFirstHead();
      passTurn();
      awaitFirstHead();
    }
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
      (this->*(staggers ? &InOrder::staggeredRound : &InOrder::round))(index ? index : first_[1],
                                                                       begin);
      return state(loop_.getYieldedValues());
    };
    auto filtered = [&](ValueRange carried) {
      Values next = body({}, carried);
      next.push_back(first_.back());
      return next;
    };
    resume(loop_.getResults(),
           parts_.filter ? b_.repeat(state(loop_.getInitArgs()), filtered)
                         : b_.loop("block", begin,
                                   parts_.recompute(b_, loop_.getUpperBound(), parts_.at(item)),
                                   state(loop_.getInitArgs()), body));
    if (sharePorts_.size() == 1) {
      const Value slot = b_.make<tile::AcquireOp>("slot", sharePorts_[0]);
      tile::PostOp::create(b_, sharePorts_[0], slot, Values(4, b_.i32(0)));
      tile::PublishOp::create(b_, sharePorts_[0], slot);
    }
    for (auto [port, slot] : llvm::zip(residentPorts_, residentSlots_))
      tile::ReleaseOp::create(b_, port, slot);
    cloneEnding(b_, plan_, band_, instance_);
  }

  Value residentView(size_t n) {
    return b_.make<tile::ViewOp>(residents_[n]->name(), residents_[n]->type, residentPorts_[n],
                                 residentSlots_[n]);
  }

  Value slotOf(size_t stream) {
    if (!slots_[stream]) slots_[stream] = await(plan_.early[stream].name("Slot"), portOf(stream));
    return slots_[stream];
  }

  /// Frees the operands that tails read, or those that they don't.
  void releaseStreams(bool ofTails) {
    for (size_t n = 0; n < slots_.size(); ++n)
      if (llvm::any_of(plan_.tails, [&](tile::MatmulOp tail) { return streamOf(tail) == n; }) ==
          ofTails)
        tile::ReleaseOp::create(b_, portOf(n), slots_[n]);
  }

  tile::PendingType pending(int64_t columns) {
    return tile::PendingType::get(b_.getContext(), plan_.schedule.bandRows, columns,
                                  b_.getF32Type());
  }

  void issue(tile::MatmulOp matmul, Value a) {
    const size_t n = streamOf(matmul);
    const Value block =
        b_.make<tile::ViewOp>(plan_.early[n].name(), plan_.early[n].type, portOf(n), slotOf(n));
    band_.map(matmul.getResult(),
              b_.make<tile::MatmulAsyncOp>(
                    (nameOf(matmul) + "Soon").str(), pending(matmul.getType().getColumns()), a,
                    band_.streamedOperand(matmul, block), matmul.getTransposeB(),
                    matmul.getAddend() ? band_.lookup(matmul.getAddend()) : Value(), Value())
                  .getResult());
  }

  /// Waits for those that no other continues.
  void wait(ArrayRef<tile::MatmulOp> matmuls, size_t leaving) {
    for (tile::MatmulOp matmul : matmuls)
      if (const Value product = band_.lookup(matmul.getResult()); product.use_empty())
        band_.map(matmul.getResult(),
                  b_.make<tile::WaitOp>(nameOf(matmul), product, leaving).getResult());
  }

  [[nodiscard]] bool isScalarWork(Operation& op) const {
    return op.getNumResults() > 0 && parts_.isPlainScalar(op.getResult(0));
  }

  void cloneScalars(Value index, Value begin) {
    band_.map(loop_.getInductionVar(), index);
    for (Operation& op : loop_.getBody()->without_terminator())
      if (parts_.testsForFirst(op))
        band_.map(op.getResult(0), b_.equal(index, begin));
      else if (isScalarWork(op))
        band_.clone(op);
  }

  [[nodiscard]] bool isInMiddle(Operation& op) const {
    return !isa<tile::MatmulOp, tile::AddProductOp>(op) && !isScalarWork(op) &&
           !(op.getNumResults() == 1 && KernelParts::loadOf(op.getResult(0)));
  }

  void issueFirstHead() {
    slots_.assign(plan_.early.size(), Value());
    slots_[0] = first_[0];
    tile::MatmulOp head = plan_.heads.front();
    issue(head, residentView(residentOf(head.getA())));
  }

  [[nodiscard]] Value firstColumnSlot() const { return first_[parts_.filter ? 2 : 1]; }

  /// Those that a staggered round needs before its second product, or after it.
  [[nodiscard]] SmallVector<tile::MapOp> columnValues(bool before) const {
    return llvm::filter_to_vector(plan_.columnValues, [&](tile::MapOp value) {
      return value->isBeforeInBlock(plan_.heads.back()) == before;
    });
  }

  void awaitFirstHead() {
    for (const tile::MapOp value : columnValues(true)) readColumns(value, firstColumnSlot());
    wait(plan_.heads.front(), 0);
  }

  /// It has its first product. Its last matmuls go with the next round's first, whose product is
  /// discarded where that is another item's. While any matmul runs, a load or store in shared
  /// memory takes hundreds of cycles, so each comes where the round waits for its own anyway.
  void staggeredRound(Value index, Value begin) {
    slots_.assign(plan_.early.size(), Value());
    const Value held = slots_[0] = first_[0];
    cloneScalars(index, begin);
    SmallVector<tile::MatmulOp> due;
    auto issueDue = [&] {
      for (const tile::MatmulOp matmul : due) slotOf(streamOf(matmul));
      takeTurn();
      for (tile::MatmulOp matmul : due)
        issue(matmul, llvm::is_contained(plan_.heads, matmul)
                          ? residentView(residentOf(matmul.getA()))
                          : band_.lookup(matmul.getA()));
    };
    for (Operation& op : loop_.getBody()->without_terminator()) {
      if (auto matmul = dyn_cast<tile::MatmulOp>(op); matmul && matmul != plan_.heads.front())
        due.push_back(matmul);
      if (!isInMiddle(op) || llvm::is_contained(plan_.columnValues, dyn_cast<tile::MapOp>(op)))
        continue;
      if (!due.empty()) {
        issueDue();
        passTurn();
        for (const tile::MapOp value : columnValues(false)) readColumns(value, firstColumnSlot());
        wait(std::exchange(due, {}), 0);
        tile::ReleaseOp::create(b_, portOf(1), slots_[1]);
      }
      band_.clone(op);
    }
    if (columnPort_) tile::ReleaseOp::create(b_, columnPort_, firstColumnSlot());
    awaitFirst();
    issueDue();
    issueFirstHead();
    passTurn();
    share();
    wait(due, 1);
    tile::ReleaseOp::create(b_, portOf(0), held);
    awaitFirstHead();
  }

  void round(Value index, Value begin) {
    slots_.assign(plan_.early.size(), Value());
    slots_[0] = first_[0];
    // No other load gets through to shared memory under the heads, so these go first.
    const Value earlySlot =
        llvm::any_of(plan_.columnValues, isUsedEarly) ? await("columnSlot", columnPort_) : Value();
    for (const tile::MapOp value : plan_.columnValues)
      if (isUsedEarly(value)) readColumns(value, earlySlot);
    takeTurn();
    for (tile::MatmulOp head : plan_.heads) issue(head, residentView(residentOf(head.getA())));
    passTurn();
    cloneScalars(index, begin);
    middle(columnPort_ && !earlySlot ? await("columnSlot", columnPort_) : earlySlot);
    if (plan_.tails.empty()) return awaitFirst();

    if (plan_.shareRing) share();
    for (const tile::MatmulOp tail : plan_.tails) slotOf(streamOf(tail));
    takeTurn();
    for (tile::MatmulOp tail : plan_.tails) issue(tail, band_.lookup(tail.getA()));
    const Value crossed = sharePorts_.size() > 1 ? issueCrossed() : Value();
    passTurn();
    awaitFirst();
    wait(plan_.tails, shareSlots_.size());
    releaseStreams(/*ofTails=*/true);
    if (crossed) addCrossed(crossed);
  }

  tile::RowOp readColumns(tile::MapOp value, Value slot) {
    auto row = b_.make<tile::RowOp>(
        nameOf(value.getResult()), value.getResult().getType(), columnPort_, slot,
        llvm::find(plan_.columnValues, value) - plan_.columnValues.begin());
    band_.map(value.getResult(), row.getResult());
    return row;
  }

  void middle(Value columnSlot) {
    // Work on the first product alone needn't wait for the others.
    bool complete = false;
    auto completeHeads = [&] {
      if (std::exchange(complete, true)) return;
      wait(ArrayRef(plan_.heads).drop_front(), 0);
      releaseStreams(/*ofTails=*/false);
    };
    wait(plan_.heads.front(), plan_.heads.size() - 1);
    SmallVector<tile::RowOp> rows;
    for (Operation& op : loop_.getBody()->without_terminator()) {
      auto map = dyn_cast<tile::MapOp>(op);
      if (llvm::is_contained(plan_.columnValues, map)) {
        if (!isUsedEarly(map)) rows.push_back(readColumns(map, columnSlot));
      } else if (isInMiddle(op)) {
        if (plan_.heads.size() == 1 || (op.getNumRegions() > 0 && !map) ||
            llvm::any_of(llvm::drop_begin(plan_.heads), [&](Operation* head) {
              return llvm::is_contained(head->getUsers(), &op);
            }))
          completeHeads();
        band_.clone(op);
      }
    }
    completeHeads();
    llvm::for_each(rows, sinkIntoBranches);
    if (columnSlot) tile::ReleaseOp::create(b_, columnPort_, columnSlot);
  }

  // ---- The crossed product. With two parts each consumer takes one, and else half of the columns.
  // ----

  void share() {
    const Value slot = b_.make<tile::AcquireOp>("slot", sharePorts_[0]);
    tile::AddProductOp first = parts_.crossings.front(), last = parts_.crossings.back();
    if (sharePorts_.size() == 1)
      tile::PostOp::create(b_, sharePorts_[0], slot,
                           Values{band_.lookup(first.getRow()), band_.lookup(last.getRow()),
                                  band_.lookup(first.getHead()), b_.i32(1)});
    shared_ = tile::WriteOp::create(b_, sharePorts_[0], slot,
                                    llvm::map_to_vector(parts_.crossings,
                                                        [&](tile::AddProductOp op) {
                                                          return band_.lookup(op.getA());
                                                        }))
                  .getMatrix();
    tile::PublishOp::create(b_, sharePorts_[0], slot);
  }

  Value pieceColumn(bool ofWeights) {
    return (parts_.crossings.size() > 1) == ofWeights ? b_.mul(instance_, kPiece) : b_.i32(0);
  }

  Value issueCrossed() {
    shareSlots_ =
        llvm::map_to_vector(sharePorts_, [&](Value port) { return await("shareSlot", port); });
    auto piece = [&](Value whole, bool ofWeights) -> Value {
      const tile::Matrix matrix = tile::matrixOf(whole);
      const auto type = tile::SharedType::get(b_.getContext(), matrix.rows,
                                              std::min(matrix.columns, kPiece), matrix.elementType);
      return b_.make<tile::SliceOp>(nameOf(whole), type, whole, b_.i32(0), pieceColumn(ofWeights));
    };
    Value product;
    for (auto [port, slot, resident] :
         llvm::zip(sharePorts_, shareSlots_, std::array{crossedResident_, residents_.size() - 1})) {
      const Value a = piece(b_.make<tile::ViewOp>("shared", shared_, port, slot), true),
                  b = piece(residentView(resident), false);
      product =
          b_.make<tile::MatmulAsyncOp>("crossedSoon", pending(tile::matrixOf(b).columns), a, b,
                                       /*transposeB=*/false, product, Value(), /*transposeA=*/true);
    }
    return product;
  }

  void addCrossed(Value product) {
    const Value sums = b_.make<tile::WaitOp>("crossed", product, 0);
    for (auto [port, slot] : llvm::zip(sharePorts_, shareSlots_))
      tile::ReleaseOp::create(b_, port, slot);
    tile::AddProductOp first = parts_.crossings.front(), last = parts_.crossings.back();
    const Value row = b_.select(b_.equal(instance_, b_.i32(0)), band_.lookup(first.getRow()),
                                band_.lookup(last.getRow()));
    tile::AddOp::create(b_, sums, first.getSums(), band_.lookup(first.getBatch()),
                        band_.lookup(first.getHead()), row, pieceColumn(/*ofWeights=*/false));
  }

  Builder& b_;
  const HopperPlan& plan_;
  const KernelParts& parts_;
  scf::ForOp loop_;
  Value instance_;
  Band band_;
  DenseMap<Value, Value> streamPorts_;
  SmallVector<const Channel*> residents_; ///< and last, any that it reads of the other band
  size_t crossedResident_ = 0;
  Values residentPorts_, sharePorts_;
  Value columnPort_, turns_;
  tile::SharedType shared_;

  // What the consumer holds at the point being built.
  Values first_, residentSlots_, slots_, shareSlots_;
};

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
  if (schedule.relay != 0 || schedule.queryInRegisters != 0 || schedule.columnSplits > 1 ||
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
  return success();
}

void buildInOrder(Builder& b, const HopperPlan& plan, Value instance) {
  InOrder consumer(b, plan, instance);
  plan.order.whenBusy(b, [&] { consumer.run(); });
}

} // namespace attnc
