#include "compiler/tiling/Softmax.h"

#include <cfloat>
#include <cmath>

using namespace mlir;

namespace attnc {

// The maximum has a finite floor, so that a hidden score less the maximum is never NaN. Sums start
// from -0, which, unlike 0, can be dropped from an addition.
Values Softmax::start() {
  return {fill("maximum", -FLT_MAX, 1), fill("total", -0.0F, tile::kPartialSums)};
}

Values Softmax::advance(Values& state, Value& output, Value scores,
                        const Iteration& /*iteration*/) {
  const Value earlier = state[0], maximum = state[0] = raised(earlier, scores);
  const Values shifted = scoresAndShift(scores, maximum);
  Values weights =
      weighShifted(shifted[0], shifted[1], moved(state[kSoftmaxTotal], earlier, maximum)[0]);
  state[kSoftmaxTotal] = weights.pop_back_val();
  if (!output) return weights;
  // Where converting codes sets the speed, every instruction counts.
  const Value rose = schedule_.keepsCodes != 0 ? anyRose(earlier, maximum) : b_.boolean(true);
  output = b_.branch(rose, output, [&] { return moved(output, earlier, maximum); })[0];
  return weights;
}

Recurrence::Ending Softmax::finish(ValueRange state) {
  const Value lifted = b_.make<tile::RowSumOp>("rowTotal", state[kSoftmaxTotal]);
  auto unlift = [&](ValueRange x) { return product(x[0], b_.f32(std::exp2(-lift_))); };
  const Value total = lift_ == 0 ? lifted : rows("rowTotal", lifted, unlift);
  auto lse = [&](ValueRange x) {
    return b_.fold<math::FmaOp>(x[0], options_.scale, b_.fold<math::LogOp>(x[1]));
  };
  return {inverseOf(divisor(state, lifted)), rows("logSum", {state[0], total}, lse),
          rows("shift", state[0], [&](ValueRange x) { return product(x[0], options_.scale); }),
          total};
}

Value Softmax::inverseOf(Value total) {
  return rows("inverse", total, [&](ValueRange x) {
    const Value none = b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OEQ, x[0], b_.f32(0));
    return b_.select(none, b_.f32(0), over(b_.f32(1), x[0]));
  });
}

Value Softmax::product(Value x, Value y) { return b_.fold<arith::MulFOp>(x, y); }

Value Softmax::over(Value x, Value y) {
  return b_.fold<arith::DivFOp>(x, y, arith::FastMathFlags::arcp);
}

Value Softmax::exceeds(Value x, Value limit) {
  return b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OGT, x, limit);
}

// exp2(fma(s, c, -m c)) saves an instruction, but m c is rounded. Past 2^16, that error matters.
Value Softmax::isHuge(Value shift) {
  return exceeds(b_.fold<math::AbsFOp>(shift), b_.f32(0x1p16F));
}

Value Softmax::gap(Value x, Value y) {
  return product(b_.fold<arith::SubFOp>(x, y), options_.log2Scale);
}

Value Softmax::rows(StringRef name, ValueRange inputs, Builder::ElementFunction body) {
  return b_.map(name, inputs, body).getResult();
}

Value Softmax::anyRow(StringRef name, ValueRange inputs, Builder::ElementFunction test) {
  return b_.make<tile::AnyOp>(name, rows("flags", inputs, test));
}

Value Softmax::raised(Value maximum, Value scores) {
  return combine<arith::MaxNumFOp>("maximum", maximum, b_.make<tile::RowMaxOp>("largest", scores));
}

Value Softmax::anyRose(Value from, Value to) {
  return anyRow("anyRose", {to, from}, [&](ValueRange x) { return exceeds(x[0], x[1]); });
}

Value Softmax::shrinkage(Value from, Value to) {
  return rows("shrink", {from, to},
              [&](ValueRange x) { return b_.fold<math::Exp2Op>(gap(x[0], x[1])); });
}

Values Softmax::moved(ValueRange tiles, Value from, Value to) {
  const Value factor = shrinkage(from, to);
  return llvm::map_to_vector(
      tiles, [&](Value tile) { return combine<arith::MulFOp>(nameThrough(tile), tile, factor); });
}

Value Softmax::shiftOf(Value maximum) {
  return rows("shift", maximum, [&](ValueRange x) {
    return lift_ == 0 ? product(x[0], options_.log2Scale)
                      : b_.fold<math::FmaOp>(x[0], options_.log2Scale, b_.f32(-lift_));
  });
}

Values Softmax::scoresAndShift(Value scores, Value maximum) {
  const Value shift = shiftOf(maximum);
  auto subtracted = [&] {
    if (!options_.rowByRow)
      return Values{combine<arith::SubFOp>("scores", scores, maximum), fill("shift", 0 - lift_, 1)};
    auto taken = [&](ValueRange x) { return b_.select(isHuge(x[0]), x[1], b_.f32(0)); };
    auto left = [&](ValueRange x) { return b_.select(isHuge(x[0]), b_.f32(0 - lift_), x[0]); };
    return Values{combine<arith::SubFOp>("scores", scores, rows("taken", {shift, maximum}, taken)),
                  rows("shift", shift, left)};
  };
  return b_.branch(anyRow("anyHuge", shift, [&](ValueRange x) { return isHuge(x[0]); }),
                   {scores, shift}, subtracted);
}

Value Softmax::noSums() { return fill("sums", -0.0F, tile::kPartialSums); }

Values Softmax::weighShifted(Value scores, Value shift, Value sums) {
  return weigh(scores, shift, sums, options_.weightType, [&](ValueRange x) {
    return b_.fold<math::Exp2Op>(
        b_.fold<math::FmaOp>(x[0], options_.log2Scale, b_.fold<arith::NegFOp>(x[1])));
  });
}

std::unique_ptr<Recurrence> onlineSoftmax(Builder& b, const Schedule& schedule,
                                          const SoftmaxOptions& options) {
  if (attn::isByte(options.weightType)) return fp8Softmax(b, schedule, options);
  if (options.foldedColumns != 0) return chunkedSoftmax(b, schedule, options);
  if (schedule.lazyMaximum != 0 && !options.rowByRow) return lazySoftmax(b, schedule, options);
  return std::make_unique<Softmax>(b, schedule, options);
}

} // namespace attnc
