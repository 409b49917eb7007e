// What every stage 3 kernel has: buffers for its results, a loop over work items, and regions of
// the fused op turned into maps over tiles.
#pragma once

#include "compiler/analysis/MaskBounds.h"
#include "compiler/choose/Schedule.h"
#include "compiler/tiling/Layouts.h"
#include "compiler/tiling/WorkList.h"

namespace attnc {

/// The last four arguments of a fused op's region, or for attn.rows the first four.
struct RegionIndices {
  Value batch, head, row, column;
  static RegionIndices of(mlir::ValueRange four) { return {four[0], four[1], four[2], four[3]}; }
};

inline RegionIndices indicesOf(mlir::Region& region) {
  return RegionIndices::of(region.getArguments().take_back(4));
}

/// A value of a fused op's region, wanted for a whole tile.
struct RegionMap {
  using Pairs = llvm::SmallVector<std::pair<Value, Value>>;

  Value value;
  RegionIndices indices;
  /// Tiles whose elements stand for values of the region.
  Pairs tiles;
  Value firstColumn;
  int64_t columns = 1;
  mlir::Type element; ///< of the result
  bool wide = false;
  /// Scalars that stand for values of the region.
  Pairs scalars;
  Value head;          ///< where it isn't the item's
  bool oneRow = false; ///< for a value that all rows share
};

/// An element of a tile.lookup, as the `type` that the look-up had.
Value fromLookedUp(Builder& b, Value element, mlir::Type type);

/// Where an op's results go, if they are terms of an attn.scatter_add: the operands of a
/// tile.atomic_add.
struct Sink {
  mlir::Region* place = nullptr;
  Value sums, largest;
  attn::Dim width;        ///< of the table's last axis
  bool takesRows = false; ///< each row of the terms goes to a row of the table
};

using Sinks = llvm::DenseMap<mlir::Operation*, Sink>;

class ItemKernel {
public:
  /// Stands before `op`, with a place for each of its results. For `asGathers`, see Destinations.
  explicit ItemKernel(mlir::Operation* op, Packing packing = {}, bool asGathers = false);

  /// Opens the kernel, over the rows of a tensor like `type`, and stands in its work item. With
  /// `headSplits`, there are so many items for each head.
  void enter(tile::ScheduleAttr schedule, attn::TensorType type, int64_t step,
             const Splitting& splitting = {}, Value headSplits = {});
  /// Opens a further kernel over the same rows, which has no work unless `wanted` is 1.
  void enterAgain(tile::ScheduleAttr schedule, Value wanted);
  /// Stands before the kernel.
  Builder host() { return {b.getLoc(), kernel_}; }

  /// Zeroes what needs it of another op that this kernel stores.
  void clear(Destinations& others);

  /// Has the first rows' items go first.
  void markFront();
  /// Notes how the number of keys varies among the rows.
  void markMask(bool triangular, bool sliding);
  [[nodiscard]] bool isListed() const { return list_.has_value(); }
  /// Has those go in groups of heads that fill `ctas` about twice, and gives the wave of its group
  /// that this item is in. Null for listed items.
  Value goInWaves(int64_t ctas, Value drifts);

  [[nodiscard]] mlir::ValueRange targetsOf(size_t result) const {
    return destinations_.targetsOf(result);
  }

  Value rowIndices();
  /// The look-ups behind `roots` that have an element for each score, as tiles from `column` on.
  /// They can stand in a RegionMap's `tiles`. `head` is the item's unless given.
  RegionMap::Pairs lookUpTiles(mlir::Region& region, mlir::ValueRange roots, Value column,
                               int64_t columns, Value head = {});
  Value map(llvm::StringRef name, const RegionMap& what);
  /// Does nothing in an item that has only a split of its keys.
  void store(Value tile, size_t result, Value column, bool wide = false);
  void scatterAdd(Value terms, const Sink& sink, Value column, bool wide = false);
  /// Leaves such an item's output and LSE for a merge after the kernel, which ends in `epilogue`.
  void storeSplit(Value output, Value shift, Value total, int64_t width, mlir::Region& epilogue);

  /// Puts the buffers in the fused op's place.
  void finish();

  Builder b;
  RowRange rows;
  Value length; ///< the rows of the item's batch
  /// Where keys are split: the rows of the whole item, as no band narrows them, and which of how
  /// many splits it has.
  RowRange tileRows;
  Value split, splits;
  Value headSplit; ///< which of its head's items this is

private:
  void open(tile::ScheduleAttr schedule, Value heads, Value headSplits);
  Value lengthOf(Value batch);

  mlir::Operation* op_;
  Packing packing_;
  Destinations destinations_;
  std::optional<WorkList> list_;
  attn::TensorType type_; ///< packed
  int64_t step_ = 0;
  Value partial_; ///< where a split leaves its result
  tile::KernelOp kernel_;
  mlir::Block* item_ = nullptr;
  mlir::Operation* begun_ = nullptr; ///< after it, the item's batch is known
};

/// Each replaces its op by a kernel.
void tileAttentionOp(attn::AttentionOp op, const Problem& problem, const Schedule& schedule,
                     const Gpu& gpu);
void tileGradientOp(attn::AttentionOp op, const Problem& problem, const Schedule& schedule,
                    const Gpu& gpu, const Sinks& sinks);
void tileRowsOp(attn::RowsOp op, llvm::StringRef gpu, const Sink& sink = {});

} // namespace attnc
