#include "compiler/support/LseResidual.h"

using namespace mlir;

namespace attnc {

Value takeResidual(Region& epilogue) {
  const Value lse = epilogue.getArgument(1);
  const Value residual = epilogue.insertArgument(2, lse.getType(), named("residual", lse.getLoc()));
  for (arith::SubFOp gap : llvm::to_vector(epilogue.getOps<arith::SubFOp>())) {
    if ((gap.getLhs() == lse) == (gap.getRhs() == lse)) continue;
    Builder b(gap.getLoc(), gap->getNextNode());
    Operation* exact = gap.getLhs() == lse ? arith::AddFOp::create(b, gap, residual).getOperation()
                                           : arith::SubFOp::create(b, gap, residual).getOperation();
    gap.getResult().replaceAllUsesExcept(exact->getResult(0), exact);
  }
  return residual;
}

Value residualOf(Builder& b, Value lse, Value shift, Value total) {
  const Value isFinite =
      b.fold<arith::CmpFOp>(arith::CmpFPredicate::OLT, b.fold<math::AbsFOp>(lse), b.f32(INFINITY));
  const Value lost =
      b.fold<arith::AddFOp>(b.fold<arith::SubFOp>(shift, lse), b.fold<math::LogOp>(total));
  return b.select(isFinite, lost, b.f32(0));
}

} // namespace attnc
