// Verifiers of what matmuls on 8-bit operands need.
#include "dialect/tile/Verify.h"

using namespace mlir;

namespace attnc::tile {
namespace {

LogicalResult verifyOuter(Operation* op, ValueRange byRow, ValueRange place) {
  const Matrix sums = matrixOf(op->getOperand(0));
  const Matrix column{sums.rows, 1, sums.elementType};
  if (!sums.elementType.isF32() || sums.rows == 1 || sums.columns % 16 != 0 ||
      matrixOf(op->getResult(0)) != sums ||
      llvm::any_of(byRow, [&](Value factor) { return matrixOf(factor) != column; }))
    return op->emitOpError("takes and gives a matrix of f32, with factors for its rows");
  if (!op->getParentOfType<RoleOp>())
    return place.empty() ? success() : op->emitOpError("takes a scratch area only in a role");
  const int64_t bytes =
      SharedType::get(op->getContext(), sums.rows, sums.columns, Float16Type::get(op->getContext()))
          .getBytes();
  auto scratch = place.size() == 2 ? place[0].getDefiningOp<ScratchOp>() : nullptr;
  if (!scratch || !place[1].getType().isInteger(32) || sums.rows != 64 ||
      bytes > static_cast<int64_t>(scratch.getBytes()))
    return op->emitOpError() << "needs 64 rows, and a bank of a tile.scratch of " << bytes
                             << " bytes";
  return verifyInWarpgroup(op);
}

} // namespace

LogicalResult WidenOp::verify() {
  auto buffer = getTarget().getDefiningOp<BufferOp>();
  if (getSource().getDefiningOp<attn::DequantizeOp>() && buffer && !buffer.getTimes() &&
      buffer.getType() == getSource().getType())
    return success();
  return emitOpError("needs an attn.dequantize, and a buffer of its type");
}

LogicalResult TransposeOp::verify() {
  const attn::TensorType source = getSource().getType(), target = getTarget().getType();
  auto buffer = getTarget().getDefiningOp<BufferOp>();
  if (buffer && buffer.getTimes() && storageOf(getSource()) == getSource() &&
      isa<Float8E4M3FNType>(source.getElementType()) &&
      target.getElementType() == source.getElementType() && source.getRank() == 4 &&
      target.getRank() == 4 && target.getShape().take_front(2) == source.getShape().take_front(2) &&
      target.getDim(attn::kRow) == source.getDim(attn::kColumn) &&
      llvm::all_of(target.getShape().take_back(2),
                   [](attn::Dim dim) { return dim.isStatic() && dim.factor % 16 == 0; }))
    return success();
  return emitOpError("transposes e4m3 of rank 4 into a buffer of blocks, in multiples of 16");
}

LogicalResult PromoteOp::verify() {
  return verifyOuter(*this, {getWorth(), getGain(), getNewWorth()}, getPlace());
}

LogicalResult AddOuterOp::verify() { return verifyOuter(*this, getWorth(), getPlace()); }

} // namespace attnc::tile
