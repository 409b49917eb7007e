// Intervals of floats. Both bounds are NaN where the value may be, so that no test of them holds.
#include "compiler/analysis/Intervals.h"
#include "dialect/attn/ScalarOps.h"

using namespace mlir;

namespace attnc {
namespace {

using Kind = attn::ScalarKind;
using Predicate = arith::CmpFPredicate;

Interval hullOf(Builder& b, ValueRange values) {
  Interval all{values.front(), values.front()};
  for (const Value x : values.drop_front())
    all = {b.fold<arith::MinimumFOp>(all.low, x), b.fold<arith::MaximumFOp>(all.high, x)};
  return all;
}

Interval sumOf(Builder& b, Interval a, Interval c) {
  return hullOf(b, {b.fold<arith::AddFOp>(a.low, c.low), b.fold<arith::AddFOp>(a.high, c.high)});
}

Interval productOf(Builder& b, Interval a, Interval c) {
  Values corners;
  for (const Value x : {a.low, a.high})
    for (const Value y : {c.low, c.high}) corners.push_back(b.fold<arith::MulFOp>(x, y));
  return hullOf(b, corners);
}

} // namespace

Interval Intervals::compareReals(Predicate predicate, Interval a, Interval c) {
  auto test = [&](Predicate how, Value x, Value y) { return b_.fold<arith::CmpFOp>(how, x, y); };
  auto opposite = [&](Predicate other) {
    const Interval holds = compareReals(other, a, c);
    return Interval{b_.negate(holds.high), b_.negate(holds.low), 1};
  };
  switch (predicate) {
  case Predicate::OLT:
    return {test(predicate, a.high, c.low), test(Predicate::ULT, a.low, c.high), 1};
  case Predicate::OLE:
    return {test(predicate, a.high, c.low), test(Predicate::ULE, a.low, c.high), 1};
  case Predicate::OGT: return compareReals(Predicate::OLT, c, a);
  case Predicate::OGE: return compareReals(Predicate::OLE, c, a);
  case Predicate::OEQ: {
    const Interval up = compareReals(Predicate::OLE, a, c),
                   down = compareReals(Predicate::OLE, c, a);
    return {b_.both(up.low, down.low), b_.both(up.high, down.high), 1};
  }
  case Predicate::UNE: return opposite(Predicate::OEQ);
  case Predicate::ULT: return opposite(Predicate::OGE);
  case Predicate::ULE: return opposite(Predicate::OGT);
  case Predicate::UGT: return opposite(Predicate::OLE);
  case Predicate::UGE: return opposite(Predicate::OLT);
  default: return {};
  }
}

Interval Intervals::evaluateReal(Operation* op) {
  const Kind kind = attn::scalarKindOf(op).value_or(Kind::Constant);
  const auto x = llvm::map_to_vector(op->getOperands(), [&](Value operand) { return of(operand); });
  if (kind == Kind::Tanh && isRough_ && x[0]) { // 0 times a bound keeps its NaN
    const Value zero = b_.fold<arith::MulFOp>(b_.fold<math::TanhOp>(x[0].low), b_.f32(0));
    return sumOf(b_, {b_.f32(-1), b_.f32(1)}, {zero, zero});
  }
  if (x.empty() || !llvm::all_of(x, [](Interval y) { return static_cast<bool>(y); })) return {};
  auto negated = [&](Interval y) {
    return Interval{b_.fold<arith::NegFOp>(y.high), b_.fold<arith::NegFOp>(y.low)};
  };
  auto chosen = [&](Interval test, Interval yes, Interval no) {
    const Interval either = hullOf(b_, {yes.low, yes.high, no.low, no.high});
    return Interval{b_.select(test.low, yes.low, b_.select(test.high, either.low, no.low)),
                    b_.select(test.low, yes.high, b_.select(test.high, either.high, no.high))};
  };
  switch (kind) {
  case Kind::CmpF: return compareReals(cast<arith::CmpFOp>(op).getPredicate(), x[0], x[1]);
  case Kind::Detach: return x[0];
  case Kind::RoundF16:
    return {b_.fold<attn::RoundF16Op>(x[0].low), b_.fold<attn::RoundF16Op>(x[0].high)};
  case Kind::RoundBf16:
    return {b_.fold<attn::RoundBf16Op>(x[0].low), b_.fold<attn::RoundBf16Op>(x[0].high)};
  case Kind::NegF: return negated(x[0]);
  case Kind::Select: return chosen(x[0], x[1], x[2]);
  case Kind::NanIf: {
    auto check = cast<attn::NanIfOp>(op);
    const size_t test = check.getConditionMutable().getOperandNumber();
    return chosen(x[test], {b_.f32(NAN), b_.f32(NAN)}, x[1 - test]);
  }
  case Kind::MinimumF:
    return {b_.fold<arith::MinimumFOp>(x[0].low, x[1].low),
            b_.fold<arith::MinimumFOp>(x[0].high, x[1].high)};
  case Kind::MaximumF:
  case Kind::MaxNumF:
    return {b_.fold<arith::MaximumFOp>(x[0].low, x[1].low),
            b_.fold<arith::MaximumFOp>(x[0].high, x[1].high)};
  case Kind::SIToFP:
  case Kind::UIToFP: {
    const bool isCondition = op->getOperand(0).getType().isInteger(1);
    if (isCondition != (kind == Kind::UIToFP)) return {};
    auto real = [&](Value y) {
      return isCondition ? b_.select(y, b_.f32(1), b_.f32(0))
                         : b_.fold<arith::SIToFPOp>(b_.getF32Type(), y);
    };
    return {real(x[0].low), real(x[0].high)};
  }
  default: break;
  }
  if (!isRough_) return {};
  switch (kind) {
  case Kind::AddF: return sumOf(b_, x[0], x[1]);
  case Kind::SubF: return sumOf(b_, x[0], negated(x[1]));
  case Kind::MulF: return productOf(b_, x[0], x[1]);
  case Kind::Fma: return sumOf(b_, productOf(b_, x[0], x[1]), x[2]);
  case Kind::DivF:
    if (x[1].low != x[1].high) return {};
    return hullOf(b_, {b_.fold<arith::DivFOp>(x[0].low, x[1].low),
                       b_.fold<arith::DivFOp>(x[0].high, x[1].low)});
  default: return {};
  }
}

} // namespace attnc
