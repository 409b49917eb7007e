// Verifiers of the ops that choose keys.
#include "dialect/tile/Verify.h"

using namespace mlir;

namespace attnc::tile {
namespace {

constexpr uint64_t kMostWarps = 16; // two or more that share a row take a named barrier

/// Whether it is rows in the workspace, which lie on multiples of 16 bytes.
bool isRowsOf(Value tensor, Type element) {
  auto buffer = tensor.getDefiningOp<BufferOp>();
  return buffer && buffer.getTimes() && !buffer.getTiled() && buffer.getType().getRank() == 2 &&
         buffer.getType().getElementType() == element;
}

LogicalResult verifyScores(Operation* op, Value scores) {
  if (isRowsOf(scores, Float32Type::get(op->getContext()))) return success();
  return op->emitOpError("needs its scores in a tile.buffer of f32, of rank 2 and with `times`");
}

LogicalResult verifyChosen(Operation* op, TypedValue<attn::TensorType> chosen) {
  if (isRowsOf(chosen, IntegerType::get(op->getContext(), 32)) &&
      chosen.getType().getDim(1).isStatic())
    return success();
  return op->emitOpError("needs its lists in a tile.buffer of i32, with `times` and a fixed width");
}

/// At stage 4, all of a role's warps must take part.
LogicalResult verifyTogether(Operation* op) {
  auto role = op->getParentOfType<RoleOp>();
  if (role ? !role.getSolo() : !op->getParentOfType<KernelOp>().getGrid()) return success();
  return op->emitOpError("needs a role that isn't solo");
}

LogicalResult verifyHistograms(Operation* op, Value area) {
  auto role = op->getParentOfType<RoleOp>();
  if (!role) return area ? op->emitOpError("takes a scratch area only in a role") : success();
  const uint64_t warps = role.getCount() * role.getWarps();
  auto scratch = area ? area.getDefiningOp<ScratchOp>() : nullptr;
  if (llvm::isPowerOf2_64(warps) && warps <= kMostWarps && scratch &&
      scratch.getBytes() >= warps * SelectOp::kHistogramBytes)
    return success();
  return op->emitOpError(
      "needs 1, 2, 4, 8 or 16 warps, and 1,024 bytes of a tile.scratch for each");
}

} // namespace

LogicalResult StoreScoresOp::verify() {
  const Matrix value = matrixOf(getValue());
  if (!value.elementType.isF32() || value.rows == 1 || value.columns > kPartialSums)
    return emitOpError("stores 1 or 4 columns of f32");
  return verifyScores(*this, getScores());
}

LogicalResult SelectOp::verify() {
  if (failed(verifyScores(*this, getScores())) || failed(verifyChosen(*this, getChosen())) ||
      (getSpare() && failed(verifyChosen(*this, getSpare()))) || failed(verifyTogether(*this)))
    return failure();
  if (getSpare() && (getSpare() == getChosen() || getSpare().getType() != getChosen().getType()))
    return emitOpError("sorts with a second buffer like that of its lists");
  return verifyHistograms(*this, getScratch());
}

LogicalResult StoreKthOp::verify() {
  if (failed(verifyScores(*this, getScores())) || failed(verifyTogether(*this))) return failure();
  const attn::TensorType target = getTarget().getType();
  if (!getTarget().getDefiningOp<BufferOp>() || target.getRank() != 3 ||
      !target.getElementType().isF32())
    return emitOpError("must store into a tile.buffer of f32, of rank 3");
  return verifyHistograms(*this, getScratch());
}

LogicalResult StoreSelectedOp::verify() {
  if (failed(verifyScores(*this, getScores())) || failed(verifyChosen(*this, getChosen())) ||
      failed(verifyTogether(*this)))
    return failure();
  const attn::TensorType target = getTarget().getType();
  if (!getTarget().getDefiningOp<BufferOp>() || target.getRank() != 4 ||
      target.getDim(attn::kColumn) != getChosen().getType().getDim(1) ||
      attn::isByte(target.getElementType()))
    return emitOpError("must store into a tile.buffer of rank 4 that is as wide as its lists");
  const Type i32 = getRow().getType();
  return attn::verifyScalarRegion(getBodyRegion(), "region",
                                  {Float32Type::get(getContext()), i32, i32, i32},
                                  attn::scalarTypeOf(target.getElementType()));
}

LogicalResult BarrierOp::verify() {
  auto role = (*this)->getParentOfType<RoleOp>();
  return role && !role.getSolo() ? success() : emitOpError("needs a role that isn't solo");
}

} // namespace attnc::tile
