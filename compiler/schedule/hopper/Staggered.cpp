// A round whose two heads never take registers at once, which leaves some for the adder:
//
//     middle | second head, tails | middle | tails, the next round's first head
//
// That product is discarded where the next round is another item's. While any matmul runs, a load
// from shared memory takes hundreds of cycles, so each comes where the round waits for its own
// anyway.
#include "compiler/schedule/hopper/InOrder.h"

using namespace mlir;

namespace attnc {
namespace {

class Staggered : public InOrder {
public:
  using InOrder::InOrder;

protected:
  void awaitFirst() override {
    InOrder::awaitFirst();
    if (columnPort_)
      first_.insert(first_.begin() + columnPlace(), await("columnSlot", columnPort_));
  }

  Values beginItem() override {
    takeTurn();
    issueFirstHead();
    passTurn();
    readColumnValues(/*before=*/true);
    wait(plan_.heads.front(), 0);
    Values ahead = plan_.heads.front()->getResults();
    for (tile::MapOp value : plan_.columnValues)
      if (comesBefore(value) && !plan_.addsColumns()) ahead.push_back(value.getResult());
    return ahead;
  }

  void round(Value index, Value begin) override {
    beginRound();
    const Value held = slots_[0];
    cloneScalars(index, begin);
    const SmallVector<tile::MatmulOp> last = cloneMiddles();
    if (columnPort_) tile::ReleaseOp::create(b_, columnPort_, first_[columnPlace()]);
    // Before the turn, or ptxas would put off finishing the weights until it has begun.
    share(shareSlot_);
    tile::AddProductOp one = parts_.crossings.front(), other = parts_.crossings.back();
    Values message = band_.lookup(Values{one.getRow(), other.getRow(), one.getHead()});
    message.push_back(b_.i32(1));
    tile::PostOp::create(b_, sharePort_, shareSlot_, message);
    tile::PublishOp::create(b_, sharePort_, shareSlot_);

    awaitFirst();
    takeTurnFor(last);
    issueFirstHead();
    passTurn();
    wait(last, 1);
    tile::ReleaseOp::create(b_, portOf(0), held);
    readColumnValues(/*before=*/true);
    wait(plan_.heads.front(), 0);
  }

  void endItem() override {
    const Value slot = b_.make<tile::AcquireOp>("slot", sharePort_);
    tile::PostOp::create(b_, sharePort_, slot, Values(4, b_.i32(0)));
    tile::PublishOp::create(b_, sharePort_, slot);
  }

private:
  /// Of the slot with the values by column, in `first_`.
  [[nodiscard]] size_t columnPlace() const { return parts_.filter ? 2 : 1; }
  [[nodiscard]] bool comesBefore(Operation* op) const {
    return op->isBeforeInBlock(plan_.heads.back());
  }

  /// Those that the round needs before its second head, or after it.
  void readColumnValues(bool before) {
    for (const tile::MapOp value : plan_.columnValues)
      if (comesBefore(value) == before && !plan_.addsColumns())
        readColumns(value, first_[columnPlace()]);
  }

  void issueWithAddend(tile::MatmulOp matmul) {
    if (plan_.addsColumns() && llvm::is_contained(plan_.heads, matmul))
      readColumns(matmul.getAddend().getDefiningOp<tile::MapOp>(), first_[columnPlace()]);
    issue(matmul);
  }

  void issueFirstHead() {
    beginRound();
    issueWithAddend(plan_.heads.front());
  }

  void takeTurnFor(ArrayRef<tile::MatmulOp> matmuls) {
    for (const tile::MatmulOp matmul : matmuls) slotOf(streamOf(matmul));
    takeTurn();
    for (const tile::MatmulOp matmul : matmuls) issueWithAddend(matmul);
  }

  /// With the turn between them. Gives the matmuls that follow.
  SmallVector<tile::MatmulOp> cloneMiddles() {
    SmallVector<tile::MatmulOp> due;
    for (Operation& op : loop_.getBody()->without_terminator()) {
      if (auto matmul = dyn_cast<tile::MatmulOp>(op); matmul && matmul != plan_.heads.front())
        due.push_back(matmul);
      if (!isInMiddle(op) || llvm::is_contained(plan_.columnValues, dyn_cast<tile::MapOp>(op)))
        continue;
      if (!due.empty()) {
        takeTurnFor(due);
        passTurn();
        readColumnValues(/*before=*/false);
        // Its branch also keeps ptxas from starting on the second middle before the turn.
        shareSlot_ = b_.make<tile::AcquireOp>("slot", sharePort_);
        wait(std::exchange(due, {}), 0);
        tile::ReleaseOp::create(b_, portOf(1), slots_[1]);
      }
      band_.clone(op);
    }
    return due;
  }

  Value shareSlot_; ///< for this round's weights
};

} // namespace

LogicalResult verifyStaggered(const HopperPlan& plan) {
  const KernelParts& parts = plan.parts;
  // Each matmul as the number of its stream, with a dash for any work between two of them.
  std::string order;
  for (Operation& op : scf::ForOp(parts.loop).getBody()->without_terminator())
    if (auto matmul = dyn_cast<tile::MatmulOp>(op))
      order += KernelParts::loadOf(matmul.getB()) == plan.early.front().load ? '0' : '1';
    else if (isa<tile::MapOp, tile::RestoreOp, scf::IfOp>(op) && !order.empty())
      order += '-';
  order.erase(llvm::unique(order), order.end());
  auto takesColumns = [&](tile::MatmulOp head) {
    return head.getAddend() &&
           llvm::is_contained(plan.columnValues, head.getAddend().getDefiningOp<tile::MapOp>());
  };
  const bool addsAllOrNone = !plan.addsColumns() || (llvm::all_of(plan.heads, takesColumns) &&
                                                     plan.columnValues.size() == plan.heads.size());
  if (order == "0-1-0" && addsAllOrNone && plan.heads.size() == 2 && plan.early.size() == 2 &&
      !parts.crossings.empty() &&
      KernelParts::loadOf(tile::MatmulOp(plan.heads.back()).getB()) == plan.early.back().load &&
      KernelParts::loadOf(tile::AddProductOp(parts.crossings.front()).getB()) ==
          plan.resident.front().load)
    return success();
  return parts.kernel->emitOpError("can't be scheduled with adder=1: tile it with that schedule");
}

void buildStaggered(Builder& b, const HopperPlan& plan, Value instance) {
  Staggered consumer(b, plan, instance);
  plan.order.whenBusy(b, [&] { consumer.run(); });
}

} // namespace attnc
