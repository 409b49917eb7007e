// A reduction along the keys, a block at a time.
#pragma once

#include "compiler/choose/Schedule.h"
#include "compiler/support/Builder.h"

#include <memory>

namespace attnc {

/// Where a block stands in the loop.
struct Iteration {
  Value isFirst;
  Value sweep;       ///< of a loop that goes over the keys several times
  Value startsChunk; ///< after an earlier one of this item; see KeyChunks
};

class Recurrence {
public:
  Recurrence(Builder& builder, const Schedule& schedule) : b_(builder), schedule_(schedule) {}
  Recurrence(const Recurrence&) = delete;
  Recurrence& operator=(const Recurrence&) = delete;
  virtual ~Recurrence() = default;

  /// The tiles that the loop carries for it.
  virtual Values start() = 0;

  /// Takes a block's scores into `state`, and gives the weights of the block's values, in the
  /// schedule's parts. It may rescale `output`, which is null where there are no values.
  virtual Values advance(Values& state, Value& output, Value scores,
                         const Iteration& iteration) = 0;

  /// Right after the loop, takes in what the last blocks have left.
  virtual void flush(Values& /*state*/, Value& /*output*/) {}

  struct Ending {
    Value factor; ///< for each row of the output; null for 1
    Value statistic;
    Value shift, total; ///< of a softmax, whose statistic is shift + log(total)
    Value maximum;      ///< see withMaximum
  };
  virtual Ending finish(mlir::ValueRange state) = 0;
  /// The output after the loop, with any part that was kept elsewhere.
  virtual Value complete(mlir::ValueRange /*state*/, Value output) { return output; }

protected:
  Value fill(llvm::StringRef name, float value, int64_t columns);
  /// Applies a binary op to each pair of elements.
  template <typename Op> Value combine(llvm::StringRef name, Value a, Value b) {
    return b_.map(name, {a, b}, [&](mlir::ValueRange x) { return b_.fold<Op>(x[0], x[1]); })
        .getResult();
  }
  /// Maps each part of `scores`, with `rowValues`, to weights, and adds those to `sums`. Gives the
  /// parts and, last, the sums.
  Values weigh(Value scores, mlir::ValueRange rowValues, Value sums, mlir::Type weightType,
               Builder::ElementFunction weight);

  Builder& b_;
  Schedule schedule_;
};

/// Where a softmax's state has the partial sums of its weights.
inline constexpr size_t kSoftmaxTotal = 1;

struct SoftmaxOptions {
  mlir::Type weightType;
  Value scale;               ///< on the scores; it is positive
  Value log2Scale;           ///< that times log2(e)
  bool rowByRow = false;     ///< no row's rounding may depend on the rows beside it
  int64_t foldedColumns = 0; ///< of the output, where the keys come in chunks
};
std::unique_ptr<Recurrence> onlineSoftmax(Builder& b, const Schedule& schedule,
                                          const SoftmaxOptions& options);
std::unique_ptr<Recurrence> runningSum(Builder& b, const Schedule& schedule, mlir::Type weightType);
std::unique_ptr<Recurrence> runningMax(Builder& b, const Schedule& schedule);
/// `softmax`, with the exact maximum of its scores times `scale` beside it.
std::unique_ptr<Recurrence> withMaximum(Builder& b, const Schedule& schedule,
                                        std::unique_ptr<Recurrence> softmax, Value scale);

} // namespace attnc
