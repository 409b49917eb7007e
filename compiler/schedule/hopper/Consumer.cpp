// A consumer: runs the rotated loop of Hopper.h on one band of each work item. While one consumer
// has its turn on the tensor cores, the others run the middle of their rounds.
#include "compiler/schedule/Band.h"
#include "compiler/schedule/hopper/Hopper.h"

#include <llvm/ADT/SetVector.h>

using namespace mlir;

namespace attnc {
namespace {

/// Named lists of values that go through a loop as one.
template <size_t N> Values flatten(const std::array<Values*, N>& lists) {
  Values all;
  for (const Values* list : lists) all.append(*list);
  return all;
}

template <size_t N> void unflatten(const std::array<Values*, N>& lists, ValueRange all) {
  for (Values* list : lists) {
    *list = Values(all.take_front(list->size()));
    all = all.drop_front(list->size());
  }
}

/// `value`, and the values that branches may pass on as it.
void collectSources(Value value, llvm::SetVector<Value>& sources) {
  auto branch = value.getDefiningOp<scf::IfOp>();
  if (!sources.insert(value) || !branch) return;
  for (const scf::YieldOp yield : {branch.thenYield(), branch.elseYield()})
    collectSources(yield->getOperand(cast<OpResult>(value).getResultNumber()), sources);
}

bool uses(Operation& op, ValueRange values) {
  return llvm::any_of(values, [&](Value value) {
    return llvm::any_of(value.getUsers(), [&](Operation* user) { return op.isAncestor(user); });
  });
}

class Consumer {
public:
  Consumer(Builder& b, const HopperPlan& plan, Value instance)
      : b_(b), plan_(plan), parts_(plan.parts), schedule_(plan.schedule), loop_(plan.parts.loop),
        instance_(instance), band_(b, plan.parts, plan.schedule, instance),
        streamPorts_(openStreams(b, plan)) {
    for (const Channel& channel : plan.resident)
      residentPorts_.push_back(
          b_.make<tile::OpenOp>(channel.name("Port"), channel.ring, band_.index()));
    if (schedule_.instances() > 1) turns_ = b_.make<tile::TurnsOp>("turns");
    for (tile::MatmulOp tail : plan.tails)
      if (continuesTail(tail))
        trailing_.push_back(tail);
      else
        leading_.push_back(tail);
    for (auto [carried, yielded] : llvm::zip(loop_.getRegionIterArgs(), loop_.getYieldedValues()))
      if (isTail(yielded)) accumulators_.push_back(carried);
  }

  void run() {
    receiveItem();
    earlySlots_ = awaitEarly();
    takeTurn();
    const Values first = issueHeads();
    passTurn();
    products_ = wait(first, 0);

    const std::array state{&place_, &residentSlots_, &residentTiles_, &earlySlots_, &products_};
    b_.repeat(flatten(state), [&](ValueRange carried) {
      unflatten(state, carried);
      runItem();
      Values next = flatten(state);
      next.push_back(hasItem_);
      return next;
    });
    if (plan_.scratch) tile::FinishStoresOp::create(b_);
  }

private:
  [[nodiscard]] bool isTail(Value value) const {
    return llvm::is_contained(plan_.tails, value.getDefiningOp<tile::MatmulOp>());
  }
  [[nodiscard]] bool continuesTail(tile::MatmulOp tail) const { return isTail(tail.getAddend()); }

  // ---- Rings and turns ----

  void takeTurn() {
    if (turns_) tile::TakeTurnOp::create(b_, turns_);
  }
  void passTurn() {
    if (turns_) tile::PassTurnOp::create(b_, turns_);
  }

  Values await(ArrayRef<Channel> channels) {
    return llvm::map_to_vector(channels, [&](const Channel& channel) -> Value {
      return b_.make<tile::AwaitOp>(channel.name("Slot"), streamPorts_[channel.ring], 0);
    });
  }

  /// Where rounds are filtered, the slots are followed by their round, and whether it continues the
  /// item.
  Values awaitEarly() {
    Values slots = await(plan_.early);
    if (!parts_.filter) return slots;
    auto message =
        b_.make<tile::FetchOp>("nextBlock", streamPorts_[plan_.early.front().ring], slots.front());
    const Value continues = b_.compare(Builder::Predicate::ne, message.getSecond(), b_.i32(0));
    slots.append({message.getFirst(), setName(continues, "continues")});
    return slots;
  }
  [[nodiscard]] Value announcedRound() const { return earlySlots_[plan_.early.size()]; }

  void release(ArrayRef<Channel> channels, ValueRange slots) {
    for (auto [channel, slot] : llvm::zip(channels, slots))
      tile::ReleaseOp::create(b_, streamPorts_[channel.ring], slot);
  }

  void releaseResidents() {
    for (auto [port, slot] : llvm::zip(residentPorts_, residentSlots_))
      tile::ReleaseOp::create(b_, port, slot);
  }

  /// With one buffer in shared memory, every moment counts: free it right after the last heads.
  void releaseResidentsIfLast(Value round) {
    if (plan_.releasesAtLastHeads())
      b_.when(b_.equal(b_.add(round, 1), bandEnd_), [&] { releaseResidents(); });
  }

  Value residentView(size_t n) {
    const Channel& channel = plan_.resident[n];
    return b_.make<tile::ViewOp>(channel.name(), channel.type, residentPorts_[n],
                                 residentSlots_[n]);
  }

  void receiveItem() {
    residentSlots_.clear();
    residentTiles_.clear();
    for (auto [n, channel] : llvm::enumerate(plan_.resident)) {
      residentSlots_.push_back(b_.make<tile::AwaitOp>(channel.name("Slot"), residentPorts_[n], 0));
      if (schedule_.queryInRegisters != 0)
        residentTiles_.push_back(b_.make<tile::ReadOp>(channel.name(), residentView(n)));
    }
    place_ = b_.make<tile::FetchOp>("item", residentPorts_[0], residentSlots_[0]).getResults();
    hasItem_ =
        setName(b_.compare(Builder::Predicate::ne, place_.pop_back_val(), b_.i32(0)), "hasItem");
  }

  // ---- Matmuls ----

  Value issue(tile::MatmulOp matmul, Value a, ArrayRef<Channel> channels, ValueRange slots,
              Value addend) {
    const tile::LoadOp load = KernelParts::loadOf(matmul.getB());
    const Channel* channel =
        llvm::find_if(channels, [&](const Channel& c) { return c.load == load; });
    const Value block =
        b_.make<tile::ViewOp>(channel->name(), channel->type, streamPorts_[channel->ring],
                              slots[channel - channels.begin()]);
    const tile::Matrix result = tile::matrixOf(band_.narrowed(matmul.getType()));
    const auto type =
        tile::PendingType::get(b_.getContext(), result.rows, result.columns, result.elementType);
    return b_.make<tile::MatmulAsyncOp>((nameOf(matmul) + "Soon").str(), type, a,
                                        band_.streamedOperand(matmul, block),
                                        matmul.getTransposeB(), addend);
  }

  Values issueHeads() {
    return llvm::map_to_vector(plan_.heads, [&](tile::MatmulOp head) {
      const size_t n =
          llvm::find(parts_.resident, KernelParts::loadOf(head.getA())) - parts_.resident.begin();
      const Value a = residentTiles_.empty() ? residentView(n) : residentTiles_[n];
      return issue(head, a, plan_.early, earlySlots_, Value());
    });
  }

  /// Issues tails on the operands that the last middle left in the band.
  void issueTails(ArrayRef<tile::MatmulOp> tails) {
    for (tile::MatmulOp tail : tails)
      band_.map(tail.getResult(), issue(tail, band_.lookup(tail.getA()), plan_.late, lateSlots_,
                                        band_.lookup(tail.getAddend())));
  }

  /// Waits for each of `pending`, with `leaving` newer matmuls still in flight.
  Values wait(ValueRange pending, size_t leaving) {
    return llvm::map_to_vector(pending, [&](Value product) -> Value {
      return b_.make<tile::WaitOp>(nameOf(product).drop_back(strlen("Soon")), product, leaving);
    });
  }

  /// Completes the tails, which makes the accumulators whole: they go to `targets`, which has one
  /// value for each that the loop carries. Then frees the tails' operands.
  void completeTails(ValueRange targets, ValueRange slots, size_t leaving) {
    for (auto [target, yielded] : llvm::zip(targets, loop_.getYieldedValues()))
      if (isTail(yielded)) band_.map(target, wait(band_.lookup(yielded), leaving));
    release(plan_.late, slots);
  }

  // ---- Rounds ----

  /// The values of the original loop that are live between a middle and its tails.
  Values betweenRounds() {
    llvm::SetVector<Value> live;
    for (const Value yielded : loop_.getYieldedValues())
      if (!isTail(yielded)) live.insert(yielded);
    for (tile::MatmulOp tail : leading_) live.insert(tail.getAddend());
    for (tile::MatmulOp tail : plan_.tails) live.insert(tail.getA());
    return {live.begin(), live.end()};
  }

  void carryState(ValueRange targets) {
    const Values state = band_.lookup(loop_.getYieldedValues());
    for (auto [target, yielded, value] : llvm::zip(targets, loop_.getYieldedValues(), state))
      if (!isTail(yielded)) band_.map(target, value);
  }

  [[nodiscard]] bool isScalarWork(Operation& op) const {
    return op.getNumResults() > 0 && parts_.isPlainScalar(op.getResult(0));
  }

  /// Clones what a round can work out before it has its products, so that look-ups run under them.
  void cloneScalars(Value round, bool isFirst) {
    band_.map(loop_.getInductionVar(), round);
    for (Operation& op : loop_.getBody()->without_terminator())
      if (parts_.testsForFirst(op))
        band_.map(op.getResult(0), b_.boolean(isFirst));
      else if (isScalarWork(op))
        band_.clone(op);
  }

  /// Clones the rest of a round but its loads and matmuls, calling `before` on each op first.
  void cloneMiddle(function_ref<void(Operation&)> before) {
    for (auto [head, product] : llvm::zip(plan_.heads, products_))
      band_.map(head->getResult(0), product);
    for (Operation& op : loop_.getBody()->without_terminator()) {
      if (isa<tile::MatmulOp>(op) || isScalarWork(op) ||
          (op.getNumResults() == 1 && KernelParts::loadOf(op.getResult(0))))
        continue;
      before(op);
      band_.clone(op);
    }
  }

  void firstRound() {
    release(plan_.early, earlySlots_);
    if (!residentTiles_.empty()) releaseResidents();
    releaseResidentsIfLast(begin_);
    band_.map(loop_.getRegionIterArgs(), band_.lookup(loop_.getInitArgs()));
    cloneScalars(begin_, /*isFirst=*/true);
    cloneMiddle([](Operation&) {});
    lateSlots_ = await(plan_.late);
    earlySlots_ = awaitEarly();
  }

  // Each round awaits the next one's slots early, while a matmul hides the barriers' latency.
  void laterRound(Value round) {
    const Values earlyInUse = earlySlots_, lateInUse = lateSlots_;
    takeTurn();
    issueTails(leading_);
    const Values heads = issueHeads();
    issueTails(trailing_);
    passTurn();
    carryState(loop_.getRegionIterArgs());
    cloneScalars(round, /*isFirst=*/false);

    const bool roomAhead = schedule_.stages > 1;
    bool tailsDone = false, lateAwaited = false, earlyAwaited = false;
    auto finishTails = [&](size_t leaving) {
      if (!std::exchange(tailsDone, true))
        completeTails(loop_.getRegionIterArgs(), lateInUse, leaving);
    };
    auto awaitLate = [&] {
      if (!std::exchange(lateAwaited, true)) lateSlots_ = await(plan_.late);
    };
    auto awaitBoth = [&] {
      awaitLate();
      if (!std::exchange(earlyAwaited, true)) earlySlots_ = awaitEarly();
    };
    if (trailing_.empty()) {
      finishTails(heads.size());
      if (roomAhead) awaitBoth();
    }
    products_ = wait(heads, trailing_.size());
    release(plan_.early, earlyInUse);
    releaseResidentsIfLast(round);

    // Trailing tails run under the middle, until it needs their registers.
    llvm::SetVector<Value> theirOperands;
    for (tile::MatmulOp tail : trailing_) collectSources(tail.getA(), theirOperands);
    cloneMiddle([&](Operation& op) {
      const bool accumulates = uses(op, accumulators_);
      if (!accumulates &&
          llvm::none_of(op.getResults(), [&](Value v) { return theirOperands.contains(v); }))
        return;
      if (roomAhead) awaitLate(); // its branch also keeps ptxas from hoisting the wait
      finishTails(0);
      if (roomAhead && accumulates) awaitBoth();
    });
    finishTails(0);
    awaitBoth();
  }

  /// Rounds at the item's end that hold nothing for this band are skipped, as far as the rings
  /// allow while it holds the operands of its last tails.
  Value lastUsefulRound(Item band, Value end) {
    if (schedule_.stages < 2 || parts_.filter || !parts_.placing.empty() ||
        (schedule_.bands() <= 2 && schedule_.blockN > schedule_.blockM - schedule_.bandRows))
      return end;
    const Value own =
        b_.select(b_.less(band.row, band.rowEnd), band_.lookup(loop_.getUpperBound()), b_.i32(0));
    const Value least = b_.max(b_.add(begin_, 1), b_.add(end, 1 - schedule_.stages));
    return setName(b_.max(b_.min(own, end), least), "bandEnd");
  }

  void idleRounds(Value end) {
    if (bandEnd_ == end) return;
    earlySlots_ = b_.loop("idle", bandEnd_, end, earlySlots_, [&](Value, ValueRange slots) {
      takeTurn();
      passTurn();
      release(plan_.early, slots);
      release(plan_.late, await(plan_.late));
      return awaitEarly();
    });
  }

  void laterRounds() {
    const Values originals = betweenRounds();
    Values live = band_.lookup(originals);
    const std::array state{&live, &lateSlots_, &earlySlots_};
    auto resume = [&](ValueRange carried) {
      unflatten(state, carried);
      band_.map(originals, live);
    };
    auto body = [&](Value round, ValueRange carried) {
      resume(carried);
      laterRound(round ? round : announcedRound());
      live = band_.lookup(originals);
      return flatten(state);
    };
    resume(parts_.filter
               ? b_.loopWhile(flatten(state), [&](ValueRange carried) { return body({}, carried); })
               : b_.loop("block", b_.add(begin_, 1), bandEnd_, flatten(state), body));
  }

  void runItem() {
    const Item item = plan_.order.rowsFrom(b_, place_[0], place_[1], place_[2], schedule_.blockM);
    const Item band = plan_.order.rowsFrom(b_, item.batch, item.head,
                                           setName(b_.add(item.row, band_.rowOffset()), "bandRow"),
                                           schedule_.bandRows);
    setName(item.batch, "batch");
    setName(item.head, "head");
    setName(item.row, "row");
    begin_ = parts_.filter ? announcedRound()
                           : parts_.recompute(b_, loop_.getLowerBound(), parts_.at(item));
    const Value end = parts_.recompute(b_, loop_.getUpperBound(), parts_.at(item));
    band_.begin(item, band);
    bandEnd_ = lastUsefulRound(band, end);
    firstRound();

    laterRounds();
    if (residentTiles_.empty() && !plan_.releasesAtLastHeads()) releaseResidents();
    idleRounds(end);
    finishItem();
  }

  /// The last tails, the next item's first heads, and under those this item's epilogue.
  void finishItem() {
    if (plan_.residentsComeEarly()) receiveItem();
    takeTurn();
    issueTails(plan_.tails);
    if (!plan_.residentsComeEarly()) receiveItem();
    const Values heads = issueHeads();
    passTurn();
    carryState(loop_.getResults());
    completeTails(loop_.getResults(), lateSlots_, heads.size());
    cloneEnding(b_, plan_, band_, instance_);
    products_ = wait(heads, 0);
  }

  Builder& b_;
  const HopperPlan& plan_;
  const KernelParts& parts_;
  const Schedule& schedule_;
  scf::ForOp loop_;
  Value instance_;
  Band band_;
  DenseMap<Value, Value> streamPorts_;
  Values residentPorts_;
  Value turns_;

  // Of the original loop. A leading tail starts an accumulator's chain; a trailing one continues
  // it.
  SmallVector<tile::MatmulOp> leading_, trailing_;
  Values accumulators_;

  // What the consumer holds at the point being built.
  Values place_; ///< the item's batch, head and row
  Value hasItem_, begin_, bandEnd_;
  Values residentSlots_, residentTiles_, earlySlots_, lateSlots_, products_;
};

} // namespace

void buildConsumer(Builder& b, const HopperPlan& plan, Value instance) {
  Consumer consumer(b, plan, instance);
  plan.order.whenBusy(b, [&] { consumer.run(); });
}

} // namespace attnc
