#include "compiler/gradient/Slopes.h"

#include <llvm/ADT/SetVector.h>
#include <mlir/IR/Matchers.h>

#include <cfloat>
#include <numbers>

using namespace mlir;

namespace attnc::gradient {
namespace {

Value isEqual(Builder& b, Value x, float y) {
  return b.fold<arith::CmpFOp>(arith::CmpFPredicate::OEQ, x, b.f32(y));
}

/// The forward's regions, at one score.
class Score {
public:
  Score(const Slopes& slopes, Builder& b, ValueRange x)
      : slopes_(slopes), b_(b), x_(x), at_(x.take_back(4)), op_(slopes.op),
        score_(b, op_.getScore(), withoutDp(), /*checks=*/!slopes.lse),
        weight_(b, op_.getWeight(), withoutDp()) {}

  /// P. The floor keeps a row with no visible key at zero. A scaled score takes one fused
  /// multiplication, which rounds otherwise than the LSE did: with a bias of -1e9, that would show.
  Value share() {
    const Factors factors(b_, score_.result(), x_);
    if (!factors.varying || (factors.varying != x_.front() && !isBounded(factors.varying, x_)))
      return b_.fold<math::ExpOp>(minus(b_, score_.result(), floored(b_, lse())));
    const Value log2e = b_.f32(std::numbers::log2e_v<float>);
    const Value shift = minus(b_, Value(), floored(b_, times(b_, lse(), log2e)));
    return b_.fold<math::Exp2Op>(
        b_.fold<math::FmaOp>(factors.varying, times(b_, orOne(factors.uniform), log2e), shift));
  }

  Value weight() {
    return slopes_.lse ? weighted(weight_.result(), weight_.result()) : score_.result();
  }

  Value byLookup(attn::LookupOp lookup) {
    return slope(score_.derivative(lookup), weight_.derivative(lookup));
  }

  Value byProduct() {
    const auto [ofScore, ofWeight, factor] = productSlopes();
    return slope(ofScore, ofWeight);
  }

  /// x'(s) and w'(s), and the factor that was taken out of the first.
  std::array<Value, 3> productSlopes() {
    const Value ofScore = score_.derivative(op_.getScore().getArgument(0));
    const Value ofWeight = weight_.derivative(op_.getWeight().getArgument(0));
    // Without a softmax, the slopes may need their factor to stay within the range of f16.
    const bool mayOverflow = !slopes_.lse && op_.getQuery().getType().getElementType().isF16();
    if (!ofScore || ofWeight || mayOverflow) return {ofScore, ofWeight, b_.f32(1)};
    const Factors factors(b_, ofScore, x_);
    return {orOne(factors.varying), Value(), orOne(factors.uniform)};
  }

private:
  [[nodiscard]] Values withoutDp() const {
    Values arguments{x_.front()};
    llvm::append_range(arguments, at_);
    return arguments;
  }

  /// One so large that P would have no digits left is NaN, unless something corrects it.
  Value lse() {
    const Value stored = ofRow(slopes_.lse);
    if (!slopes_.distrustsLse) return stored;
    const Value size = b_.fold<math::AbsFOp>(stored);
    auto isBelow = [&](Value x, Value y) {
      return b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OLT, x, y);
    };
    return b_.select(b_.both(isBelow(b_.f32(0x1p20F), size), isBelow(size, b_.f32(INFINITY))),
                     b_.f32(NAN), stored);
  }

  Value orOne(Value x) { return x ? x : b_.f32(1); }
  Value ofRow(Value tensor) { return slopes_.results.read(b_, tensor, at_); }

  /// P times `factor`. A key with no share adds nothing, even where one of `parts` is infinite.
  Value weighted(Value factor, ArrayRef<Value> parts) {
    if (!factor) return {};
    Value p = share();
    if (const Value total = ofRow(slopes_.totals))
      p = times(
          b_, p,
          b_.select(isEqual(b_, total, 0), b_.f32(1), b_.fold<arith::DivFOp>(b_.f32(1), total)));
    const Value product = times(b_, p, factor);
    if (llvm::all_of(parts, [&](Value part) { return isBounded(part, x_); })) return product;
    return b_.select(isEqual(b_, p, 0), b_.f32(0), product);
  }

  Value slope(Value ofScore, Value ofWeight) {
    const Value t = x_.size() > 5 ? x_[1] : Value(), offset = ofRow(slopes_.offset);
    if (!slopes_.lse) return times(b_, plus(b_, t, offset), ofScore);
    // The gradient of an LSE of minus infinity is often NaN.
    const Value delta = b_.select(isEqual(b_, ofRow(slopes_.lse), -INFINITY), b_.f32(0), offset);
    const Value throughScore = times(b_, minus(b_, times(b_, t, weight_.result()), delta), ofScore);
    return weighted(plus(b_, throughScore, times(b_, t, ofWeight)),
                    {ofScore, ofWeight, weight_.result()});
  }

  const Slopes& slopes_;
  Builder& b_;
  ValueRange x_, at_;
  attn::AttentionOp op_;
  Inlined score_, weight_;
};

} // namespace

Value floored(Builder& b, Value lse) { return b.fold<arith::MaxNumFOp>(lse, b.f32(-FLT_MAX)); }

Value Slopes::share(Builder& b, ValueRange x) const { return Score(*this, b, x).share(); }

Value Slopes::weight(Builder& b, ValueRange x) const { return Score(*this, b, x).weight(); }

Value Slopes::byLookup(Builder& b, ValueRange x, attn::LookupOp lookup) const {
  return Score(*this, b, x).byLookup(lookup);
}

Value Slopes::byProduct(Builder& b, ValueRange x) const { return Score(*this, b, x).byProduct(); }

Value Slopes::factor(Builder& b, ValueRange x) const {
  return Score(*this, b, x).productSlopes()[2];
}

} // namespace attnc::gradient
