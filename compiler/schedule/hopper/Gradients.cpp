// Loop::Gradient, DkDv and DkDvDq, which issue all first GEMMs at once, and then all others:
//
//     S, dP | softmax | dV, dK, dQ | add dQ to its sums
//
// dQ runs down the rows of both bands. The consumers pass their dS to each other through shared
// memory, and each takes one square of the result.
#include "compiler/schedule/hopper/Backward.h"

using namespace mlir;

namespace attnc {
namespace {

/// Makes each branch read a row statistic for itself, so that it holds no registers before.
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

/// Whether a row statistic is used outside any branch.
bool isUsedEarly(tile::MapOp value) {
  return llvm::any_of(value->getUsers(),
                      [&](Operation* user) { return user->getBlock() == value->getBlock(); });
}

class Gradients : public Backward {
public:
  Gradients(Builder& b, const HopperPlan& plan, Value instance)
      : Backward(b, plan, instance, instance) {
    if (!dsPort_) return;
    const Value other = setName(b_.sub(b_.i32(1), instance), "other");
    keys_ = {stationaryOf(tile::AddProductOp(parts_.dqProducts.front()).getB()),
             stationary_.size()};
    stationary_.push_back(stationary_[keys_[0]]);
    stationaryPorts_.push_back(b_.make<tile::OpenOp>("otherPort", stationary_.back()->ring, other));
    dsPorts_ = {dsPort_, b_.make<tile::OpenOp>("otherDsPort", plan.dsRing, other)};
  }

protected:
  void iteration(Value index) override {
    // A GEMM on two shared operands takes all of shared memory's time, so these loads go first.
    Value statistics;
    if (llvm::any_of(plan_.rowStatistics, isUsedEarly))
      statistics = await("statisticsSlot", statisticsPort_);
    for (const tile::MapOp value : plan_.rowStatistics)
      if (isUsedEarly(value)) readStatistic(value, statistics);
    pingPong([&] { issue(plan_.firstGemms); });
    cloneScalarsAt(index);
    softmax(statisticsPort_ && !statistics ? await("statisticsSlot", statisticsPort_) : statistics);
    if (plan_.secondGemms.empty()) return awaitFirst();

    tile::WriteOp ds = dsPort_ ? writeDs(b_.make<tile::AcquireOp>("slot", dsPort_)) : nullptr;
    if (ds) {
      tile::FenceOp::create(b_);
      tile::PublishOp::create(b_, dsPort_, ds.getSlot(), /*converged=*/true);
    }
    awaitOperands(plan_.secondGemms);
    Value dq;
    pingPong([&] {
      issue(plan_.secondGemms);
      if (ds) dq = issueDq(ds.getMatrix());
    });
    awaitFirst();
    wait(plan_.secondGemms, dsSlots_.size());
    releaseStreams(/*ofSecondGemms=*/true);
    if (dq) addDq(dq);
  }

  void endItem() override {
    if (plan_.interleaving) plan_.interleaving->signalAdded(b_, place_[0], place_[1]);
  }

private:
  /// Frees the operands that second GEMMs read, or those that they don't.
  void releaseStreams(bool ofSecondGemms) {
    for (size_t n = 0; n < early_.size(); ++n)
      if (llvm::any_of(plan_.secondGemms, [&](auto gemm) { return streamOf(gemm) == n; }) ==
          ofSecondGemms)
        releaseStream(n);
  }

  void softmax(Value statistics) {
    // Work on the first product alone needn't wait for the others.
    const ArrayRef<tile::MatmulOp> others = ArrayRef(plan_.firstGemms).drop_front();
    bool complete = false;
    auto waitForOthers = [&] {
      if (std::exchange(complete, true)) return;
      wait(others, 0);
      releaseStreams(/*ofSecondGemms=*/false);
    };
    wait(plan_.firstGemms.front(), others.size());
    SmallVector<tile::RowOp> rows;
    for (Operation& op : loop_.getBody()->without_terminator()) {
      auto map = dyn_cast<tile::MapOp>(op);
      if (isStatistic(op)) {
        if (!isUsedEarly(map)) rows.push_back(readStatistic(map, statistics));
      } else if (isSoftmax(op)) {
        auto feeds = [&](Operation* gemm) { return llvm::is_contained(gemm->getUsers(), &op); };
        if (others.empty() || (op.getNumRegions() > 0 && !map) || llvm::any_of(others, feeds))
          waitForOthers();
        band_.clone(op);
      }
    }
    waitForOthers();
    llvm::for_each(rows, sinkIntoBranches);
    if (statistics) tile::ReleaseOp::create(b_, statisticsPort_, statistics);
  }

  /// With two parts each consumer takes one, and else half of the columns.
  Value squareColumn(bool ofDs) {
    return (parts_.dqProducts.size() > 1) == ofDs ? b_.mul(instance_, kDqSquare) : b_.i32(0);
  }

  Value issueDq(tile::SharedType type) {
    dsSlots_ = llvm::map_to_vector(dsPorts_, [&](Value port) { return await("dsSlot", port); });
    auto operand = [&](Value whole, bool isDs) { return dqOperand(b_, whole, squareColumn(isDs)); };
    Value product;
    for (auto [port, slot, keys] : llvm::zip(dsPorts_, dsSlots_, keys_)) {
      const Value ds = operand(b_.make<tile::ViewOp>("shared", type, port, slot), true);
      product = startDq(b_, ds, operand(stationaryView(keys), false), product);
    }
    return product;
  }

  void addDq(Value product) {
    const Value sums = finish(product, 0);
    for (auto [port, slot] : llvm::zip(dsPorts_, dsSlots_)) tile::ReleaseOp::create(b_, port, slot);
    tile::AddProductOp first = parts_.dqProducts.front(), last = parts_.dqProducts.back();
    const Value row = b_.select(b_.equal(instance_, b_.i32(0)), band_.lookup(first.getRow()),
                                band_.lookup(last.getRow()));
    tile::AddOp::create(b_, sums, first.getSums(), band_.lookup(first.getBatch()),
                        band_.lookup(first.getHead()), row, squareColumn(/*ofDs=*/false),
                        band_.lookup(first.getEnd()));
  }

  // For this band, and then for the other.
  std::array<size_t, 2> keys_{}; ///< among the stationary operands
  Values dsPorts_, dsSlots_;
};

} // namespace

void buildGradients(Builder& b, const HopperPlan& plan, Value instance) {
  Gradients consumer(b, plan, instance);
  plan.order.whenBusy(b, [&] { consumer.run(); });
}

} // namespace attnc
