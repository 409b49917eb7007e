// How a kernel's rows map to those of the tensors that it reads and writes.
#pragma once

#include "compiler/support/Places.h"
#include "compiler/tiling/WorkList.h"

namespace attnc {

/// Puts each `group` heads into one, so that they share their loads: row r of its head h is row
/// r / group of head h * group + r % group.
struct Packing {
  int64_t group = 1;

  [[nodiscard]] attn::TensorType packed(attn::TensorType type) const;
  Place unpacked(Builder& b, Place place) const;
  /// Makes a region whose last four arguments are indices take packed ones.
  void apply(mlir::Region& region) const;
};

/// `tensor` as a tile.load takes it: as it is, or as one gather. `host` stands before the kernel.
Value loadable(Builder& host, Value tensor, Packing packing = {});

/// A buffer to take the place of an op's result.
Value newBuffer(Builder& host, Value tensor);

/// Where a fused op's results go: into buffers of their own, and through the scatters that take
/// them.
class Destinations {
public:
  /// With `asGathers`, a target is one even where its rows stay in place.
  Destinations(Builder& host, mlir::Operation* op, Packing packing, bool asGathers);

  /// For a tile.store, which drops the rows past a batch's last.
  [[nodiscard]] mlir::ValueRange targetsOf(size_t result) const { return targets_[result]; }

  /// Zeroes the buffers that need it: by the kernel's `list` where that can, and else whole.
  void clear(Builder& host, WorkList* list);

  /// Erases the op and its scatters.
  void replace();

private:
  mlir::Operation* op_;
  llvm::SmallVector<Values> targets_;
  llvm::SmallVector<std::pair<Value, Value>> replacements_;
  llvm::SmallVector<std::pair<attn::ScatterOp, Value>> zeroed_;
};

} // namespace attnc
