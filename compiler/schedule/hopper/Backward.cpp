#include "compiler/schedule/hopper/Backward.h"

#include "compiler/schedule/RowStatistics.h"

#include <mlir/Dialect/Utils/StaticValueUtils.h>

using namespace mlir;

namespace attnc {

LogicalResult planBackward(HopperPlan& plan) {
  const KernelParts& parts = plan.parts;
  const Schedule& schedule = plan.schedule;
  if (schedule.queryInRegisters != 0 || schedule.columnSplits > 1 ||
      schedule.stages + schedule.spareSlot < 2)
    return parts.kernel->emitOpError("can't be scheduled in a backward loop: that takes two "
                                     "stages, queries in shared memory, and at most 256 columns");
  plan.rowStatistics = rowStatisticsOf(parts);
  auto isPlain = [&](Value x) { return parts.isPlainScalar(x); };
  const int64_t leastColumns =
      schedule.loop == Loop::DkDvDqWarpgroup ? kDqSquare + 1 : 2 * kDqSquare;
  for (tile::AddProductOp op : parts.dqProducts) {
    tile::AddProductOp first = parts.dqProducts.front();
    const int64_t columns = tile::matrixOf(op.getB()).columns;
    if (schedule.instances() != 2 || plan.secondGemms.empty() || op->getParentOp() != parts.loop ||
        !op.getB().getDefiningOp<tile::LoadOp>() || KernelParts::loadOf(op.getA()) ||
        !llvm::equal(op->getOperands().slice(1, 4), first->getOperands().slice(1, 4)) ||
        op.getEnd() != first.getEnd() || !llvm::all_of(op->getOperands().drop_front(3), isPlain) ||
        !(parts.dqProducts.size() == 1 ? columns <= 2 * kDqSquare && columns >= leastColumns
                                       : parts.dqProducts.size() == 2 && columns <= kDqSquare))
      return op.emitOpError("can't be scheduled: an iteration's dQ must give each of two "
                            "consumers 64 rows and up to 64 columns of one buffer");
  }
  if (schedule.loop == Loop::DkDvSplit) return verifyDkDvSplit(plan);
  return schedule.loop == Loop::DkDvDqWarpgroup ? verifyBesideDq(plan) : success();
}

Value dqOperand(Builder& b, Value matrix, Value first) {
  const int64_t rest = tile::matrixOf(matrix).columns - getConstantIntValue(first).value_or(0);
  return sharedColumns(b, matrix, first, std::min(rest, kDqSquare));
}

Value startDq(Builder& b, Value ds, Value keys, Value addend) {
  return startGemm(b, "dq", ds, keys, /*transposeB=*/false, addend, /*transposeA=*/true);
}

void Backward::run() {
  awaitFirst();
  forEachItem([&] { runItem(); });
  finishStores();
}

void Backward::runItem() {
  awaitStationary();
  nameItem();
  const Item item = currentItem();
  begin_ = firstIndex(item);
  band_.begin(item, ownBand(item));
  const Values ahead = beginItem();
  auto andAhead = [&](ValueRange own) {
    Values all(own);
    all.append(ahead);
    return all;
  };
  forEachIteration(begin_, parts_.recompute(b_, loop_.getUpperBound(), parts_.at(item)),
                   /*isFirst=*/true,
                   {andAhead(loop_.getInitArgs()), andAhead(loop_.getRegionIterArgs()),
                    andAhead(loop_.getYieldedValues()), andAhead(loop_.getResults())},
                   {}, [&](Value index) {
                     takeNext();
                     iteration(index);
                   });
  endItem();
  releaseStationary();
  cloneEpilogue(foreignResult());
  if (plan_.interleaving)
    plan_.interleaving->runPairs(b_, fetchNext("nextItem").getThird(), instance_,
                                 schedule_.loop == Loop::DkDvDq ? schedule_.instances() : 1);
}

} // namespace attnc
