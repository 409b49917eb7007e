// A round with all of its heads in one turn, and all of its tails in the other:
//
//     heads | middle | tails, crossed product | add that to its sums
//
// A crossed product runs down the rows of both bands. The consumers pass their weights to each
// other through shared memory, and each takes 64x64 of the result.
#include "compiler/schedule/hopper/InOrder.h"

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

class Whole : public InOrder {
public:
  Whole(Builder& b, const HopperPlan& plan, Value instance) : InOrder(b, plan, instance) {
    if (!sharePort_) return;
    const Value other = setName(b_.sub(b_.i32(1), instance), "other");
    crossedResident_ = residentOf(tile::AddProductOp(parts_.crossings.front()).getB());
    residents_.push_back(residents_[crossedResident_]); // the other band's comes last
    residentPorts_.push_back(b_.make<tile::OpenOp>("otherPort", residents_.back()->ring, other));
    sharePorts_ = {sharePort_, b_.make<tile::OpenOp>("otherSharePort", plan.shareRing, other)};
  }

protected:
  void round(Value index, Value begin) override {
    beginRound();
    // No other load gets through to shared memory under the heads, so these go first.
    const Value earlySlot =
        llvm::any_of(plan_.columnValues, isUsedEarly) ? await("columnSlot", columnPort_) : Value();
    for (const tile::MapOp value : plan_.columnValues)
      if (isUsedEarly(value)) readColumns(value, earlySlot);
    takeTurn();
    for (const tile::MatmulOp head : plan_.heads) issue(head);
    passTurn();
    cloneScalars(index, begin);
    middle(columnPort_ && !earlySlot ? await("columnSlot", columnPort_) : earlySlot);
    if (plan_.tails.empty()) return awaitFirst();

    if (sharePort_) {
      tile::WriteOp written = share(b_.make<tile::AcquireOp>("slot", sharePort_));
      shared_ = written.getMatrix();
      tile::PublishOp::create(b_, sharePort_, written.getSlot());
    }
    for (const tile::MatmulOp tail : plan_.tails) slotOf(streamOf(tail));
    takeTurn();
    for (const tile::MatmulOp tail : plan_.tails) issue(tail);
    const Value crossed = sharePort_ ? issueCrossed() : Value();
    passTurn();
    awaitFirst();
    wait(plan_.tails, shareSlots_.size());
    releaseStreams(/*ofTails=*/true);
    if (crossed) addCrossed(crossed);
  }

private:
  /// Frees the operands that tails read, or those that they don't.
  void releaseStreams(bool ofTails) {
    for (size_t n = 0; n < slots_.size(); ++n)
      if (llvm::any_of(plan_.tails, [&](tile::MatmulOp tail) { return streamOf(tail) == n; }) ==
          ofTails)
        tile::ReleaseOp::create(b_, portOf(n), slots_[n]);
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

  /// With two parts each consumer takes one, and else half of the columns.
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
                                       /*transposeB=*/false, product, /*transposeA=*/true);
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

  size_t crossedResident_ = 0;
  Values sharePorts_, shareSlots_;
  tile::SharedType shared_;
};

} // namespace

void buildWhole(Builder& b, const HopperPlan& plan, Value instance) {
  Whole consumer(b, plan, instance);
  plan.order.whenBusy(b, [&] { consumer.run(); });
}

} // namespace attnc
