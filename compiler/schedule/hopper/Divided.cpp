// A round that two consumers divide, where one can't hold both accumulators. They have the same
// rows, and each takes one head and one tail. The leader passes its weights on before it
// rounds them, and from those the follower makes its own:
//
//     leader:    first head | middle | first tail
//     follower:              second head | middle | second tail
//
// Heads that read both operands from shared memory take all of its time, so each consumer keeps
// some columns of its resident operand in registers.
#include "compiler/schedule/hopper/InOrder.h"

#include <llvm/ADT/SetVector.h>

using namespace mlir;

namespace attnc {
namespace {

/// The first tail's weights in f32, which the same op gives after them. Null if it doesn't.
Value relayedOf(const HopperPlan& plan) {
  Operation* op = tile::MatmulOp(plan.tails[0]).getA().getDefiningOp();
  return op != nullptr && op->getNumResults() == 2 ? op->getResult(1) : Value();
}

/// The ops of a round that the `n`-th tail's weights come from, short of the relayed ones.
llvm::SetVector<Operation*> sourcesOf(const HopperPlan& plan, size_t n) {
  Block* round = scf::ForOp(plan.parts.loop).getBody();
  const Value relayed = n == 0 ? Value() : relayedOf(plan);
  llvm::SetVector<Operation*> ops;
  auto add = [&](Value value) {
    Operation* op = value.getDefiningOp();
    if (op != nullptr && op->getBlock() == round && value != relayed) ops.insert(op);
  };
  add(tile::MatmulOp(plan.tails[n]).getA());
  for (size_t done = 0; done < ops.size(); ++done)
    ops[done]->walk([&](Operation* inner) { llvm::for_each(inner->getOperands(), add); });
  return ops;
}

class Divided : public InOrder {
public:
  Divided(Builder& b, const HopperPlan& plan, Value instance)
      : InOrder(b, plan, instance),
        relayPort_(b.make<tile::OpenOp>("relayPort", plan.relayRing, b.i32(0))) {}

  /// As the leader for 0, and as the follower for 1.
  void runAs(size_t n) {
    leads_ = n == 0;
    head_ = plan_.heads[n];
    tail_ = plan_.tails[n];
    foreignTail_ = plan_.tails[1 - n];
    own_ = sourcesOf(plan_, n);
    run();
  }

protected:
  Values beginItem() override {
    const Value resident = residentView(residentOf(head_.getA()));
    if (tile::matrixOf(resident).columns > kHeldColumns)
      held_ = b_.make<tile::ReadOp>("held", columnsOf(resident, 0, kHeldColumns));
    else
      held_ = {};
    return {};
  }

  void round(Value index, Value begin) override {
    beginRound();
    slotOf(streamOf(head_));
    const Value columnSlot = columnPort_ ? await("columnSlot", columnPort_) : Value();
    takeTurn();
    issueHead();
    passTurn();
    cloneScalars(index, begin);
    for (const tile::MapOp value : plan_.columnValues)
      if (own_.contains(value)) readColumns(value, columnSlot);
    wait(head_, 0);
    releaseStreamOf(head_);
    if (columnSlot) tile::ReleaseOp::create(b_, columnPort_, columnSlot);

    if (!leads_) receiveWeights();
    for (Operation& op : loop_.getBody()->without_terminator())
      if (own_.contains(&op) && isInMiddle(op) &&
          !llvm::is_contained(plan_.columnValues, dyn_cast<tile::MapOp>(op)))
        band_.clone(op);
    if (leads_) sendWeights();

    slotOf(streamOf(tail_));
    takeTurn();
    issue(tail_);
    passTurn();
    awaitFirst();
    wait(tail_, 0);
    releaseStreamOf(tail_);
    band_.map(foreignTail_.getResult(), band_.lookup(foreignTail_.getAddend()));
  }

  Value foreignResult() override {
    return loop_.getResult(foreignTail_->use_begin()->getOperandNumber());
  }

private:
  Value columnsOf(Value matrix, int64_t first, int64_t count) {
    const tile::Matrix whole = tile::matrixOf(matrix);
    return b_.make<tile::SliceOp>(
        nameOf(matrix),
        tile::SharedType::get(b_.getContext(), whole.rows, count, whole.elementType), matrix,
        b_.i32(0), b_.i32(first));
  }

  void issueHead() {
    if (!held_) return issue(head_);
    const Value resident = residentView(residentOf(head_.getA())), block = blockOf(head_);
    const int64_t rest = tile::matrixOf(resident).columns - kHeldColumns;
    auto multiply = [&](Value a, Value b, Value addend) -> Value {
      return b_.make<tile::MatmulAsyncOp>((nameOf(head_) + "Soon").str(),
                                          pending(head_.getType().getColumns()), a, b,
                                          /*transposeB=*/true, addend);
    };
    const Value begun = multiply(held_, columnsOf(block, 0, kHeldColumns), Value());
    const Value others = columnsOf(resident, kHeldColumns, rest);
    band_.map(head_.getResult(), multiply(others, columnsOf(block, kHeldColumns, rest), begun));
  }

  void releaseStreamOf(tile::MatmulOp matmul) {
    tile::ReleaseOp::create(b_, portOf(streamOf(matmul)), slots_[streamOf(matmul)]);
  }

  void sendWeights() {
    const Value slot = b_.make<tile::AcquireOp>("slot", relayPort_);
    tile::PutOp::create(b_, relayPort_, slot, band_.lookup(relayedOf(plan_)));
    tile::PublishOp::create(b_, relayPort_, slot);
  }

  void receiveWeights() {
    const Value slot = await("slot", relayPort_), weights = relayedOf(plan_);
    band_.map(weights,
              b_.make<tile::GetOp>("relayed", band_.narrowed(weights.getType()), relayPort_, slot)
                  .getTiles());
    tile::ReleaseOp::create(b_, relayPort_, slot);
  }

  Value relayPort_, held_;
  bool leads_ = false;
  tile::MatmulOp head_, tail_, foreignTail_;
  llvm::SetVector<Operation*> own_;
};

/// Whether the `n`-th consumer can do its tail from its own head, which reads the other stream.
bool standsAlone(const HopperPlan& plan, size_t n) {
  tile::MatmulOp head = plan.heads[n], tail = plan.tails[n];
  const llvm::SetVector<Operation*> sources = sourcesOf(plan, n);
  return sources.contains(head) && llvm::count_if(sources, llvm::IsaPred<tile::MatmulOp>) == 1 &&
         head.getTransposeB() && head.getB() == plan.early[n].load->getResult(0) &&
         KernelParts::loadOf(tail.getB()) == plan.early[1 - n].load &&
         isa<BlockArgument>(tail.getAddend()) && tail.getAddend().hasOneUse() &&
         isa<scf::YieldOp>(*tail->user_begin());
}

} // namespace

LogicalResult verifyDivided(const HopperPlan& plan) {
  const KernelParts& parts = plan.parts;
  auto takesBoth = [&](tile::StoreOp store) {
    return llvm::all_of(parts.loop->getResults(),
                        [&](Value sums) { return dependsOn(store.getValue(), sums); });
  };
  if (plan.schedule.bands() == 1 && parts.crossings.empty() && plan.heads.size() == 2 &&
      plan.tails.size() == 2 && plan.early.size() == 2 && parts.loop->getNumResults() == 2 &&
      !plan.addsColumns() && relayedOf(plan) && standsAlone(plan, 0) && standsAlone(plan, 1) &&
      llvm::none_of(parts.loop->getBlock()->getOps<tile::StoreOp>(), takesBoth))
    return success();
  return parts.kernel->emitOpError("can't be scheduled with relay=1: tile it with that schedule");
}

void buildDivided(Builder& b, const HopperPlan& plan, Value instance) {
  Divided consumer(b, plan, instance);
  auto as = [&](size_t n) {
    consumer.runAs(n);
    return Values();
  };
  plan.order.whenBusy(b, [&] {
    b.choose(b.equal(instance, b.i32(0)), [&] { return as(0); }, [&] { return as(1); });
  });
}

} // namespace attnc
