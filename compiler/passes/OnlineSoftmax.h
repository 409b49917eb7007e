// The softmax of a row, a block of keys at a time. With m the row's largest score so far, or any
// score near enough to it, and c the scale in base 2:
//
//     p = exp2((s - m) c)     total += sum(p)     output += p V
//
// When m rises, total and output shrink by exp2((m_old - m_new) c).
#pragma once

#include "compiler/schedule/Schedule.h"
#include "compiler/support/Builder.h"

namespace attnc {

struct SoftmaxState {
  Value output, maximum, total;

  [[nodiscard]] Values values() const { return {output, maximum, total}; }
  static SoftmaxState from(mlir::ValueRange values) { return {values[0], values[1], values[2]}; }
};

class OnlineSoftmax {
public:
  /// Scores are to be multiplied by `scale`, which is positive; `log2Scale` is that times log2(e).
  OnlineSoftmax(Builder& builder, const Schedule& schedule, mlir::Type weightType, Value scale,
                Value log2Scale)
      : b_(builder), schedule_(schedule), weightType_(weightType), scale_(scale),
        log2Scale_(log2Scale) {}

  SoftmaxState start(int64_t outputColumns);

  /// Takes a block's scores into `state`, but for adding p V. Gives p, in the schedule's parts.
  Values advance(SoftmaxState& state, Value scores, Value isFirst);

  /// Each row's factor for `output`, which is 0 where it saw no key, and its log-sum-exp.
  struct Ending {
    Value inverse, lse;
  };
  Ending finish(const SoftmaxState& state);

private:
  /// The parts of p, and last their partial row sums.
  Values exponentiate(Value scores, Value rowValue, Value sums, Builder::ElementFunction exponent);
  Values exponentiateShifted(Value scores, Value shift, Value sums);
  Value raisedMaximum(Value maximum, Value scores);
  Value shrinkFactor(Value maximum, Value raised);
  Value times(Value tile, Value factor);
  Value shiftOf(Value maximum);
  Value isHuge(Value shift);
  Values scoresAndShift(Value scores, Value maximum);
  Value fill(llvm::StringRef name, float value, int64_t columns);
  Values advanceEagerly(SoftmaxState& state, Value scores);
  Values advanceLazily(SoftmaxState& state, Value scores, Value isFirst);

  Builder& b_;
  Schedule schedule_;
  mlir::Type weightType_;
  Value scale_, log2Scale_;
};

} // namespace attnc
