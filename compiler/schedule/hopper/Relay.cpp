// Two consumers that share a band, each with half of the output's columns. The leader alone does
// the work on narrow tiles, which is the heads and the softmax, and passes on those that the work
// on wide tiles uses. One streamed operand feeds heads and tails, so the loop isn't rotated: that
// would hold two slots at once, and shared memory has room for no more.
#include "compiler/schedule/Band.h"
#include "compiler/schedule/hopper/Hopper.h"

#include <llvm/ADT/SetVector.h>

using namespace mlir;

namespace attnc {
namespace {

bool isWide(Value value) {
  return isa<tile::TileType>(value.getType()) && !KernelParts::loadOf(value) &&
         Band::isWide(tile::matrixOf(value).columns);
}

/// A stretch of ops, in the order in which they can run: no narrow one uses a wide one.
struct Stretch {
  explicit Stretch(llvm::iterator_range<Block::iterator> ops) {
    for (Operation& op : ops) {
      if (op.getNumResults() == 1 && KernelParts::loadOf(op.getResult(0))) continue;
      const bool onWide =
          llvm::any_of(op.getOperands(), isWide) || llvm::any_of(op.getResults(), isWide);
      (onWide ? wide : narrow).push_back(&op);
      for (const Value operand : op.getOperands())
        if (onWide && isa<tile::TileType>(operand.getType()) && !isWide(operand) &&
            !KernelParts::loadOf(operand))
          relayed.insert(operand);
    }
  }

  SmallVector<Operation*> narrow, wide;
  llvm::SetVector<Value> relayed;
};

std::array<Stretch, 2> roundAndEnding(scf::ForOp loop) {
  return {Stretch(loop.getBody()->without_terminator()),
          Stretch({std::next(loop->getIterator()), loop->getBlock()->end()})};
}

class Relay {
public:
  Relay(Builder& b, const HopperPlan& plan, bool leads)
      : b_(b), plan_(plan), parts_(plan.parts), loop_(plan.parts.loop), leads_(leads),
        stretches_(roundAndEnding(loop_)), band_(b, parts_, plan.schedule, b.i32(leads ? 0 : 1)),
        resident_(plan.resident.front()), streamed_(plan.early.front()),
        streamPort_(openStreams(b, plan)[streamed_.ring]),
        residentPort_(b.make<tile::OpenOp>(resident_.name("Port"), resident_.ring, b.i32(0))),
        relayPort_(b.make<tile::OpenOp>("relayPort", plan.relayRing, b.i32(0))) {}

  void run() {
    b_.loopWhile(receiveItem(), [&](ValueRange held) {
      residentSlot_ = held[0];
      runItem(plan_.order.rowsFrom(b_, held[1], held[2], held[3], plan_.schedule.blockM));
      return receiveItem();
    });
  }

private:
  /// The slot, the item's batch, head and row, and whether there is one.
  Values receiveItem() {
    Values held{b_.make<tile::AwaitOp>(resident_.name("Slot"), residentPort_, 0)};
    llvm::append_range(held, b_.make<tile::FetchOp>("item", residentPort_, held[0]).getResults());
    held.back() = setName(b_.compare(Builder::Predicate::ne, held.back(), b_.i32(0)), "hasItem");
    return held;
  }

  void runItem(Item item) {
    if (!leads_) tile::ReleaseOp::create(b_, residentPort_, residentSlot_);
    band_.begin(item, item);
    auto own = [&](ValueRange all) {
      return llvm::filter_to_vector(all, [&](Value value) { return leads_ || isWide(value); });
    };
    const Values results =
        b_.loop("block", band_.lookup(loop_.getLowerBound()), band_.lookup(loop_.getUpperBound()),
                band_.lookup(own(loop_.getInitArgs())), [&](Value round, ValueRange carried) {
                  band_.map(loop_.getInductionVar(), round);
                  band_.map(own(loop_.getRegionIterArgs()), carried);
                  streamSlot_ = b_.make<tile::AwaitOp>(streamed_.name("Slot"), streamPort_, 0);
                  runStretch(stretches_[0]);
                  tile::ReleaseOp::create(b_, streamPort_, streamSlot_);
                  return band_.lookup(own(loop_.getYieldedValues()));
                });
    if (leads_) tile::ReleaseOp::create(b_, residentPort_, residentSlot_);
    band_.map(own(loop_.getResults()), results);
    runStretch(stretches_[1]);
  }

  void runStretch(const Stretch& stretch) {
    for (Operation* op : stretch.narrow)
      if (leads_ || (op->getNumResults() > 0 && parts_.isPlainScalar(op->getResult(0)))) clone(*op);
    if (!stretch.relayed.empty()) pass(stretch.relayed.getArrayRef());
    for (Operation* op : stretch.wide) clone(*op);
  }

  void pass(ValueRange tiles) {
    if (leads_) {
      const Value slot = b_.make<tile::AcquireOp>("slot", relayPort_);
      tile::PutOp::create(b_, relayPort_, slot, band_.lookup(tiles));
      tile::PublishOp::create(b_, relayPort_, slot);
      return;
    }
    const Value slot = b_.make<tile::AwaitOp>("slot", relayPort_, 0);
    band_.map(tiles,
              b_.make<tile::GetOp>("relayed", tiles.getTypes(), relayPort_, slot).getTiles());
    tile::ReleaseOp::create(b_, relayPort_, slot);
  }

  void clone(Operation& op) {
    auto matmul = dyn_cast<tile::MatmulOp>(op);
    if (!matmul) return band_.clone(op);
    const Value a =
        KernelParts::loadOf(matmul.getA())
            ? b_.make<tile::ViewOp>(resident_.name(), resident_.type, residentPort_, residentSlot_)
            : band_.lookup(matmul.getA());
    const Value block =
        b_.make<tile::ViewOp>(streamed_.name(), streamed_.type, streamPort_, streamSlot_);
    const tile::Matrix result = tile::matrixOf(band_.narrowed(matmul.getType()));
    const Value pending = b_.make<tile::MatmulAsyncOp>(
        (nameOf(matmul) + "Soon").str(),
        tile::PendingType::get(b_.getContext(), result.rows, result.columns, result.elementType), a,
        band_.streamedOperand(matmul, block), matmul.getTransposeB(),
        matmul.getAddend() ? band_.lookup(matmul.getAddend()) : Value());
    band_.map(matmul.getResult(), b_.make<tile::WaitOp>(nameOf(matmul), pending, 0).getResult());
  }

  Builder& b_;
  const HopperPlan& plan_;
  const KernelParts& parts_;
  scf::ForOp loop_;
  bool leads_;
  std::array<Stretch, 2> stretches_;
  Band band_;
  const Channel &resident_, &streamed_;
  Value streamPort_, residentPort_, relayPort_;
  Value residentSlot_, streamSlot_;
};

} // namespace

std::optional<int64_t> relayBytes(const HopperPlan& plan) {
  bool fits = plan.resident.size() == 1 && plan.parts.streamed.size() == 1 && !plan.parts.filter &&
              plan.schedule.blockM == 64 && plan.schedule.columnSplits == 2 &&
              !plan.residentsComeEarly() && plan.schedule.storeColumns == 0;
  int64_t bytes = 1;
  for (const Stretch& stretch : roundAndEnding(plan.parts.loop)) {
    for (Operation* op : stretch.wide)
      fits &= !isa<scf::SCFDialect>(op->getDialect()) && llvm::all_of(op->getResults(), isWide);
    bytes =
        std::max(bytes, tile::relayedBytes(ValueRange(stretch.relayed.getArrayRef()).getTypes()));
  }
  if (fits) return bytes;
  plan.parts.kernel->emitOpError("can't be scheduled with relay=1: it needs one resident and one "
                                 "streamed operand, and no branch on or reduction of a wide tile");
  return std::nullopt;
}

void buildRelay(Builder& b, const HopperPlan& plan, bool leads) {
  Relay relay(b, plan, leads);
  plan.order.whenBusy(b, [&] { relay.run(); });
}

} // namespace attnc
