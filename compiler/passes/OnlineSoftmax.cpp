#include "compiler/passes/OnlineSoftmax.h"

#include <cfloat>

using namespace mlir;

namespace attnc {
namespace {

// exp2(fma(s, c, -m c)) saves an instruction, but m c is rounded. Past this, that error matters.
constexpr float kHugeShift = 0x1p16F;

/// A row keeps its maximum until one of its partial sums over one block passes this. Every weight
/// then fits its type, and the output has room in f32.
float sumLimit(Type weightType) { return weightType.isF16() ? 0x1p15F : 0x1p32F; }

} // namespace

Value OnlineSoftmax::fill(StringRef name, float value, int64_t columns) {
  const auto type =
      tile::TileType::get(b_.getContext(), schedule_.blockM, columns, b_.getF32Type());
  return b_.make<tile::FillOp>(name, type, b_.f32(value));
}

SoftmaxState OnlineSoftmax::start(int64_t outputColumns) {
  // The maximum has a finite floor, so that a hidden score less the maximum is never NaN.
  // Sums start from -0, which, unlike 0, can be dropped from an addition.
  return {fill("output", 0, outputColumns), fill("maximum", -FLT_MAX, 1),
          fill("total", -0.0F, tile::kPartialSums)};
}

Value OnlineSoftmax::raisedMaximum(Value maximum, Value scores) {
  const Value largest = b_.make<tile::RowMaxOp>("largest", scores);
  return b_
      .map("maximum", {maximum, largest},
           [&](ValueRange x) { return b_.fold<arith::MaxNumFOp>(x[0], x[1]); })
      .getResult();
}

Value OnlineSoftmax::shrinkFactor(Value maximum, Value raised) {
  auto factor = [&](ValueRange x) {
    return b_.fold<math::Exp2Op>(
        b_.fold<arith::MulFOp>(b_.fold<arith::SubFOp>(x[0], x[1]), log2Scale_));
  };
  return b_.map("shrink", {maximum, raised}, factor).getResult();
}

Value OnlineSoftmax::times(Value tile, Value factor) {
  auto product = [&](ValueRange x) { return b_.fold<arith::MulFOp>(x[0], x[1]); };
  return b_.map(nameOf(tile), {tile, factor}, product).getResult();
}

Value OnlineSoftmax::shiftOf(Value maximum) {
  auto shift = [&](ValueRange x) { return b_.fold<arith::MulFOp>(x[0], log2Scale_); };
  return b_.map("shift", maximum, shift).getResult();
}

Value OnlineSoftmax::isHuge(Value shift) {
  return b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OGT, b_.fold<math::AbsFOp>(shift),
                                b_.f32(kHugeShift));
}

/// The scores and m c; or, where that is huge, the scores less m, and zero.
Values OnlineSoftmax::scoresAndShift(Value scores, Value maximum) {
  const Value shift = shiftOf(maximum);
  const Value huge = b_.map("huge", shift, [&](ValueRange x) { return isHuge(x[0]); }).getResult();
  return b_.branch(b_.make<tile::AnyOp>("anyHuge", huge), {scores, shift}, [&] {
    auto difference = [&](ValueRange x) { return b_.fold<arith::SubFOp>(x[0], x[1]); };
    return Values{b_.map("scores", {scores, maximum}, difference).getResult(), fill("shift", 0, 1)};
  });
}

Values OnlineSoftmax::exponentiate(Value scores, Value rowValue, Value sums,
                                   Builder::ElementFunction exponent) {
  const int64_t columns = schedule_.blockN / schedule_.parts;
  const auto type =
      tile::TileType::get(b_.getContext(), schedule_.blockM, columns, b_.getF32Type());
  Values results;
  for (int64_t column = 0; column < schedule_.blockN; column += columns) {
    const Value part = b_.make<tile::SliceOp>("part", type, scores, b_.i32(0), b_.i32(column));
    tile::MapOp weights = b_.map(
        "weights", {part, rowValue},
        [&](ValueRange x) { return b_.fold<math::Exp2Op>(exponent(x)); }, weightType_, sums);
    results.push_back(weights.getResult());
    sums = weights.getSums();
  }
  results.push_back(sums);
  return results;
}

Values OnlineSoftmax::exponentiateShifted(Value scores, Value shift, Value sums) {
  return exponentiate(scores, shift, sums, [&](ValueRange x) {
    return b_.fold<math::FmaOp>(x[0], log2Scale_, b_.fold<arith::NegFOp>(x[1]));
  });
}

Values OnlineSoftmax::advanceEagerly(SoftmaxState& state, Value scores) {
  const Value raised = raisedMaximum(state.maximum, scores);
  const Value factor = shrinkFactor(state.maximum, raised);
  const Values shifted = scoresAndShift(scores, raised);
  Values weights = exponentiateShifted(shifted[0], shifted[1], times(state.total, factor));
  state = {times(state.output, factor), raised, weights.pop_back_val()};
  return weights;
}

// Only the first block looks for the maximum. The others use it as it stands, and test the sums
// that they need anyway; rarely, one is too large, and the block is redone from its scores.
Values OnlineSoftmax::advanceLazily(SoftmaxState& state, Value scores, Value isFirst) {
  const Values begun = b_.branch(isFirst, {scores, shiftOf(state.maximum), state.maximum}, [&] {
    const Value raised = raisedMaximum(state.maximum, scores);
    Values results = scoresAndShift(scores, raised);
    results.push_back(raised);
    return results;
  });
  scores = begun[0];
  const Value shift = begun[1];
  state.maximum = begun[2];
  const Value noSums = fill("sums", -0.0F, tile::kPartialSums);
  Values results = exponentiateShifted(scores, shift, noSums);

  auto isUnsafe = [&](ValueRange x) {
    const Value limit = b_.f32(sumLimit(weightType_));
    return b_.either(b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OGT, x[0], limit), isHuge(x[1]));
  };
  const Value unsafe = b_.map("unsafe", {results.back(), shift}, isUnsafe).getResult();
  const Value redo =
      setName(b_.both(b_.make<tile::AnyOp>("anyUnsafe", unsafe), b_.negate(isFirst)), "redo");
  results.append(state.values());
  results = b_.branch(redo, results, [&] {
    const Value raised = raisedMaximum(state.maximum, scores);
    const Value factor = shrinkFactor(state.maximum, raised);
    Values redone = exponentiate(scores, raised, noSums, [&](ValueRange x) {
      return b_.fold<arith::MulFOp>(b_.fold<arith::SubFOp>(x[0], x[1]), log2Scale_);
    });
    redone.append({times(state.output, factor), raised, times(state.total, factor)});
    return redone;
  });

  state = SoftmaxState::from(ValueRange(results).take_back(3));
  auto sum = [&](ValueRange x) { return b_.fold<arith::AddFOp>(x[0], x[1]); };
  state.total = b_.map("total", {state.total, results[schedule_.parts]}, sum).getResult();
  results.truncate(schedule_.parts);
  return results;
}

Values OnlineSoftmax::advance(SoftmaxState& state, Value scores, Value isFirst) {
  return schedule_.lazyMaximum != 0 ? advanceLazily(state, scores, isFirst)
                                    : advanceEagerly(state, scores);
}

OnlineSoftmax::Ending OnlineSoftmax::finish(const SoftmaxState& state) {
  const Value total = b_.make<tile::RowSumOp>("rowTotal", state.total);
  auto inverse = [&](ValueRange x) {
    const Value none = b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OEQ, x[0], b_.f32(0));
    return b_.select(none, b_.f32(0),
                     b_.fold<arith::DivFOp>(b_.f32(1), x[0], arith::FastMathFlags::arcp));
  };
  auto lse = [&](ValueRange x) {
    return b_.fold<math::FmaOp>(x[0], scale_, b_.fold<math::LogOp>(x[1]));
  };
  return {b_.map("inverse", total, inverse).getResult(),
          b_.map("logSum", {state.maximum, total}, lse).getResult()};
}

} // namespace attnc
