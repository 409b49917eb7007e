// What a tensor's type says.
#pragma once

#include "dialect/tile/Tile.h"

namespace attnc {

inline attn::TensorType typeOf(mlir::Value tensor) {
  return llvm::cast<attn::TensorType>(tensor.getType());
}

/// One f32 for each row.
inline attn::TensorType rowsOf(attn::TensorType type) {
  return attn::TensorType::get(type.getContext(), type.getShape().take_front(3),
                               mlir::Float32Type::get(type.getContext()));
}

/// `type`, with another size along one axis, which may be a new last one.
inline attn::TensorType resized(attn::TensorType type, int64_t axis, attn::Dim size) {
  llvm::SmallVector<attn::Dim> shape(type.getShape());
  shape.resize(std::max<size_t>(shape.size(), axis + 1));
  shape[axis] = size;
  return attn::TensorType::get(type.getContext(), shape, type.getElementType());
}

/// The fixed number of columns, which is 1 below rank 4.
inline int64_t widthOf(attn::TensorType type) {
  return type.getRank() < 4 ? 1 : type.getDim(attn::kColumn).factor;
}

/// Of a tensor, or of a tensor map's.
inline int64_t widthOf(mlir::Value tensor) {
  if (auto map = tensor.getDefiningOp<tile::TensorMapOp>()) tensor = map.getTensor();
  return widthOf(typeOf(tensor));
}

} // namespace attnc
