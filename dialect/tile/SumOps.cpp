// Verifiers of the sums that many work items add to.
#include "dialect/tile/Verify.h"

using namespace mlir;

namespace attnc::tile {
namespace {

LogicalResult verifyTiled(Operation* op, Value sums, int64_t rows, int64_t columns) {
  auto buffer = sums.getDefiningOp<BufferOp>();
  if (!buffer || !buffer.getTiled()) return op->emitOpError("needs a tiled buffer");
  const bool isWider = columns >= buffer.getType().getDim(attn::kColumn).factor + 16;
  if (rows % 16 != 0 || columns % 16 != 0 || (isWider && !isa<AddProductOp>(op)) ||
      (isa<CollectOp>(op) && rows > 64))
    return op->emitOpError("needs 16x16 squares, which lie within the buffer's");
  return success();
}

bool holdsLargest(Value tensor) {
  const auto type = cast<attn::TensorType>(tensor.getType());
  return tensor.getDefiningOp<BufferOp>() && type.getElementType().isInteger(32) &&
         type.getRank() == 1 && type.getDim(0).isOne();
}

/// Whether `sums` are floats, or integers that come with their `largest`.
bool holdsSums(Value sums, Value largest) {
  auto buffer = sums.getDefiningOp<BufferOp>();
  if (!buffer || llvm::any_of(sums.getUsers(), llvm::IsaPred<attn::ReturnOp>)) return false;
  const Type element = buffer.getType().getElementType();
  return largest ? element.isInteger(64) && holdsLargest(largest) : element.isF32();
}

LogicalResult verifyRounding(Operation* op, Value exact, Value rounded, Value residue) {
  const Matrix whole = matrixOf(exact);
  auto isAlike = [&](Value x) {
    return matrixOf(x).rows == whole.rows && matrixOf(x).columns == whole.columns;
  };
  if (whole.elementType.isF32() && attn::isHalf(matrixOf(rounded).elementType) &&
      matrixOf(residue).elementType.isBF16() && isAlike(rounded) && isAlike(residue))
    return success();
  return op->emitOpError(
      "needs tiles of one shape: of f32, rounded to 16 bits, and a bf16 residue");
}

} // namespace

LogicalResult verifyTiledBuffer(BufferOp buffer) {
  const attn::TensorType type = buffer.getType();
  if (type.getRank() == 4 && type.getElementType().isF32() &&
      type.getDim(attn::kColumn).isStatic() && !buffer.getTimes() &&
      llvm::all_of(buffer->getUsers(),
                   llvm::IsaPred<ClearOp, ClearRowsOp, AddProductOp, AddOp, CollectOp>))
    return success();
  return buffer.emitOpError("is tiled, so it holds f32 of rank 4 and a fixed width, which are only "
                            "cleared, added to and collected");
}

LogicalResult ClearOp::verify() {
  return getBuffer().getDefiningOp<BufferOp>() ? success() : emitOpError("needs a tile.buffer");
}

LogicalResult ClearRowsOp::verify() { return verifyTiled(*this, getSums(), 64, 16); }

LogicalResult AddProductOp::verify() {
  const Matrix a = matrixOf(getA()), b = matrixOf(getB());
  if (!attn::isHalf(a.elementType) || a.elementType != b.elementType || a.rows != b.rows)
    return emitOpError("multiplies matrices of one 16-bit type and one height");
  auto isInLockstep = [](Value matrix) {
    auto view = matrix.getDefiningOp<ViewOp>();
    return view && ringOf(view.getPort()).getLockstep();
  };
  if ((*this)->getParentOfType<KernelOp>().getGrid() &&
      !(isInLockstep(getA()) && isInLockstep(getB())))
    return emitOpError("needs whole slots of lockstep rings in a kernel with a grid");
  return verifyTiled(*this, getSums(), a.columns, b.columns);
}

LogicalResult AddOp::verify() {
  const Matrix value = matrixOf(getValue());
  if (!value.elementType.isF32() || value.rows != 64 || value.columns > kPanelColumns)
    return emitOpError("adds 64 rows and at most 64 columns of f32");
  return success(succeeded(verifyInWarpgroup(*this)) &&
                 succeeded(verifyTiled(*this, getSums(), value.rows, value.columns)));
}

LogicalResult CollectOp::verify() {
  if (!getType().getElementType().isF32()) return emitOpError("gives an f32 tile");
  return verifyTiled(*this, getSums(), getType().getRows(), getType().getColumns());
}

LogicalResult ResidueOp::verify() {
  return verifyRounding(*this, getExact(), getRounded(), getResult());
}

LogicalResult RestoreOp::verify() {
  return verifyRounding(*this, getResult(), getRounded(), getResidue());
}

LogicalResult AtomicAddOp::verify() {
  const Matrix values = matrixOf(getValues()), places = matrixOf(getPlaces());
  if (!values.elementType.isF32() || values.rows == 1 || values.columns == kPartialSums ||
      !places.elementType.isInteger(64) ||
      (places.columns != values.columns && (places.columns != 1 || places.rows == 1)) ||
      (places.rows != 1 && places.rows != values.rows))
    return emitOpError("needs a tile of f32, and i64 places for its elements, columns or rows");
  if (holdsSums(getSums(), getLargest()) || (!getLargest() && holdsLargest(getSums())))
    return success();
  return emitOpError("adds to a buffer of f32, to one i32, or under that to a buffer of i64");
}

LogicalResult ConvertOp::verify() {
  const attn::TensorType target = getTarget().getType();
  auto buffer = getTarget().getDefiningOp<BufferOp>();
  if (holdsSums(getSums(), getLargest()) && buffer && !buffer.getTimes() &&
      getTarget() != getSums() && target.getShape() == getSums().getType().getShape() &&
      (attn::isHalf(target.getElementType()) || target.getElementType().isF32()))
    return success();
  return emitOpError("rounds what was added up into a buffer of floats of the same sizes");
}

} // namespace attnc::tile
