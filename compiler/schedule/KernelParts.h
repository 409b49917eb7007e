// The shape of a stage 3 kernel, as the schedules see it: operands that stay for a whole work item,
// operands that stream through one loop, and the matmuls that read them.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

/// The arguments of a work item, or of one band of it.
struct Item {
  Value batch, head, row, rowEnd;
  [[nodiscard]] Values values() const { return {batch, head, row, rowEnd}; }
};

struct KernelParts {
  tile::KernelOp kernel;
  tile::ItemsOp items;
  mlir::scf::ForOp loop; ///< runs at least once; null for a kernel of pointwise work
  llvm::SmallVector<tile::LoadOp> stationary; ///< loaded before the loop
  llvm::SmallVector<tile::LoadOp> streamed;   ///< loaded in it
  llvm::SmallVector<tile::MatmulOp> matmuls;  ///< in it; each `b` is streamed
  llvm::SmallVector<tile::AddProductOp> dqProducts;
  int64_t outerColumns = 0; ///< of any tile.promote
  bool holdsBlocks = false; ///< a matmul reads a streamed operand after the next is loaded

  /// Whether an iteration does anything; null if all do. Where none does, the iteration at the
  /// loop's upper bound runs instead, and must change nothing.
  Value filter;
  /// Values from before the loop that depend on the item's rows and say where to stream from. Every
  /// band must use the whole item's.
  Values placing;

  /// Reports a kernel that has another shape. Takes a filtered iteration out of its scf.if.
  static std::optional<KernelParts> of(tile::KernelOp kernel);

  /// The load that `matrix` is, or is a slice of.
  static tile::LoadOp loadOf(Value matrix);

  /// Whether `op` is the loop's test for its first iteration.
  [[nodiscard]] bool testsForFirst(mlir::Operation& op) const;

  /// Whether `value` is plain arithmetic and look-ups on the item's arguments and the loop's index.
  [[nodiscard]] bool isPlainScalar(Value value) const;

  /// The iteration with which an item starts. Under a filter, the state of the search follows it.
  Values firstIteration(Builder& b, Item item, Value end) const;
  /// The same for the next that passes the filter, or else `end`, from what the `last` began with.
  Values seekAfter(Builder& b, Item item, mlir::ValueRange last, Value end) const;

  /// Clones the scalar that `value` is in the original, for the arguments in `mapping`.
  Value recompute(Builder& b, Value value, mlir::IRMapping mapping) const;
  /// Clones all the scalars from before the loop, for one item.
  mlir::IRMapping scalarsOf(Builder& b, Item item) const;
  /// A mapping for `recompute`, to one item and, if given, one iteration of the loop.
  [[nodiscard]] mlir::IRMapping at(Item item, Value iteration = {}) const;
  /// For a streamed gather, prefetches the rows of the iteration after `iteration`, if that surely
  /// comes.
  void prepareAfter(Builder& b, tile::LoadOp load, Item item, Value iteration, Value end) const;
  /// The batch, head and row of a load, and any bounds.
  Values coordinates(Builder& b, tile::LoadOp load, const mlir::IRMapping& mapping) const;
};

/// The place in shared memory of a loaded tile, or of `rows` of it.
tile::SharedType sharedTypeOf(tile::LoadOp load, int64_t rows = 0);

} // namespace attnc
