// The softmax of a row, a block of keys at a time. With m the row's largest score so far, or any
// score near enough to it, and c the scale in base 2:
//
//     p = exp2((s - m) c)     total += sum(p)     output += p V
//
// When m rises, total and output shrink by exp2((m_old - m_new) c).
#include "compiler/tiling/Recurrence.h"

#include <cfloat>

using namespace mlir;

namespace attnc {
namespace {

// exp2(fma(s, c, -m c)) saves an instruction, but m c is rounded. Past this, that error matters.
constexpr float kHugeShift = 0x1p16F;

/// A row keeps its maximum until one of its partial sums over one block passes this. Every weight
/// then fits its type, and the output has room in f32.
float sumLimit(Type weightType) { return weightType.isF16() ? 0x1p15F : 0x1p32F; }

class OnlineSoftmax : public Recurrence {
public:
  OnlineSoftmax(Builder& b, const Schedule& schedule, Type weightType, Value scale, Value log2Scale,
                bool rowByRow)
      : Recurrence(b, schedule), weightType_(weightType), scale_(scale), log2Scale_(log2Scale),
        rowByRow_(rowByRow) {}

  // The maximum has a finite floor, so that a hidden score less the maximum is never NaN. Sums
  // start from -0, which, unlike 0, can be dropped from an addition.
  Values start() override {
    return {fill("maximum", -FLT_MAX, 1), fill("total", -0.0F, tile::kPartialSums)};
  }

  Values advance(Values& state, Value& output, Value scores, const Round& round) override {
    return schedule_.lazyMaximum != 0 && !rowByRow_
               ? advanceLazily(state[0], state[1], output, scores, round.isFirst)
               : advanceEagerly(state[0], state[1], output, scores);
  }

  Ending finish(ValueRange state) override {
    const Value total = b_.make<tile::RowSumOp>("rowTotal", state[1]);
    auto inverse = [&](ValueRange x) {
      const Value none = b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OEQ, x[0], b_.f32(0));
      return b_.select(none, b_.f32(0),
                       b_.fold<arith::DivFOp>(b_.f32(1), x[0], arith::FastMathFlags::arcp));
    };
    auto lse = [&](ValueRange x) {
      return b_.fold<math::FmaOp>(x[0], scale_, b_.fold<math::LogOp>(x[1]));
    };
    return {b_.map("inverse", total, inverse).getResult(),
            b_.map("logSum", {state[0], total}, lse).getResult()};
  }

private:
  Value raised(Value maximum, Value scores) {
    return combine<arith::MaxNumFOp>("maximum", maximum,
                                     b_.make<tile::RowMaxOp>("largest", scores));
  }

  /// exp2((x - y) c)
  Value exponential(ValueRange x) {
    return b_.fold<math::Exp2Op>(
        b_.fold<arith::MulFOp>(b_.fold<arith::SubFOp>(x[0], x[1]), log2Scale_));
  }

  Value shrinkFactor(Value maximum, Value higher) {
    return b_.map("shrink", {maximum, higher}, [&](ValueRange x) { return exponential(x); })
        .getResult();
  }

  Value times(Value tile, Value factor) {
    return combine<arith::MulFOp>(nameOf(tile), tile, factor);
  }

  Value shiftOf(Value maximum) {
    auto shift = [&](ValueRange x) { return b_.fold<arith::MulFOp>(x[0], log2Scale_); };
    return b_.map("shift", maximum, shift).getResult();
  }

  Value exceeds(Value x, float limit) {
    return b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OGT, x, b_.f32(limit));
  }
  Value isHuge(Value shift) { return exceeds(b_.fold<math::AbsFOp>(shift), kHugeShift); }

  /// The scores and m c; or, where that is huge, the scores less m, and zero.
  Values scoresAndShift(Value scores, Value maximum) {
    auto subtracted = [&] {
      return Values{combine<arith::SubFOp>("scores", scores, maximum), fill("shift", 0, 1)};
    };
    if (rowByRow_) return subtracted();
    const Value shift = shiftOf(maximum);
    const Value huge =
        b_.map("huge", shift, [&](ValueRange x) { return isHuge(x[0]); }).getResult();
    return b_.branch(b_.make<tile::AnyOp>("anyHuge", huge), {scores, shift}, subtracted);
  }

  Values weighShifted(Value scores, Value shift, Value sums) {
    return weigh(scores, shift, sums, weightType_, [&](ValueRange x) {
      return b_.fold<math::Exp2Op>(
          b_.fold<math::FmaOp>(x[0], log2Scale_, b_.fold<arith::NegFOp>(x[1])));
    });
  }

  Values advanceEagerly(Value& maximum, Value& total, Value& output, Value scores) {
    const Value higher = raised(maximum, scores), factor = shrinkFactor(maximum, higher);
    const Values shifted = scoresAndShift(scores, higher);
    Values weights = weighShifted(shifted[0], shifted[1], times(total, factor));
    maximum = higher;
    total = weights.pop_back_val();
    if (output) output = times(output, factor);
    return weights;
  }

  // Only the first block looks for the maximum. The others use it as it stands, and test the sums
  // that they need anyway; rarely, one is too large, and the block is redone from its scores.
  Values advanceLazily(Value& maximum, Value& total, Value& output, Value scores, Value isFirst) {
    const Values begun = b_.branch(isFirst, {scores, shiftOf(maximum), maximum}, [&] {
      const Value first = raised(maximum, scores);
      Values results = scoresAndShift(scores, first);
      results.push_back(first);
      return results;
    });
    scores = begun[0];
    const Value shift = begun[1], noSums = fill("sums", -0.0F, tile::kPartialSums);
    maximum = begun[2];
    Values results = weighShifted(scores, shift, noSums);

    auto isUnsafe = [&](ValueRange x) {
      return b_.either(exceeds(x[0], sumLimit(weightType_)), isHuge(x[1]));
    };
    const Value unsafe = b_.map("unsafe", {results.back(), shift}, isUnsafe).getResult();
    const Value redo =
        setName(b_.both(b_.make<tile::AnyOp>("anyUnsafe", unsafe), b_.negate(isFirst)), "redo");
    results.append({maximum, total});
    if (output) results.push_back(output);
    results = b_.branch(redo, results, [&] {
      const Value higher = raised(maximum, scores), factor = shrinkFactor(maximum, higher);
      Values redone =
          weigh(scores, higher, noSums, weightType_, [&](ValueRange x) { return exponential(x); });
      redone.append({higher, times(total, factor)});
      if (output) redone.push_back(times(output, factor));
      return redone;
    });

    if (output) output = results.pop_back_val();
    total = results.pop_back_val();
    maximum = results.pop_back_val();
    total = combine<arith::AddFOp>("total", total, results.pop_back_val());
    return results;
  }

  Type weightType_;
  Value scale_, log2Scale_;
  bool rowByRow_;
};

} // namespace

std::unique_ptr<Recurrence> onlineSoftmax(Builder& b, const Schedule& schedule, Type weightType,
                                          Value scale, Value log2Scale, bool rowByRow) {
  return std::make_unique<OnlineSoftmax>(b, schedule, weightType, scale, log2Scale, rowByRow);
}

} // namespace attnc
