#include "compiler/gradient/Derivative.h"

#include "dialect/attn/ScalarOps.h"

#include <mlir/IR/Matchers.h>

#include <numbers>

using namespace mlir;

namespace attnc::gradient {
namespace {

using Kind = attn::ScalarKind;
using Real = arith::CmpFPredicate;

constexpr arith::FastMathFlags kRough = arith::FastMathFlags::afn;

Value over(Builder& b, Value x, Value y) {
  return x ? b.fold<arith::DivFOp>(x, y, arith::FastMathFlags::arcp) : x;
}

constexpr float kLn2 = std::numbers::ln2_v<float>;

Value choice(Builder& b, Value condition, Value yes, Value no) {
  if (matchPattern(condition, m_Constant())) return matchPattern(condition, m_One()) ? yes : no;
  return yes || no ? b.select(condition, orZero(b, yes), orZero(b, no)) : Value();
}

/// Of a minimum or maximum, whose operands share a tie.
Value ofExtremum(Builder& b, Real wins, ValueRange x, ArrayRef<Value> d) {
  const Value tie = times(b, plus(b, d[0], d[1]), b.f32(0.5F));
  return choice(b, b.fold<arith::CmpFOp>(wins, x[0], x[1]), d[0],
                choice(b, b.fold<arith::CmpFOp>(wins, x[1], x[0]), d[1], tie));
}

/// The logarithmic derivative y' / y of an exponential, or of a sum or product of them. It is
/// finite where y or y' overflows, as in a sigmoid's divisor. Null means unknown, in `rates` too.
Value rateOf(Builder& b, Kind kind, Value y, ValueRange x, ArrayRef<Value> d,
             ArrayRef<Value> rates) {
  if (kind == Kind::Exp) return d[0];
  if (kind == Kind::Exp2) return times(b, d[0], b.f32(kLn2));
  for (auto [slope, rate] : llvm::zip(d, rates))
    if (slope && !rate) return {};
  auto term = [&](size_t n) {
    if (!rates[n]) return Value();
    const Value dominates = b.fold<arith::CmpFOp>(Real::OEQ, x[n], y);
    return b.select(dominates, rates[n],
                    b.fold<arith::DivFOp>(d[n], y, arith::FastMathFlags::arcp));
  };
  switch (kind) {
  case Kind::AddF: return plus(b, term(0), term(1));
  case Kind::MulF: return plus(b, rates[0], rates[1]);
  case Kind::DivF: return minus(b, rates[0], rates[1]);
  case Kind::NegF: return rates[0];
  default: return {};
  }
}

/// The derivative of y = f(x), where x has the derivatives d, and the logarithmic ones `rates`.
Value chain(Builder& b, Kind kind, Value y, ValueRange x, ArrayRef<Value> d,
            ArrayRef<Value> rates) {
  auto is = [&](Value value, Real how) { return b.fold<arith::CmpFOp>(how, value, b.f32(0)); };
  auto by = [&](Value slope) { return times(b, d[0], slope); };
  // Where x stands still, as under a ReLU, so does y, even at a point of infinite slope.
  auto steep = [&](Value slope) {
    return d[0] ? choice(b, is(d[0], Real::OEQ), Value(), by(slope)) : Value();
  };
  switch (kind) {
  case Kind::Select: return choice(b, x[0], d[1], d[2]);
  case Kind::AddF: return plus(b, d[0], d[1]);
  case Kind::SubF: return minus(b, d[0], d[1]);
  case Kind::NegF: return minus(b, Value(), d[0]);
  case Kind::MulF: return plus(b, by(x[1]), times(b, x[0], d[1]));
  case Kind::Fma: return plus(b, plus(b, by(x[1]), times(b, x[0], d[1])), d[2]);
  case Kind::DivF: {
    const Value rate = rates[1] ? rates[1] : over(b, d[1], x[1]);
    return minus(b, over(b, d[0], x[1]), choice(b, is(y, Real::OEQ), Value(), times(b, y, rate)));
  }
  case Kind::NanIf: return d[1] ? b.fold<attn::NanIfOp>(x[0], d[1]) : Value();
  case Kind::MinNumF:
  case Kind::MinimumF: return ofExtremum(b, Real::OLT, x, d);
  case Kind::MaxNumF:
  case Kind::MaximumF: return ofExtremum(b, Real::OGT, x, d);
  case Kind::AbsF:
    return choice(b, is(x[0], Real::OGT), d[0],
                  choice(b, is(x[0], Real::OLT), minus(b, Value(), d[0]), Value()));
  case Kind::RoundF16:
  case Kind::RoundBf16: return d[0];
  case Kind::Detach:
  case Kind::Floor:
  case Kind::Ceil: return {};
  case Kind::Exp: return by(y);
  case Kind::Exp2: return by(times(b, y, b.f32(kLn2)));
  case Kind::Log: return rates[0] ? rates[0] : steep(over(b, b.f32(1), x[0]));
  case Kind::Log2:
    return rates[0] ? times(b, rates[0], b.f32(1 / kLn2)) : steep(over(b, b.f32(1 / kLn2), x[0]));
  case Kind::PowF: {
    const Value lower = b.fold<math::PowFOp>(x[0], minus(b, x[1], b.f32(1)), kRough);
    const Value grown = times(b, d[1], times(b, y, b.fold<math::LogOp>(x[0])));
    return plus(b, choice(b, is(x[1], Real::OEQ), Value(), steep(times(b, x[1], lower))),
                choice(b, is(y, Real::OEQ), Value(), grown));
  }
  case Kind::Sqrt: return steep(over(b, b.f32(0.5F), y));
  case Kind::Rsqrt: return steep(times(b, times(b, y, y), times(b, y, b.f32(-0.5F))));
  case Kind::Tanh: return by(minus(b, b.f32(1), times(b, y, y)));
  case Kind::Sin: return by(b.fold<math::CosOp>(x[0], kRough));
  case Kind::Cos: return minus(b, Value(), by(b.fold<math::SinOp>(x[0], kRough)));
  case Kind::Erf:
    return by(times(b, b.fold<math::ExpOp>(minus(b, Value(), times(b, x[0], x[0]))),
                    b.f32(2 * std::numbers::inv_sqrtpi_v<float>)));
  case Kind::CmpF:
  case Kind::FPToSI: return {};
  default: throw Refusal{y.getLoc(), ("`" + attn::nameOf(kind) + "` has no derivative").str()};
  }
}

} // namespace

Value plus(Builder& b, Value x, Value y) {
  return x && y ? b.fold<arith::AddFOp>(x, y) : x ? x : y;
}

Value minus(Builder& b, Value x, Value y) {
  return !y ? x : x ? b.fold<arith::SubFOp>(x, y) : b.fold<arith::NegFOp>(y);
}

Value times(Builder& b, Value x, Value y) { return x && y ? b.fold<arith::MulFOp>(x, y) : Value(); }

Value orZero(Builder& b, Value x) { return x ? x : b.f32(0); }

Factors::Factors(Builder& b, Value product, ValueRange variables) {
  constexpr int kMostSteps = 32;
  auto include = [&](Value& all, Value factor) { all = all ? times(b, all, factor) : factor; };
  Values pending{product};
  for (int steps = 0; !pending.empty(); ++steps) {
    const Value next = pending.pop_back_val();
    Operation* op = steps < kMostSteps ? next.getDefiningOp() : nullptr;
    if (!dependsOn(next, variables)) {
      include(uniform, next);
    } else if (isa_and_present<arith::MulFOp>(op)) {
      llvm::append_range(pending, op->getOperands());
    } else if (isa_and_present<arith::DivFOp>(op) && !dependsOn(op->getOperand(1), variables)) {
      include(uniform, over(b, b.f32(1), op->getOperand(1)));
      pending.push_back(op->getOperand(0));
    } else {
      include(varying, next);
    }
  }
}

bool isBounded(Value value, ValueRange variables, int depth) {
  constexpr int kMostDepth = 6;
  if (!value) return true;
  if (APFloat constant(0.0F); matchPattern(value, m_ConstantFloat(&constant)))
    return constant.isFinite();
  Operation* op = value.getDefiningOp();
  if (!dependsOn(value, variables) || isa_and_present<math::TanhOp>(op)) return true;
  return depth < kMostDepth &&
         isa_and_present<arith::AddFOp, arith::SubFOp, arith::MulFOp, arith::NegFOp,
                         arith::SelectOp>(op) &&
         llvm::all_of(
             op->getOperands().take_back(2),
             [&](Value x) { return isBounded(x, variables, depth + 1); });
}

Inlined::Inlined(Builder& b, Region& region, ValueRange arguments, bool checks)
    : b_(b), block_(region.front()) {
  mapping_.map(block_.getArguments(), arguments);
  for (Operation& op : block_.without_terminator()) {
    if (auto check = dyn_cast<attn::NanIfOp>(op); check && !checks) {
      mapping_.map(check.getResult(), (*this)[check.getInput()]);
      continue;
    }
    Operation* clone = b.clone(op, mapping_);
    if (Values folded; succeeded(b.tryFold(clone, folded)) && !folded.empty())
      mapping_.map(op.getResults(), folded);
  }
}

Value Inlined::derivative(Value variable, Value of) {
  DenseMap<Value, Value> known{{variable, b_.f32(1)}}, rates;
  for (Operation& op : block_.without_terminator()) {
    const Values slopes =
        llvm::map_to_vector(op.getOperands(), [&](Value x) { return known.lookup(x); });
    if (llvm::none_of(slopes, [](Value slope) { return static_cast<bool>(slope); })) continue;
    const Values operands =
        llvm::map_to_vector(op.getOperands(), [&](Value x) { return (*this)[x]; });
    const Value result = op.getResult(0);
    const Kind kind = *attn::scalarKindOf(&op);
    if (kind == Kind::NanIf && (*this)[result] == operands[1]) { // it was left out
      known[result] = slopes[1];
      continue;
    }
    const Values given =
        llvm::map_to_vector(op.getOperands(), [&](Value x) { return rates.lookup(x); });
    known[result] = chain(b_, kind, (*this)[result], operands, slopes, given);
    rates[result] = rateOf(b_, kind, (*this)[result], operands, slopes, given);
  }
  return known.lookup(of ? of : block_.back().getOperand(0));
}

} // namespace attnc::gradient
