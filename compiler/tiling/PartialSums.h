// A gradient that adds up a group of query heads, where a launch may cut each group among several
// work items. Those then leave their sums in f32, and a further kernel adds them in a fixed order.
#pragma once

#include "compiler/tiling/ItemKernel.h"

namespace attnc {

class PartialSums {
public:
  /// Emits the choice of HeadSplits.h before the kernel opens. `ops` are those that it computes.
  PartialSums(ItemKernel& kernel, llvm::ArrayRef<attn::AttentionOp> ops, const Problem& problem,
              const Schedule& schedule, const Gpu& gpu);

  /// Work items for each group; null if that is always one.
  [[nodiscard]] Value splits() const { return splits_; }

  /// As HeadSplitRule has it, or null for never.
  [[nodiscard]] Value drifts() const { return drifts_; }

  /// Of the query heads, those that the kernel's item goes through.
  struct Heads {
    Value first, count;
  };
  Heads ownHeads();

  /// In the item, stores `result`, which is of f32, to `targets` or else as a partial sum.
  void store(Value result, mlir::ValueRange targets);
  /// After the kernel, adds up what was left.
  void addUp(llvm::StringRef gpu);

private:
  struct Output {
    Value partials;
    Values targets;
  };
  void addUp(const Output& output);

  ItemKernel& kernel_;
  Builder& b_;
  int group_;
  Value splits_, isSplit_; ///< the second is 0 or 1
  Value drifts_;
  llvm::SmallVector<Output, 2> outputs_;
};

} // namespace attnc
