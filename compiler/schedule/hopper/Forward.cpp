// Loop::Forward: the software-pipelined loop of Hopper.h, on one band of each work item.
#include "compiler/schedule/hopper/Consumer.h"

#include <llvm/ADT/SetVector.h>

using namespace mlir;

namespace attnc {
namespace {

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

class Forward : public Consumer {
public:
  Forward(Builder& b, const HopperPlan& plan, Value instance)
      : Consumer(b, plan, instance, instance) {
    for (tile::MatmulOp gemm : plan.secondGemms)
      (isSum(gemm.getAddend()) ? trailing_ : leading_).push_back(gemm);
    for (auto [carried, yielded] : llvm::zip(loop_.getRegionIterArgs(), loop_.getYieldedValues()))
      if (isSum(yielded)) accumulators_.push_back(carried);
  }

  void run() {
    receiveItem(stationary_.size());
    awaitNext(plan_.early.size());
    pingPong([&] { startFirstGemms(); });
    finishFirstGemms(0);

    State state{&place_, &stationarySlots_, &stationaryTiles_};
    state.append(next_.state());
    state.push_back(&products_);
    b_.repeat(flatten(state), [&](ValueRange carried) {
      auto after = [&](auto step) {
        unflatten(state, carried);
        (this->*step)();
        Values next = flatten(state);
        next.append(hasItem_);
        return next;
      };
      if (!plan_.order.mayBeLower()) return after(&Forward::runItem);
      unflatten(state, carried);
      const Item item = currentItem();
      return b_.choose(
          setName(b_.less(ownBand(item).row, item.rowEnd), "isUsed"),
          [&] { return after(&Forward::runItem); }, [&] { return after(&Forward::passItem); });
    });
    finishStores();
  }

private:
  void runItem() {
    const Item item = currentItem(), band = ownBand(item);
    nameItem();
    begin_ = firstIndex(item);
    const Value end = parts_.recompute(b_, loop_.getUpperBound(), parts_.at(item));
    band_.begin(item, band);
    bandEnd_ = lastUsefulIteration(band, end);
    const Value isEmpty = seesNothing(end);
    const Value idleFrom = isEmpty ? b_.select(isEmpty, end, bandEnd_) : bandEnd_;
    if (isEmpty) bandEnd_ = setName(b_.select(isEmpty, b_.add(begin_, 1), bandEnd_), "bandEnd");
    firstIteration();
    const Values live = betweenIterations();
    forEachIteration(b_.add(begin_, 1), bandEnd_, /*isFirst=*/false, {live, live, live, live},
                     {&late_}, [&](Value index) { laterIteration(index); });
    if (stationaryTiles_.empty() && !plan_.releasesAtLastUse()) releaseStationary();
    if (isEmpty) emptyIterations(idleFrom);
    idleIterations(idleFrom, end);
    finishItem();
  }

  /// A band that lies past its item's end only passes the slots and its turns on.
  void passItem() {
    const Item item = currentItem();
    const Value end = parts_.recompute(b_, loop_.getUpperBound(), parts_.at(item));
    release(plan_.early, next_.slots);
    releaseStationary();
    b_.loop("passed", b_.add(firstIndex(item), 1), end, {}, [&](Value, ValueRange) {
      pingPong([] {});
      release(plan_.late, await(plan_.late));
      release(plan_.early, await(plan_.early));
      return Values();
    });
    release(plan_.late, await(plan_.late));
    awaitNext(plan_.early.size());
    startNextItem([] {});
    finishFirstGemms(0);
  }

  /// Its first GEMMs, in one turn with what `before` issues.
  void startNextItem(function_ref<void()> before) {
    if (plan_.stationaryComeEarly()) receiveItem(stationary_.size());
    pingPong([&] {
      before();
      if (!plan_.stationaryComeEarly()) receiveItem(stationary_.size());
      startFirstGemms();
    });
  }

  void firstIteration() {
    release(plan_.early, next_.slots);
    if (!stationaryTiles_.empty()) releaseStationary();
    releaseStationaryIfLast(begin_);
    band_.map(loop_.getRegionIterArgs(), band_.lookup(loop_.getInitArgs()));
    cloneScalars(begin_, [&] { return b_.boolean(true); });
    cloneSoftmax([](Operation&) {});
    late_ = await(plan_.late);
    awaitNext(plan_.early.size());
  }

  // Each iteration awaits the next one's slots early, while a GEMM hides the barriers' latency.
  void laterIteration(Value index) {
    const Values lateInUse = late_;
    // A tile of a table takes longer to arrive than the GEMMs hide.
    const bool looksUpFirst = !loop_.getOps<tile::LookupOp>().empty();
    auto scalars = [&] { cloneScalars(index, [&] { return b_.boolean(false); }); };
    if (looksUpFirst) scalars();
    pingPong([&] {
      issue(leading_);
      startFirstGemms();
      issue(trailing_);
    });
    carryState(loop_.getRegionIterArgs());
    if (!looksUpFirst) scalars();

    const bool roomAhead = schedule_.stages > 1;
    bool summed = false, lateAwaited = false, earlyAwaited = false;
    auto finishSums = [&](size_t leaving) {
      if (!std::exchange(summed, true))
        finishSecondGemms(loop_.getRegionIterArgs(), lateInUse, leaving);
    };
    auto awaitLate = [&] {
      if (!std::exchange(lateAwaited, true)) late_ = await(plan_.late);
    };
    auto awaitBoth = [&] {
      awaitLate();
      if (!std::exchange(earlyAwaited, true)) awaitNext(plan_.early.size());
    };
    if (trailing_.empty()) {
      finishSums(products_.size());
      if (roomAhead) awaitBoth();
    }
    finishFirstGemms(trailing_.size());
    release(plan_.early, early_);
    releaseStationaryIfLast(index);

    // Trailing GEMMs run under the softmax, until it needs their registers.
    llvm::SetVector<Value> theirOperands;
    for (tile::MatmulOp gemm : trailing_) collectSources(gemm.getA(), theirOperands);
    cloneSoftmax([&](Operation& op) {
      const bool accumulates = uses(op, accumulators_);
      if (!accumulates &&
          llvm::none_of(op.getResults(), [&](Value v) { return theirOperands.contains(v); }))
        return;
      if (roomAhead) awaitLate(); // its branch also keeps ptxas from hoisting the wait
      finishSums(0);
      if (roomAhead && accumulates) awaitBoth();
    });
    finishSums(0);
    awaitBoth();
  }

  /// Iterations at the item's end that hold nothing for this band are skipped, as far as the rings
  /// allow while it holds the operands of its last second GEMMs.
  Value lastUsefulIteration(Item band, Value end) {
    if (!schedule_.skipsIdleBlocks() || parts_.filter || !parts_.placing.empty()) return end;
    const Value own =
        b_.select(b_.less(band.row, band.rowEnd), band_.lookup(loop_.getUpperBound()), b_.i32(0));
    const Value least = b_.max(b_.add(begin_, 1), b_.add(end, 1 - schedule_.stages));
    return setName(b_.max(b_.min(own, end), least), "bandEnd");
  }

  /// Whether the band sees none of the item's keys, as past its request's last row. So a decoding
  /// request beside a long chunk has a tile of one band, which has the tensor cores to itself.
  Value seesNothing(Value end) {
    if (schedule_.splits == 1 || schedule_.bands() == 1 || parts_.filter) return {};
    return setName(b_.negate(b_.less(band_.lookup(loop_.getLowerBound()), end)), "isEmpty");
  }

  /// Such a band only passes the slots on. Its weights are zeros, whichever values it holds last.
  void emptyIterations(Value end) {
    const State state{&late_, &next_.slots};
    unflatten(state, b_.loop("empty", bandEnd_, end, flatten(state), [&](Value, ValueRange slots) {
      unflatten(state, slots);
      pingPong([] {});
      release(plan_.late, late_);
      release(plan_.early, next_.slots);
      late_ = await(plan_.late);
      next_.slots = await(plan_.early);
      return flatten(state);
    }));
  }

  void idleIterations(Value begin, Value end) {
    if (begin == end) return;
    next_.slots = b_.loop("idle", begin, end, next_.slots, [&](Value, ValueRange slots) {
      pingPong([] {});
      release(plan_.early, slots);
      release(plan_.late, await(plan_.late));
      return await(plan_.early);
    });
  }

  /// The last second GEMMs, the next item's first ones, and under those this item's epilogue.
  void finishItem() {
    startNextItem([&] { issue(plan_.secondGemms); });
    carryState(loop_.getResults());
    finishSecondGemms(loop_.getResults(), late_, products_.size());
    cloneEpilogue();
    finishFirstGemms(0);
  }

  /// Whether `value` is the result of a second GEMM.
  [[nodiscard]] bool isSum(Value value) const {
    return llvm::is_contained(plan_.secondGemms, value.getDefiningOp<tile::MatmulOp>());
  }

  void startFirstGemms() {
    takeNext();
    products_ = llvm::map_to_vector(plan_.firstGemms, [&](auto gemm) { return start(gemm); });
  }

  void finishFirstGemms(size_t leaving) {
    for (Value& product : products_) product = finish(product, leaving);
  }

  /// The accumulators go to `targets`, which has one value for each that the loop carries.
  void finishSecondGemms(ValueRange targets, ValueRange slots, size_t leaving) {
    for (auto [target, yielded] : llvm::zip(targets, loop_.getYieldedValues()))
      if (isSum(yielded)) band_.map(target, finish(band_.lookup(yielded), leaving));
    release(plan_.late, slots);
  }

  /// With one buffer in shared memory, every moment counts: free it right after its last GEMM.
  void releaseStationaryIfLast(Value index) {
    if (plan_.releasesAtLastUse())
      b_.when(b_.equal(b_.add(index, 1), bandEnd_), [&] { releaseStationary(); });
  }

  /// The values of the original loop that are live between a softmax and its second GEMMs.
  Values betweenIterations() {
    llvm::SetVector<Value> live;
    for (const Value yielded : loop_.getYieldedValues())
      if (!isSum(yielded)) live.insert(yielded);
    for (tile::MatmulOp gemm : leading_) live.insert(gemm.getAddend());
    for (tile::MatmulOp gemm : plan_.secondGemms) live.insert(gemm.getA());
    return {live.begin(), live.end()};
  }

  void carryState(ValueRange targets) {
    const Values state = band_.lookup(loop_.getYieldedValues());
    for (auto [target, yielded, value] : llvm::zip(targets, loop_.getYieldedValues(), state))
      if (!isSum(yielded)) band_.map(target, value);
  }

  /// Calls `before` on each op first.
  void cloneSoftmax(function_ref<void(Operation&)> before) {
    for (auto [gemm, product] : llvm::zip(plan_.firstGemms, products_))
      band_.map(gemm->getResult(0), product);
    for (Operation& op : loop_.getBody()->without_terminator()) {
      if (!isSoftmax(op)) continue;
      before(op);
      band_.clone(op);
    }
  }

  // Of the original loop. A leading second GEMM starts an accumulator's chain; a trailing one
  // continues it.
  SmallVector<tile::MatmulOp> leading_, trailing_;
  Values accumulators_;

  Value begin_, bandEnd_;
  Values products_; ///< of the first GEMMs
};

} // namespace

void buildForward(Builder& b, const HopperPlan& plan, Value instance) {
  Forward consumer(b, plan, instance);
  plan.order.inRole(b).whenBusy(b, [&] { consumer.run(); });
}

} // namespace attnc
