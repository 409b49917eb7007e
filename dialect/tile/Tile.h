// The `tile` dialect. TiledOps.td and ScheduledOps.td are its specification.
#pragma once

#include "dialect/attn/Attn.h"

#include <mlir/Dialect/SCF/IR/SCF.h>

namespace attnc::tile {

mlir::LogicalResult verifyInKernel(mlir::Operation* op);
mlir::LogicalResult verifyUsesPort(mlir::Operation* op);

template <typename Op> struct InKernel : mlir::OpTrait::TraitBase<Op, InKernel> {
  static mlir::LogicalResult verifyTrait(mlir::Operation* op) { return verifyInKernel(op); }
};

template <typename Op> struct UsesPort : mlir::OpTrait::TraitBase<Op, UsesPort> {
  static mlir::LogicalResult verifyTrait(mlir::Operation* op) { return verifyUsesPort(op); }
};

} // namespace attnc::tile

#include "dialect/tile/TileDialect.h.inc"
#include "dialect/tile/TileEnums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialect/tile/TileAttributes.h.inc"
#define GET_TYPEDEF_CLASSES
#include "dialect/tile/TileTypes.h.inc"
#define GET_OP_CLASSES
#include "dialect/tile/TileOps.h.inc"

namespace attnc::tile {

/// Rows of a tile that one warp's tensor-core instructions cover.
inline constexpr int64_t kWarpRows = 16;
/// Columns in a panel of shared memory.
inline constexpr int64_t kPanelColumns = 64;
/// Columns of a tile of partial row sums.
inline constexpr int64_t kPartialSums = 4;

/// What tile, shared and pending types have in common.
struct Matrix {
  int64_t rows = 0, columns = 0;
  mlir::Type elementType;
  bool operator==(const Matrix&) const = default;
};
Matrix matrixOf(mlir::Type type);
inline Matrix matrixOf(mlir::Value value) { return matrixOf(value.getType()); }

/// The ring that a port of a verified op opens.
inline RingOp ringOf(mlir::Value port) {
  return port.getDefiningOp<OpenOp>().getRing().getDefiningOp<RingOp>();
}

/// Whether the rows that pass through a port's ring are addends of matmuls, and what a slot then
/// takes for each column.
bool carriesAddends(mlir::Value port);
inline constexpr int64_t kAddendBytes = 16;

/// Of the elements that a tile.lookup gives; null if it can't read the table.
mlir::Type lookedUpTypeOf(attn::TensorType table);

inline constexpr int64_t kMostInHeader = 1024; ///< of the counts that a tile.scheduler sums up
inline constexpr int64_t kListColumns = 4;     ///< of a list of work, before any facts
/// As tile.split, tile.plan and tile.merge describe them.
inline constexpr int64_t kSplitBits = 9, kMostSplits = 256, kMostPartials = 1 << 22;
inline constexpr int64_t kMergedRows = 8;

/// What a tile.put of such tiles takes of a slot.
int64_t handedBytes(mlir::TypeRange tiles);

/// The codes that a view reads; null if it reads none.
CodeType codeOf(mlir::Value tensor);
/// Whether such a tensor's rows are codes and float scales alone.
bool canStayCodes(mlir::Value tensor);

/// The tensor in memory behind a tensor map, a gather or a dequantization.
mlir::Value storageOf(mlir::Value tensor);

/// Makes the dialects of every stage available.
void registerDialects(mlir::DialectRegistry& registry);

} // namespace attnc::tile
