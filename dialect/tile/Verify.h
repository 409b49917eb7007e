// Checks that the verifiers of stage 3 and stage 4 ops share.
#pragma once

#include "dialect/tile/Tile.h"

namespace attnc::tile {

/// `result` = `a` times `b`, plus `addend` if there is one.
mlir::LogicalResult verifyProduct(mlir::Operation* op, mlir::Value a, mlir::Value b,
                                  bool transposeB, mlir::Value addend);

/// `tensor` has rank 4 and a static width, and holds elements of the matrix's type.
mlir::LogicalResult verifyAccess(mlir::Operation* op, attn::TensorType tensor, Matrix matrix);

/// A gathered tensor comes with two bounds on its rows, and no other with any.
mlir::LogicalResult verifyRowBounds(mlir::Operation* op, mlir::Value tensor, size_t given);

/// A transposed matrix is all the columns of up to 128 gathered rows of e4m3.
mlir::LogicalResult verifyTransposed(mlir::Operation* op, mlir::Value source, Matrix matrix);

mlir::LogicalResult verifyInWarpgroup(mlir::Operation* op);

mlir::LogicalResult verifyTiledBuffer(BufferOp buffer);

/// Whether `tensor` is a buffer that a tile.scheduler can fill.
bool isList(mlir::Value tensor);

} // namespace attnc::tile
