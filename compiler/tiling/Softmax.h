// The softmax of a row, a block of keys at a time. With m the row's largest score so far, and c the
// scale in base 2:
//
//     p = exp2((s - m) c)     total += sum(p)     output += p V
//
// When m changes, total and output are multiplied by exp2((m_old - m_new) c). The weight of m is
// the one that P V takes without rounding: in a peaked row, that is most of the accuracy.
#pragma once

#include "compiler/tiling/Recurrence.h"

namespace attnc {

/// Seeks the maximum in every block. Its state is m and the partial sums.
class Softmax : public Recurrence {
public:
  /// All weights are multiplied by 2^`lift`.
  Softmax(Builder& b, const Schedule& schedule, const SoftmaxOptions& options, float lift = 0)
      : Recurrence(b, schedule), options_(options), lift_(lift) {}

  Values start() override;
  Values advance(Values& state, Value& output, Value scores, const Iteration& iteration) override;
  Ending finish(mlir::ValueRange state) override;

protected:
  /// Of the output, where the weights add up to `total`.
  virtual Value divisor(mlir::ValueRange /*state*/, Value total) { return total; }

  // Of scalars.
  Value product(Value x, Value y);
  Value over(Value x, Value y);
  Value exceeds(Value x, Value limit);
  Value isHuge(Value shift);
  /// (x - y) c
  Value gap(Value x, Value y);

  // Of tiles.
  Value rows(llvm::StringRef name, mlir::ValueRange inputs, Builder::ElementFunction body);
  Value anyRow(llvm::StringRef name, mlir::ValueRange inputs, Builder::ElementFunction test);
  Value raised(Value maximum, Value scores);
  Value anyRose(Value from, Value to);
  Value inverseOf(Value total); ///< or 0 for 0
  Value shrinkage(Value from, Value to);
  /// `tiles`, which count from the maximum `from`, as they would from `to`.
  Values moved(mlir::ValueRange tiles, Value from, Value to);
  /// m c - lift
  Value shiftOf(Value maximum);
  /// The scores and their shift; or, where that is huge, both less m.
  Values scoresAndShift(Value scores, Value maximum);
  Value noSums();
  Values weighShifted(Value scores, Value shift, Value sums);

  SoftmaxOptions options_;

private:
  float lift_;
};

std::unique_ptr<Recurrence> lazySoftmax(Builder& b, const Schedule& schedule,
                                        const SoftmaxOptions& options);
std::unique_ptr<Recurrence> chunkedSoftmax(Builder& b, const Schedule& schedule,
                                           const SoftmaxOptions& options);
std::unique_ptr<Recurrence> fp8Softmax(Builder& b, const Schedule& schedule,
                                       const SoftmaxOptions& options);

} // namespace attnc
