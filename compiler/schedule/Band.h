// Clones a stage 3 work item's ops for one instance of a role, which has a band of the item's rows
// and, where the output is split, a part of its columns.
#pragma once

#include "compiler/choose/Schedule.h"
#include "compiler/schedule/KernelParts.h"

namespace attnc {

class Band {
public:
  /// `instance` is the number that the role gives its body.
  Band(Builder& builder, const KernelParts& parts, const Schedule& schedule, Value instance);

  /// Which band of the item this is, and how far into the item its rows begin.
  [[nodiscard]] Value index() const { return index_; }
  [[nodiscard]] Value rowOffset() const { return rowOffset_; }

  /// Which part of the columns this instance has, where they are split.
  [[nodiscard]] Value columnPart() const { return columnPart_; }
  /// How far into a tile of so many columns this instance's begin.
  Value columnOffset(Builder& b, int64_t columns) const;

  /// Starts on a work item, of which `band` is this instance's part: clones the ops before the
  /// loop, but for the loads.
  void begin(Item item, Item band);

  void map(mlir::ValueRange original, mlir::ValueRange clone) { mapping_.map(original, clone); }
  [[nodiscard]] Value lookup(Value original) const { return mapping_.lookupOrDefault(original); }
  [[nodiscard]] Values lookup(mlir::ValueRange originals) const;

  /// Clones `op` with its tiles cut to size. A branch whose condition is now constant goes away.
  void clone(mlir::Operation& op);

  /// The type that a tile in registers has here.
  [[nodiscard]] mlir::Type ownPart(mlir::Type type) const;

  /// Whether a tile of so many columns is shared out.
  [[nodiscard]] static bool isWide(int64_t columns) { return columns > kMaxProductColumns; }

  /// What this instance reads as the `b` of `matmul`, out of the whole block in shared memory.
  Value streamedOperand(tile::MatmulOp matmul, Value block);

private:
  [[nodiscard]] bool isSplit(int64_t columns) const;
  void narrow(mlir::Operation* op);
  /// Has a cloned op that names columns of a tile, which had so many, name this instance's.
  void moveColumns(mlir::Operation* op, int64_t columns) const;

  Builder& b_;
  const KernelParts& parts_;
  Schedule schedule_;
  Value index_, rowOffset_, columnPart_;
  mlir::IRMapping mapping_;
};

} // namespace attnc
