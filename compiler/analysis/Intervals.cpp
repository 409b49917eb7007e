#include "compiler/analysis/Intervals.h"

#include "compiler/Signature.h"
#include "dialect/attn/ScalarOps.h"

#include <mlir/Dialect/Utils/StaticValueUtils.h>

#include <numeric>

using namespace mlir;

namespace attnc {
namespace {

using Kind = attn::ScalarKind;
using Predicate = arith::CmpIPredicate;

constexpr double kInt32Limit = 0x1p31, kInt64Limit = 0x1p62, kModest = 0x1p30;
constexpr double kIndexLimit = kMaxSize + 1024; // a tile may reach past the last row

bool isCondition(Value value) { return value.getType().isInteger(1); }

} // namespace

Interval rangeIn(Builder& b, Value table, ArrayRef<int64_t> cell, ValueRange first,
                 ValueRange last) {
  Builder host(b.getLoc(), b.getBlock()->getParent()->getParentOfType<tile::KernelOp>());
  const Value summary = host.make<tile::SummaryOp>((nameOf(table) + "Summary").str(), table, cell);
  const Type type = attn::scalarTypeOf(typeOf(table).getElementType());
  auto range = b.make<tile::RangeOp>("bounds", type, type, summary, first, last);
  return {range.getLow(), range.getHigh(),
          std::ldexp(1, static_cast<int>(type.getIntOrFloatBitWidth()) - 1)};
}

void Intervals::setPoint(Value argument, Value index) {
  points_.map(argument, index);
  known_[argument] = {index, index, kIndexLimit};
}

void Intervals::setRange(Value argument, IndexRange range) {
  ranges_.push_back(argument);
  known_[argument] = {range.first, range.last, kIndexLimit};
  spans_[argument] = range.count;
}

void Intervals::setUnknown(Value argument) {
  ranges_.push_back(argument);
  known_[argument] = {};
}

void Intervals::setReals(Value argument, Interval bounds) {
  ranges_.push_back(argument);
  known_[argument] = bounds;
}

Interval Intervals::modest(Interval a, double magnitude) {
  if (!a || !sound_ || a.magnitude <= magnitude || a.low.getType().isInteger(32)) return a;
  const Value most = b_.integer(static_cast<int64_t>(magnitude), a.low.getType());
  const Value least = b_.integer(-static_cast<int64_t>(magnitude), a.low.getType());
  sound_ = b_.both(b_.both(b_.less(least, a.low), b_.less(a.high, most)), sound_);
  return {b_.max(b_.min(a.low, most), least), b_.max(b_.min(a.high, most), least), magnitude};
}

Interval Intervals::constant(int64_t value) {
  const double magnitude = std::abs(static_cast<double>(value));
  const Value bound =
      b_.integer(value, magnitude < kInt32Limit ? b_.getI32Type() : b_.getI64Type());
  return {bound, bound, magnitude};
}

Interval Intervals::point(Value value) {
  if (isCondition(value)) return {value, value, 1};
  if (!value.getType().isInteger()) return {value, value};
  if (const std::optional<int64_t> known = getConstantIntValue(value)) return constant(*known);
  if (auto wide = value.getDefiningOp<arith::ExtSIOp>(); wide && !isCondition(wide.getIn()))
    return point(wide.getIn());
  if (value.getDefiningOp<attn::DimOp>()) return {value, value, kMaxSize};
  return {value, value, value.getType().isInteger(32) ? kInt32Limit : 2 * kInt64Limit};
}

bool Intervals::widen(Interval& a, Interval& c, double magnitude) {
  if (!a || !c || magnitude > kInt64Limit) return false;
  auto fits = [](Interval x) { return x.magnitude < kInt32Limit || x.low.getType().isInteger(32); };
  const bool narrow = magnitude < kInt32Limit && fits(a) && fits(c);
  for (Value* bound : {&a.low, &a.high, &c.low, &c.high})
    *bound = b_.convert(*bound, narrow ? b_.getI32Type() : b_.getI64Type());
  return true;
}

Interval Intervals::add(Interval a, Interval c) {
  if (a.magnitude + c.magnitude > kInt64Limit)
    std::tie(a, c) = std::pair{modest(a, kModest), modest(c, kModest)};
  const double magnitude = a.magnitude + c.magnitude;
  if (!widen(a, c, magnitude)) return {};
  return {b_.add(a.low, c.low), b_.add(a.high, c.high), magnitude};
}

Interval Intervals::multiply(Interval a, Interval c) {
  if (a.magnitude * c.magnitude > kInt64Limit)
    std::tie(a, c) = std::pair{modest(a, kModest), modest(c, kModest)};
  const double magnitude = a.magnitude * c.magnitude;
  if (magnitude > kInt64Limit || !a || !c) return {};
  if (a.low == a.high && getConstantIntValue(a.low)) std::swap(a, c);
  const std::optional<int64_t> factor = c.low == c.high ? getConstantIntValue(c.low) : std::nullopt;
  widen(a, c, magnitude);
  const Value first = b_.mul(a.low, c.low), last = b_.mul(a.high, c.high);
  if (factor)
    return *factor < 0 ? Interval{last, first, magnitude} : Interval{first, last, magnitude};
  const Value left = b_.mul(a.low, c.high), right = b_.mul(a.high, c.low);
  return {b_.min(b_.min(first, last), b_.min(left, right)),
          b_.max(b_.max(first, last), b_.max(left, right)), magnitude};
}

Interval Intervals::negate(Interval a) { return multiply(a, constant(-1)); }

Interval Intervals::compare(Predicate predicate, Interval a, Interval c) {
  if (!widen(a, c)) return {};
  auto test = [&](Predicate how, Value x, Value y) { return b_.compare(how, x, y); };
  switch (predicate) {
  case Predicate::slt:
  case Predicate::sle: return {test(predicate, a.high, c.low), test(predicate, a.low, c.high), 1};
  case Predicate::sgt:
  case Predicate::sge: return {test(predicate, a.low, c.high), test(predicate, a.high, c.low), 1};
  case Predicate::eq:
  case Predicate::ne: {
    const Value always = b_.both(b_.equal(a.low, c.high), b_.equal(a.high, c.low));
    const Value ever =
        b_.both(test(Predicate::sle, a.low, c.high), test(Predicate::sle, c.low, a.high));
    if (predicate == Predicate::eq) return {always, ever, 1};
    return {b_.negate(ever), b_.negate(always), 1};
  }
  default: return {};
  }
}

// For one divisor, every kind of signed division is monotonic.
Interval Intervals::divide(Operation* op, Interval a, Value divisor) {
  Interval by = of(divisor);
  if (dependsOn(divisor, ranges_) || !widen(a, by)) return {};
  auto quotient = [&](Value x) {
    OperationState state(b_.getLoc(), op->getName(), {x, by.low}, x.getType());
    return b_.OpBuilder::create(state)->getResult(0);
  };
  const Value first = quotient(a.low), last = quotient(a.high);
  const int64_t known = getConstantIntValue(by.low).value_or(0);
  if (known > 0) return {first, last, a.magnitude / static_cast<double>(known) + 1};
  return {b_.min(first, last), b_.max(first, last), a.magnitude};
}

// Between two multiples of the divisor, the remainder rises with the dividend.
Interval Intervals::remainder(Interval a, Value divisor, bool floored) {
  Interval by = modest(of(divisor), kModest);
  if (dependsOn(divisor, ranges_) || !widen(a, by, by.magnitude)) return {};
  auto period = [&](Value x) {
    return floored ? b_.fold<arith::FloorDivSIOp>(x, by.low) : b_.fold<arith::DivSIOp>(x, by.low);
  };
  auto rest = [&](Value x) {
    return floored ? b_.fold<attn::RemainderOp>(x, by.low) : b_.fold<arith::RemSIOp>(x, by.low);
  };
  const Value zero = b_.integer(0, by.low.getType());
  const Value largest = b_.add(b_.fold<math::AbsIOp>(by.low), -1);
  const Value onePeriod = b_.equal(period(a.low), period(a.high));
  const Value mayBeNegative = b_.less(floored ? by.low : a.low, zero);
  const Value mayBePositive = b_.less(zero, floored ? by.low : a.high);
  return {b_.select(onePeriod, rest(a.low), b_.select(mayBeNegative, b_.sub(zero, largest), zero)),
          b_.select(onePeriod, rest(a.high), b_.select(mayBePositive, largest, zero)),
          by.magnitude};
}

int64_t Intervals::spanOf(Value index) {
  for (Operation& op : block_.without_terminator()) {
    int64_t span = 0;
    for (const Value operand : op.getOperands())
      if (const int64_t own = spans_.lookup(operand); own != 0)
        span = span == 0 ? own : std::gcd(span, own);
    if (isa<arith::FloorDivSIOp, arith::DivSIOp, arith::DivUIOp>(op))
      span /= std::max<int64_t>(1, getConstantIntValue(op.getOperand(1)).value_or(span + 1));
    spans_[op.getResult(0)] = isa<attn::LookupOp>(op) ? 0 : span;
  }
  return spans_.lookup(index);
}

// A table is summarized in cells as large as a tile's indices span, so that a tile touches few.
Interval Intervals::lookUp(attn::LookupOp op) {
  constexpr int64_t kLeastCell = 8;
  // A summary of floats costs a launch, which cells of single elements wouldn't repay.
  if (isa<FloatType>(op.getType()) &&
      llvm::none_of(op.getIndices(), [&](Value x) { return spanOf(x) >= kLeastCell; }))
    return {};
  if (!isa<BlockArgument>(op.getTable()) || attn::isByte(op.getTable().getType().getElementType()))
    return {};
  Values first, last;
  SmallVector<int64_t> cell;
  for (const Value index : op.getIndices()) {
    Interval range = of(index);
    if (!range) range = {b_.i32(0), b_.i32(INT32_MAX)};
    auto narrowed = [&](Value bound) {
      const Type type = bound.getType();
      if (type.isInteger(32)) return bound;
      return b_.convert(b_.max(b_.min(bound, b_.integer(INT32_MAX, type)), b_.integer(0, type)),
                        b_.getI32Type());
    };
    first.push_back(narrowed(range.low));
    cell.push_back(spanOf(index) >= kLeastCell ? spanOf(index) : 1);
    const bool isOneCell = cell.back() > 1 && llvm::is_contained(ranges_, index);
    last.push_back(isOneCell ? first.back() : narrowed(range.high));
  }
  return rangeIn(b_, op.getTable(), cell, first, last);
}

Interval Intervals::evaluate(Operation* op) {
  if (auto lookup = dyn_cast<attn::LookupOp>(op)) return lookUp(lookup);
  if (llvm::any_of(op->getOperandTypes(), llvm::IsaPred<FloatType>) ||
      op->getResult(0).getType().isF32())
    return evaluateReal(op);
  const std::optional<Kind> kind = attn::scalarKindOf(op);
  if (!kind || op->getNumOperands() == 0 || !op->getResult(0).getType().isInteger()) return {};
  const Value last = op->getOperands().back();
  Interval a = of(op->getOperand(*kind == Kind::Select ? 1 : 0)), c = of(last);
  if (*kind == Kind::MinSI || *kind == Kind::MaxSI || *kind == Kind::Remainder) {
    // These bound even a value of which nothing is known.
    const Type type = last.getType();
    const unsigned bits = type.getIntOrFloatBitWidth();
    if (!a && bits > 1)
      a = {b_.integer(llvm::minIntN(bits), type), b_.integer(llvm::maxIntN(bits), type),
           std::ldexp(1, static_cast<int>(bits) - 1)};
  }
  if (!a || !c) return {};
  const double larger = std::max(a.magnitude, c.magnitude);

  if (isCondition(last)) switch (*kind) {
    case Kind::AndI: return {b_.both(a.low, c.low), b_.both(a.high, c.high), 1};
    case Kind::OrI: return {b_.either(a.low, c.low), b_.either(a.high, c.high), 1};
    case Kind::XOrI: // a and not c, or c and not a
      return {b_.either(b_.both(a.low, b_.negate(c.high)), b_.both(c.low, b_.negate(a.high))),
              b_.either(b_.both(a.high, b_.negate(c.low)), b_.both(c.high, b_.negate(a.low))), 1};
    case Kind::Select: {
      const Interval test = of(op->getOperand(0));
      return {b_.both(b_.either(b_.negate(test.high), a.low), b_.either(test.low, c.low)),
              b_.either(b_.both(test.high, a.high), b_.both(b_.negate(test.low), c.high)), 1};
    }
    case Kind::ExtUI:
      return {b_.fold<arith::ExtUIOp>(b_.getI32Type(), a.low),
              b_.fold<arith::ExtUIOp>(b_.getI32Type(), a.high), 1};
    default: return {};
    }

  switch (*kind) {
  case Kind::AddI: return add(a, c);
  case Kind::SubI: return add(a, negate(c));
  case Kind::MulI: return multiply(a, c);
  case Kind::DivSI:
  case Kind::FloorDivSI:
  case Kind::CeilDivSI: return divide(op, a, last);
  case Kind::RemSI:
  case Kind::Remainder: return remainder(a, last, *kind == Kind::Remainder);
  case Kind::CmpI: return compare(cast<arith::CmpIOp>(op).getPredicate(), a, c);
  case Kind::ExtSI: return a;
  case Kind::TruncI:
    a = modest(a, kModest);
    return a.magnitude < kInt32Limit && !isCondition(op->getResult(0)) ? a : Interval();
  case Kind::AbsI:
    c = negate(a);
    if (!widen(a, c)) return {};
    return {b_.max(b_.max(a.low, c.low), b_.integer(0, a.low.getType())), b_.max(a.high, c.high),
            larger};
  default: break;
  }

  if (!widen(a, c)) return {};
  switch (*kind) {
  case Kind::MinSI: return {b_.min(a.low, c.low), b_.min(a.high, c.high), larger};
  case Kind::MaxSI: return {b_.max(a.low, c.low), b_.max(a.high, c.high), larger};
  case Kind::Select: {
    const Interval test = of(op->getOperand(0));
    return {b_.select(test.low, a.low, b_.select(test.high, b_.min(a.low, c.low), c.low)),
            b_.select(test.low, a.high, b_.select(test.high, b_.max(a.high, c.high), c.high)),
            larger};
  }
  default: return {};
  }
}

Interval Intervals::of(Value value) {
  if (const auto found = known_.find(value); found != known_.end()) return found->second;
  // In the block's order, so that `evaluate` finds its operands known, however long the chain.
  for (Operation& op : block_.without_terminator()) {
    if (value.getParentBlock() != &block_ || isa<BlockArgument>(value)) break;
    const Value result = op.getResult(0);
    if (!known_.contains(result) && dependsOn(value, result)) {
      Interval interval = dependsOn(result, ranges_)
                              ? evaluate(&op)
                              : point(b_.cloneSlice(result, block_, points_));
      if (!interval && isCondition(result)) interval = {b_.boolean(false), b_.boolean(true), 1};
      known_[result] = interval;
    }
    if (result == value) return known_[result];
  }
  return known_[value] = point(points_.lookupOrDefault(value));
}

} // namespace attnc
