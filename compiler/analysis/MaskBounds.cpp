#include "compiler/analysis/MaskBounds.h"

#include <llvm/ADT/SetVector.h>
#include <mlir/Dialect/Utils/StaticValueUtils.h>
#include <mlir/IR/Matchers.h>

using namespace mlir;

namespace attnc {
namespace {

using Predicate = arith::CmpIPredicate;

constexpr int kMaxSteps = 64; // of expanding one comparison into a sum
constexpr int64_t kMaxFactor = 1 << 20;

Intervals intervalsOfRows(Builder& b, Block& block, RowRange rows) {
  const ValueRange indices = block.getArguments().take_back(4);
  Intervals intervals(b, block);
  intervals.setPoint(indices[attn::kBatch], rows.batch);
  intervals.setPoint(indices[attn::kHead], rows.head);
  intervals.setRange(indices[attn::kRow], {rows.first, rows.last, rows.count});
  return intervals;
}

/// Whether interval arithmetic follows `value` exactly at a single point, with room to add more.
bool isTame(Value value) {
  if (auto wide = value.getDefiningOp<arith::ExtSIOp>())
    return wide.getIn().getType().isInteger(32);
  const std::optional<int64_t> constant = getConstantIntValue(value);
  return value.getType().isInteger(32) || (constant && llvm::isInt<33>(*constant));
}

} // namespace

Intervals intervalsOver(Builder& b, Block& block, RowRange rows, IndexRange keys) {
  Intervals intervals = intervalsOfRows(b, block, rows);
  intervals.setRange(block.getArguments().back(), keys);
  intervals.assumeModest();
  return intervals;
}

MaskBounds::MaskBounds(Region& mask) : block_(mask.front()) {
  llvm::SetVector<Value> terms;
  terms.insert(block_.back().getOperand(0));
  for (size_t n = 0; n < terms.size(); ++n) {
    const Value term = terms[n];
    if (auto both = term.getDefiningOp<arith::AndIOp>())
      terms.insert_range(both->getOperands());
    else if (!matchPattern(term, m_One()) && !solve(term))
      remainder_.push_back(term);
  }
}

bool MaskBounds::followsRow(ArrayRef<Sum> bounds) const {
  return llvm::any_of(bounds, [&](const Sum& sum) {
    return llvm::any_of(sum.terms, [&](auto term) {
      return dependsOn(term.second, block_.getArgument(attn::kRow));
    });
  });
}

bool MaskBounds::hasPlainBounds() const {
  Values varying{block_.getArgument(attn::kHead)};
  for (attn::LookupOp lookup : block_.getOps<attn::LookupOp>())
    if (dependsOn(lookup, block_.getArgument(attn::kRow))) varying.push_back(lookup);
  return llvm::none_of(llvm::concat<const Sum>(begins_, ends_), [&](const Sum& sum) {
    return llvm::any_of(sum.terms, [&](auto term) { return dependsOn(term.second, varying); });
  });
}

bool MaskBounds::collect(Value value, int64_t factor, Sum& sum, int64_t& keyFactor,
                         int& steps) const {
  const Value key = block_.getArgument(attn::kColumn);
  if (++steps > kMaxSteps || std::abs(factor) > kMaxFactor) return false;
  if (value == key) {
    keyFactor += factor;
    return true;
  }
  auto more = [&](Value operand, int64_t by) {
    return collect(operand, factor * by, sum, keyFactor, steps);
  };
  if (auto add = value.getDefiningOp<arith::AddIOp>())
    return more(add.getLhs(), 1) && more(add.getRhs(), 1);
  if (auto sub = value.getDefiningOp<arith::SubIOp>())
    return more(sub.getLhs(), 1) && more(sub.getRhs(), -1);
  if (auto wide = value.getDefiningOp<arith::ExtSIOp>(); wide && isTame(value))
    return more(wide.getIn(), 1);
  if (auto product = value.getDefiningOp<arith::MulIOp>())
    if (const auto by = getConstantIntValue(product.getRhs()); by && llvm::isInt<21>(*by))
      return more(product.getLhs(), *by);
  if (dependsOn(value, key) || !isTame(value)) return false;
  if (const std::optional<int64_t> known = getConstantIntValue(value))
    sum.constant += factor * *known;
  else
    sum.terms.emplace_back(factor, value);
  return true;
}

bool MaskBounds::solve(Value condition) {
  bool inverted = false;
  if (auto flip = condition.getDefiningOp<arith::XOrIOp>();
      flip && matchPattern(flip.getRhs(), m_One())) {
    condition = flip.getLhs();
    inverted = true;
  }
  auto comparison = condition.getDefiningOp<arith::CmpIOp>();
  if (!comparison || comparison.getLhs().getType().isInteger(1)) return false;
  const Predicate predicate =
      inverted ? arith::invertPredicate(comparison.getPredicate()) : comparison.getPredicate();
  const bool less = predicate == Predicate::slt || predicate == Predicate::sle;
  const bool strict = predicate == Predicate::slt || predicate == Predicate::sgt;
  if (!less && !strict && predicate != Predicate::sge && predicate != Predicate::eq) return false;

  // keyFactor * j + sum >= 0, or == 0
  Sum sum{.constant = strict ? -1 : 0};
  int64_t keyFactor = 0;
  int steps = 0;
  if (!collect(comparison.getLhs(), less ? -1 : 1, sum, keyFactor, steps) ||
      !collect(comparison.getRhs(), less ? 1 : -1, sum, keyFactor, steps) ||
      std::abs(keyFactor) != 1)
    return false;
  // j >= sum, j <= sum, or both
  sum.constant *= -keyFactor;
  for (auto& term : sum.terms) term.first *= -keyFactor;
  if (keyFactor > 0 || predicate == Predicate::eq) begins_.push_back(sum);
  ++sum.constant;
  if (keyFactor < 0 || predicate == Predicate::eq) ends_.push_back(sum);
  return true;
}

MaskBounds::Reach MaskBounds::evaluate(Builder& b, Intervals& intervals, Value keys) const {
  auto bounds = [&](const Sum& sum) {
    Interval total = intervals.constant(sum.constant);
    for (const auto& [factor, value] : sum.terms)
      total =
          intervals.add(intervals.multiply(intervals.of(value), intervals.constant(factor)), total);
    if (!total) return Interval{b.i32(0), keys};
    auto clamp = [&](Value bound) {
      const Type type = bound.getType();
      return b.convert(b.max(b.min(bound, b.convert(keys, type)), b.integer(0, type)),
                       b.getI32Type());
    };
    return Interval{clamp(total.low), clamp(total.high)};
  };
  Reach reach{{nullptr, keys}, {nullptr, keys}};
  for (const Sum& sum : begins_) {
    const Interval begin = bounds(sum);
    reach.some.begin = reach.some.begin ? b.max(reach.some.begin, begin.low) : begin.low;
    reach.all.begin = reach.all.begin ? b.max(reach.all.begin, begin.high) : begin.high;
  }
  for (const Sum& sum : ends_) {
    const Interval end = bounds(sum);
    const bool first = &sum == &ends_.front();
    reach.some.end = first ? end.high : b.min(reach.some.end, end.high);
    reach.all.end = first ? end.low : b.min(reach.all.end, end.low);
  }
  return reach;
}

MaskBounds::Reach MaskBounds::reach(Builder& b, RowRange rows, Value keys) const {
  Intervals intervals = intervalsOfRows(b, block_, rows);
  return evaluate(b, intervals, keys);
}

// Every term is then a single tame point, so the intervals are exact.
KeyRange MaskBounds::ofRow(Builder& b, Value batch, Value head, Value row, Value keys) const {
  Intervals intervals(b, block_);
  intervals.setPoint(block_.getArgument(attn::kBatch), batch);
  intervals.setPoint(block_.getArgument(attn::kHead), head);
  intervals.setPoint(block_.getArgument(attn::kRow), row);
  return evaluate(b, intervals, keys).all;
}

SmallVector<Interval> MaskBounds::termsOver(Builder& b, RowRange rows, IndexRange keys) const {
  Intervals intervals = intervalsOver(b, block_, rows, keys);
  return llvm::map_to_vector(remainder_, [&](Value term) {
    const Interval holds = intervals.of(term);
    return Interval{b.both(holds.low, intervals.isSound()),
                    b.either(holds.high, b.negate(intervals.isSound())), 1};
  });
}

} // namespace attnc
