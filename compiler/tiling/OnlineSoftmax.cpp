// The softmax of a row, a block of keys at a time. With m the row's largest score so far, or any
// score near enough to it, and c the scale in base 2:
//
//     p = exp2((s - m) c)     total += sum(p)     output += p V
//
// When m rises, total and output shrink by exp2((m_old - m_new) c). Weights in e4m3 are all raised
// by a power of two, since that type's range lies mostly above 1.
#include "compiler/tiling/Recurrence.h"
#include "compiler/tiling/Reserve.h"

#include <cfloat>
#include <cmath>

using namespace mlir;

namespace attnc {
namespace {

// exp2(fma(s, c, -m c)) saves an instruction, but m c is rounded. Past this, that error matters.
constexpr float kHugeShift = 0x1p16F;

/// A row keeps its maximum until one of its partial sums over one block passes this. Every weight
/// then fits its type, and the output has room in f32.
float sumLimit(Type weightType) {
  return attn::isByte(weightType) ? 448 : weightType.isF16() ? 0x1p15F : 0x1p32F;
}

/// The log2 of the maximum's weight. It is as high as can be: behind one dominant key, thousands of
/// weights that round to zero would add up to much of a row.
float liftOf(Type weightType, const Schedule& schedule) {
  if (!attn::isByte(weightType)) return 0;
  return schedule.lazyMaximum != 0 ? 7 : 8;
}

class OnlineSoftmax : public Recurrence {
public:
  OnlineSoftmax(Builder& b, const Schedule& schedule, Type weightType, Value scale, Value log2Scale,
                bool rowByRow)
      : Recurrence(b, schedule), weightType_(weightType), scale_(scale), log2Scale_(log2Scale),
        rowByRow_(rowByRow), lift_(liftOf(weightType, schedule)) {}

  // The maximum has a finite floor, so that a hidden score less the maximum is never NaN. Sums
  // start from -0, which, unlike 0, can be dropped from an addition.
  Values start() override {
    Values state{fill("maximum", -FLT_MAX, 1), fill("total", -0.0F, tile::kPartialSums)};
    if (attn::isByte(weightType_)) state.append({fill("worth", 0, 1), b_.i32(0)});
    return state;
  }

  Values advance(Values& state, Value& output, Value scores, const Round& round) override {
    Values shrinking;
    if (output) shrinking.push_back(output);
    if (state.size() > 2) shrinking.push_back(state[2]);
    const Values weights = schedule_.lazyMaximum != 0 && !rowByRow_
                               ? advanceLazily(state[0], state[1], shrinking, scores, round.isFirst)
                               : advanceEagerly(state[0], state[1], shrinking, scores);
    if (output) output = shrinking[0];
    if (state.size() > 2) {
      Reserve reserve{shrinking[1], state[3]};
      output = reserve.prepare(b_, schedule_, output, state[1]);
      state[2] = reserve.worth, state[3] = reserve.blocks;
    }
    return weights;
  }

  Value complete(ValueRange state, Value output) override {
    return state.size() > 2 ? Reserve{state[2], state[3]}.restore(b_, schedule_, output) : output;
  }

  Ending finish(ValueRange state) override {
    const Value total = b_.make<tile::RowSumOp>("rowTotal", state[1]);
    auto inverse = [&](ValueRange x) {
      const Value none = b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OEQ, x[0], b_.f32(0));
      return b_.select(none, b_.f32(0),
                       b_.fold<arith::DivFOp>(b_.f32(1), x[0], arith::FastMathFlags::arcp));
    };
    auto lse = [&](ValueRange x) {
      const Value sum = lift_ == 0 ? x[1] : b_.fold<arith::MulFOp>(x[1], b_.f32(std::exp2(-lift_)));
      return b_.fold<math::FmaOp>(x[0], scale_, b_.fold<math::LogOp>(sum));
    };
    return {b_.map("inverse", total, inverse).getResult(),
            b_.map("logSum", {state[0], total}, lse).getResult()};
  }

private:
  Value raised(Value maximum, Value scores) {
    return combine<arith::MaxNumFOp>("maximum", maximum,
                                     b_.make<tile::RowMaxOp>("largest", scores));
  }

  /// x c + addend
  Value scaled(Value x, float addend) {
    return addend == 0 ? b_.fold<arith::MulFOp>(x, log2Scale_)
                       : b_.fold<math::FmaOp>(x, log2Scale_, b_.f32(addend));
  }

  /// exp2((x - y) c + lift)
  Value exponential(ValueRange x, float lift = 0) {
    return b_.fold<math::Exp2Op>(scaled(b_.fold<arith::SubFOp>(x[0], x[1]), lift));
  }

  Value shrinkFactor(Value maximum, Value higher) {
    return b_.map("shrink", {maximum, higher}, [&](ValueRange x) { return exponential(x); })
        .getResult();
  }

  Value times(Value tile, Value factor) {
    return combine<arith::MulFOp>(nameOf(tile), tile, factor);
  }

  Value shiftOf(Value maximum) {
    auto shift = [&](ValueRange x) { return scaled(x[0], -lift_); };
    return b_.map("shift", maximum, shift).getResult();
  }

  Value exceeds(Value x, float limit) {
    return b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OGT, x, b_.f32(limit));
  }
  Value isHuge(Value shift) { return exceeds(b_.fold<math::AbsFOp>(shift), kHugeShift); }

  /// The scores and m c; or, where that is huge, the scores less m, and zero.
  Values scoresAndShift(Value scores, Value maximum) {
    auto subtracted = [&] {
      return Values{combine<arith::SubFOp>("scores", scores, maximum), fill("shift", 0 - lift_, 1)};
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

  Values advanceEagerly(Value& maximum, Value& total, Values& shrinking, Value scores) {
    const Value higher = raised(maximum, scores), factor = shrinkFactor(maximum, higher);
    const Values shifted = scoresAndShift(scores, higher);
    Values weights = weighShifted(shifted[0], shifted[1], times(total, factor));
    maximum = higher;
    total = weights.pop_back_val();
    for (Value& tile : shrinking) tile = times(tile, factor);
    return weights;
  }

  /// Weighs a block against a new m, and gives its parts, their sums and that m.
  Values weighAnew(Value scores, Value maximum, Value noSums) {
    Value higher = raised(maximum, scores);
    auto weight = [&](ValueRange x) { return exponential(x); };
    Values results;
    if (attn::isByte(weightType_)) {
      // e4m3 has no range to spare, so m is raised until half the block's sum weighs as much as a
      // lone maximum would. Later sums then have room under their limit, however flat the row is.
      const Value plain = b_.map("weights", {scores, higher}, weight).getResult();
      auto settle = [&](ValueRange x) {
        const Value excess = b_.fold<arith::MaxNumFOp>(
            b_.fold<math::Log2Op>(b_.fold<arith::MulFOp>(x[1], b_.f32(0.5F))), b_.f32(0));
        const Value step = b_.fold<arith::DivFOp>(excess, log2Scale_, arith::FastMathFlags::arcp);
        return b_.fold<arith::AddFOp>(x[0], b_.fold<arith::MinNumFOp>(step, b_.f32(0x1p100F)));
      };
      const Value sum = b_.make<tile::RowSumOp>("blockTotal", plain);
      const Value settled = b_.map("maximum", {higher, sum}, settle).getResult();
      auto gain = [&](ValueRange x) { return exponential(x, lift_); };
      results =
          weigh(plain, b_.map("gain", {higher, settled}, gain).getResult(), noSums, weightType_,
                [&](ValueRange x) { return b_.fold<arith::MulFOp>(x[0], x[1]); });
      higher = settled;
    } else {
      results = weigh(scores, higher, noSums, weightType_, weight);
    }
    results.push_back(higher);
    return results;
  }

  // Only the first block looks for the maximum. The others use it as it stands, and test the sums
  // that they need anyway; rarely, one is too large, and the block is redone from its scores.
  Values advanceLazily(Value& maximum, Value& total, Values& shrinking, Value scores,
                       Value isFirst) {
    const bool isNarrow = attn::isByte(weightType_);
    const Value seeksFirst = isNarrow ? b_.boolean(false) : isFirst;
    const Values begun = b_.branch(seeksFirst, {scores, shiftOf(maximum), maximum}, [&] {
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
    results.push_back(maximum);
    if (isNarrow)
      results = b_.branch(isFirst, results, [&] { return weighAnew(scores, maximum, noSums); });
    results.push_back(total);
    results.append(shrinking);
    results = b_.branch(redo, results, [&] {
      Values redone = weighAnew(scores, maximum, noSums);
      const Value factor = shrinkFactor(maximum, redone.back());
      redone.push_back(times(total, factor));
      for (const Value tile : shrinking) redone.push_back(times(tile, factor));
      return redone;
    });

    for (Value& tile : llvm::reverse(shrinking)) tile = results.pop_back_val();
    total = results.pop_back_val();
    maximum = results.pop_back_val();
    total = combine<arith::AddFOp>("total", total, results.pop_back_val());
    return results;
  }

  Type weightType_;
  Value scale_, log2Scale_;
  bool rowByRow_;
  float lift_;
};

} // namespace

std::unique_ptr<Recurrence> onlineSoftmax(Builder& b, const Schedule& schedule, Type weightType,
                                          Value scale, Value log2Scale, bool rowByRow) {
  return std::make_unique<OnlineSoftmax>(b, schedule, weightType, scale, log2Scale, rowByRow);
}

} // namespace attnc
