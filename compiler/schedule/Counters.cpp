// A loop that sweeps its blocks several times finds the sweep and the block by dividing its index.
// The GPU has no divider, and takes some 200 cycles for that, so the loop counts them instead.
#include "compiler/schedule/Families.h"

using namespace mlir;

namespace attnc {
namespace {

/// Whether `value` is the loop's index, less a constant of the loop.
bool risesByOne(scf::ForOp loop, Value value) {
  auto difference = value.getDefiningOp<arith::SubIOp>();
  if (difference && loop.isDefinedOutsideOfLoop(difference.getRhs())) value = difference.getLhs();
  return value == loop.getInductionVar();
}

arith::RemUIOp findRemainder(scf::ForOp loop) {
  for (arith::RemUIOp op : loop.getOps<arith::RemUIOp>())
    if (risesByOne(loop, op.getLhs()) && loop.isDefinedOutsideOfLoop(op.getRhs()) &&
        !op.getRhs().getDefiningOp<arith::ConstantOp>())
      return op;
  return {};
}

void count(scf::ForOp loop, arith::RemUIOp remainder) {
  const Value index = remainder.getLhs(), period = remainder.getRhs();
  Builder b(loop.getLoc(), loop);
  IRMapping atFirst;
  atFirst.map(loop.getInductionVar(), loop.getLowerBound());
  const Value first = b.cloneSlice(index, *loop.getBody(), atFirst);
  const Values initial{b.rem(first, period), b.div(first, period)};

  auto advance = [&](OpBuilder& at, Location location, ArrayRef<BlockArgument> counters) {
    Builder end(location, at);
    const Value next = end.add(setName(counters[0], "inSweep"), 1), wraps = end.equal(next, period);
    return Values{end.select(wraps, end.i32(0), next),
                  end.select(wraps, end.add(setName(counters[1], "sweep"), 1), counters[1])};
  };
  IRRewriter rewriter(loop.getContext());
  auto counted = cast<scf::ForOp>(*loop.replaceWithAdditionalYields(
      rewriter, initial, /*replaceInitOperandUsesInLoop=*/false, advance));
  const ValueRange counters = counted.getRegionIterArgs().take_back(2);
  for (Operation& op : *counted.getBody())
    if (isa<arith::RemUIOp, arith::DivUIOp>(op) && op.getOperand(0) == index &&
        op.getOperand(1) == period)
      op.replaceAllUsesWith(counters.slice(isa<arith::RemUIOp>(op) ? 0 : 1, 1));
}

} // namespace

void countSweeps(tile::KernelOp kernel) {
  kernel.walk([](scf::ForOp loop) {
    if (const arith::RemUIOp remainder = findRemainder(loop)) count(loop, remainder);
  });
}

} // namespace attnc
