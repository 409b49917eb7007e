// Loop::SharedP: two consumers share a band, each with half of the output's columns. The leader
// alone does the work on tiles that aren't wide, which is the first GEMM and the softmax, and
// passes on those that the work on wide tiles uses. One streamed operand feeds both GEMMs, so the
// loop isn't software-pipelined: that would hold two slots at once, and shared memory has room for
// no more.
#include "compiler/schedule/hopper/Consumer.h"

#include <llvm/ADT/SetVector.h>

using namespace mlir;

namespace attnc {
namespace {

bool isWide(Value value) {
  return isa<tile::TileType>(value.getType()) && !KernelParts::loadOf(value) &&
         Band::isWide(tile::matrixOf(value).columns);
}

/// A stretch of ops, in the order in which they can run: none of the leader's uses a wide one.
struct Stretch {
  explicit Stretch(llvm::iterator_range<Block::iterator> ops) {
    for (Operation& op : ops) {
      if (op.getNumResults() == 1 && KernelParts::loadOf(op.getResult(0))) continue;
      const bool onWide =
          llvm::any_of(op.getOperands(), isWide) || llvm::any_of(op.getResults(), isWide);
      (onWide ? wide : leaders).push_back(&op);
      for (const Value operand : op.getOperands())
        if (onWide && isa<tile::TileType>(operand.getType()) && !isWide(operand) &&
            !KernelParts::loadOf(operand))
          passed.insert(operand);
    }
  }

  SmallVector<Operation*> leaders, wide;
  llvm::SetVector<Value> passed;
};

std::array<Stretch, 2> iterationAndEpilogue(scf::ForOp loop) {
  return {Stretch(loop.getBody()->without_terminator()),
          Stretch({std::next(loop->getIterator()), loop->getBlock()->end()})};
}

class SharedP : public Consumer {
public:
  SharedP(Builder& b, const HopperPlan& plan, Value instance, bool leads)
      : Consumer(b, plan, instance, b.i32(leads ? 0 : 1)), leads_(leads),
        stretches_(iterationAndEpilogue(loop_)) {}

  void run() {
    forEachItem([&] { runItem(); });
  }

private:
  void runItem() {
    const Item item = currentItem();
    if (!leads_) releaseStationary();
    band_.begin(item, item);
    auto own = [&](ValueRange all) {
      return llvm::filter_to_vector(all, [&](Value value) { return leads_ || isWide(value); });
    };
    forEachIteration(band_.lookup(loop_.getLowerBound()), band_.lookup(loop_.getUpperBound()),
                     /*isFirst=*/true,
                     {own(loop_.getInitArgs()), own(loop_.getRegionIterArgs()),
                      own(loop_.getYieldedValues()), own(loop_.getResults())},
                     {}, [&](Value index) {
                       band_.map(loop_.getInductionVar(), index);
                       early_ = await(plan_.early);
                       runStretch(stretches_[0]);
                       release(plan_.early, early_);
                     });
    if (leads_) releaseStationary();
    runStretch(stretches_[1]);
  }

  void runStretch(const Stretch& stretch) {
    for (Operation* op : stretch.leaders)
      if (leads_ || (op->getNumResults() > 0 && parts_.isPlainScalar(op->getResult(0)))) clone(*op);
    if (!stretch.passed.empty()) handOver(leads_, stretch.passed.getArrayRef());
    for (Operation* op : stretch.wide) clone(*op);
  }

  void clone(Operation& op) {
    auto gemm = dyn_cast<tile::MatmulOp>(op);
    if (!gemm) return band_.clone(op);
    issue(gemm);
    wait(gemm, 0);
  }

  bool leads_;
  std::array<Stretch, 2> stretches_;
};

} // namespace

std::optional<int64_t> sharedPBytes(const HopperPlan& plan) {
  bool fits = plan.stationary.size() == 1 && plan.parts.streamed.size() == 1 &&
              !plan.parts.filter && plan.schedule.blockM == 64 && plan.schedule.columnSplits == 2 &&
              !plan.stationaryComeEarly() && plan.schedule.storeColumns == 0;
  int64_t bytes = 1;
  for (const Stretch& stretch : iterationAndEpilogue(plan.parts.loop)) {
    for (Operation* op : stretch.wide)
      fits &= !isa<scf::SCFDialect>(op->getDialect()) && llvm::all_of(op->getResults(), isWide);
    bytes = std::max(bytes, tile::handedBytes(ValueRange(stretch.passed.getArrayRef()).getTypes()));
  }
  if (fits) return bytes;
  plan.parts.kernel->emitOpError(
      "can't be scheduled with loop=shared-p: it needs one stationary and one "
      "streamed operand, and no branch on or reduction of a wide tile");
  return std::nullopt;
}

void buildSharedP(Builder& b, const HopperPlan& plan, Value instance, bool leads) {
  SharedP consumer(b, plan, instance, leads);
  plan.order.whenBusy(b, [&] { consumer.run(); });
}

} // namespace attnc
