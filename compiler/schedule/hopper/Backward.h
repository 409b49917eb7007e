// What the backward loops share. They aren't software-pipelined: a gradient's accumulators and
// products fill the registers, which leaves none to hold one iteration's weights beside the next
// one's products. So an iteration issues GEMMs twice, and the other consumer's hide what lies
// between.
#pragma once

#include "compiler/schedule/hopper/Consumer.h"

namespace attnc {

/// dQ is added to its sums in squares of this many rows and columns.
inline constexpr int64_t kDqSquare = tile::kPanelColumns;

/// The columns of dS or of the keys, from `first` on, that one square needs.
Value dqOperand(Builder& b, Value matrix, Value first);
/// One band's share of a square: `ds` transposed, times `keys`.
Value startDq(Builder& b, Value ds, Value keys, Value addend);

class Backward : public Consumer {
public:
  using Consumer::Consumer;

  void run();

protected:
  /// Gives the original values that go round the loop beside its own.
  virtual Values beginItem() { return {}; }
  /// Starts from `next_`, and ends with awaitFirst.
  virtual void iteration(Value index) = 0;
  virtual void endItem() {}
  /// A result of the loop that another consumer works out and stores.
  virtual Value foreignResult() { return {}; }
  /// The next iteration's first operand.
  virtual void awaitFirst() { awaitNext(1); }

  void cloneScalarsAt(Value index) {
    cloneScalars(index, [&] { return b_.equal(index, begin_); });
  }
  [[nodiscard]] bool isStatistic(mlir::Operation& op) const {
    return llvm::is_contained(plan_.rowStatistics, llvm::dyn_cast<tile::MapOp>(op));
  }
  /// Awaits the operands first, since the other consumer would have to wait as well.
  void awaitOperands(llvm::ArrayRef<tile::MatmulOp> gemms) {
    for (const tile::MatmulOp gemm : gemms) slotOf(streamOf(gemm));
  }

private:
  void runItem();

  Value begin_;
};

} // namespace attnc
