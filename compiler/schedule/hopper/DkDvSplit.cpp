// Loop::DkDvSplit, for where one consumer can't hold both accumulators. The two have the same rows.
// The leader passes P on before it rounds it, and from that the follower makes dS:
//
//     leader:    S | P | dV
//     follower:      dP | dS | dK
//
// A GEMM that reads both operands from shared memory takes all of its time, so each consumer keeps
// some columns of its stationary operand in registers.
#include "compiler/schedule/hopper/Backward.h"

#include <llvm/ADT/SetVector.h>

using namespace mlir;

namespace attnc {
namespace {

/// The weights of dV in f32, which the same op gives after them. Null if it doesn't.
Value exactP(const HopperPlan& plan) {
  Operation* op = tile::MatmulOp(plan.secondGemms[0]).getA().getDefiningOp();
  return op != nullptr && op->getNumResults() == 2 ? op->getResult(1) : Value();
}

/// The ops of an iteration that the `n`-th second GEMM's weights come from, short of the P that is
/// passed.
llvm::SetVector<Operation*> sourcesOf(const HopperPlan& plan, size_t n) {
  Block* body = scf::ForOp(plan.parts.loop).getBody();
  const Value passed = n == 0 ? Value() : exactP(plan);
  llvm::SetVector<Operation*> ops;
  auto add = [&](Value value) {
    Operation* op = value.getDefiningOp();
    if (op != nullptr && op->getBlock() == body && value != passed) ops.insert(op);
  };
  add(tile::MatmulOp(plan.secondGemms[n]).getA());
  for (size_t done = 0; done < ops.size(); ++done)
    ops[done]->walk([&](Operation* inner) { llvm::for_each(inner->getOperands(), add); });
  return ops;
}

class DkDvSplit : public Backward {
public:
  DkDvSplit(Builder& b, const HopperPlan& plan, Value instance)
      : Backward(b, plan, instance, b.i32(0)) {}

  /// As the leader for 0, and as the follower for 1.
  void runAs(size_t n) {
    leads_ = n == 0;
    first_ = plan_.firstGemms[n];
    second_ = plan_.secondGemms[n];
    foreign_ = plan_.secondGemms[1 - n];
    own_ = sourcesOf(plan_, n);
    run();
  }

protected:
  Values beginItem() override {
    const Value whole = stationaryView(stationaryOf(first_.getA()));
    held_ = tile::matrixOf(whole).columns > kHeldColumns
                ? b_.make<tile::ReadOp>("held", sharedColumns(b_, whole, b_.i32(0), kHeldColumns))
                : Value();
    return {};
  }

  void iteration(Value index) override {
    awaitOperands(first_);
    const Value statistics = statisticsPort_ ? await("statisticsSlot", statisticsPort_) : Value();
    pingPong([&] { held_ ? issueFromHeld() : issue(first_); });
    cloneScalarsAt(index);
    for (const tile::MapOp value : plan_.rowStatistics)
      if (own_.contains(value)) readStatistic(value, statistics);
    wait(first_, 0);
    releaseStream(streamOf(first_));
    if (statistics) tile::ReleaseOp::create(b_, statisticsPort_, statistics);

    if (!leads_) handOver(/*sends=*/false, exactP(plan_));
    for (Operation& op : loop_.getBody()->without_terminator())
      if (own_.contains(&op) && isSoftmax(op) && !isStatistic(op)) band_.clone(op);
    if (leads_) handOver(/*sends=*/true, exactP(plan_));

    awaitOperands(second_);
    pingPong([&] { issue(second_); });
    awaitFirst();
    wait(second_, 0);
    releaseStream(streamOf(second_));
    band_.map(foreign_.getResult(), band_.lookup(foreign_.getAddend()));
  }

  Value foreignResult() override {
    return loop_.getResult(foreign_->use_begin()->getOperandNumber());
  }

private:
  void issueFromHeld() {
    const Value whole = stationaryView(stationaryOf(first_.getA())), block = blockOf(first_);
    const int64_t rest = tile::matrixOf(whole).columns - kHeldColumns;
    auto multiply = [&](Value a, int64_t column, int64_t count, Value addend) {
      return startGemm(b_, nameOf(first_), a, sharedColumns(b_, block, b_.i32(column), count),
                       /*transposeB=*/true, addend);
    };
    const Value begun = multiply(held_, 0, kHeldColumns, Value());
    band_.map(first_.getResult(), multiply(sharedColumns(b_, whole, b_.i32(kHeldColumns), rest),
                                           kHeldColumns, rest, begun));
  }

  Value held_;
  bool leads_ = false;
  tile::MatmulOp first_, second_, foreign_; ///< this consumer's GEMMs, and the other's second
  llvm::SetVector<Operation*> own_;
};

/// Whether the `n`-th consumer can do its second GEMM from its own first, which reads the other
/// stream.
bool standsAlone(const HopperPlan& plan, size_t n) {
  tile::MatmulOp first = plan.firstGemms[n], second = plan.secondGemms[n];
  const llvm::SetVector<Operation*> sources = sourcesOf(plan, n);
  return sources.contains(first) && llvm::count_if(sources, llvm::IsaPred<tile::MatmulOp>) == 1 &&
         first.getTransposeB() && first.getB() == plan.early[n].load->getResult(0) &&
         KernelParts::loadOf(second.getB()) == plan.early[1 - n].load &&
         isa<BlockArgument>(second.getAddend()) && second.getAddend().hasOneUse() &&
         isa<scf::YieldOp>(*second->user_begin());
}

} // namespace

LogicalResult verifyDkDvSplit(const HopperPlan& plan) {
  const KernelParts& parts = plan.parts;
  auto takesBoth = [&](tile::StoreOp store) {
    return llvm::all_of(parts.loop->getResults(),
                        [&](Value sums) { return dependsOn(store.getValue(), sums); });
  };
  if (plan.schedule.bands() == 1 && parts.dqProducts.empty() && plan.firstGemms.size() == 2 &&
      plan.secondGemms.size() == 2 && plan.early.size() == 2 && parts.loop->getNumResults() == 2 &&
      !plan.addsStatistics() && exactP(plan) && standsAlone(plan, 0) && standsAlone(plan, 1) &&
      llvm::none_of(parts.loop->getBlock()->getOps<tile::StoreOp>(), takesBoth))
    return success();
  return parts.kernel->emitOpError(
      "can't be scheduled with loop=dkdv-split: tile it with that schedule");
}

void buildDkDvSplit(Builder& b, const HopperPlan& plan, Value instance) {
  DkDvSplit consumer(b, plan, instance);
  auto as = [&](size_t n) {
    consumer.runAs(n);
    return Values();
  };
  plan.order.whenBusy(b, [&] {
    b.choose(b.equal(instance, b.i32(0)), [&] { return as(0); }, [&] { return as(1); });
  });
}

} // namespace attnc
