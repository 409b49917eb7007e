// Verifiers of what serves gathered tensors, and work that only the device can list.
#include "dialect/tile/Verify.h"

using namespace mlir;

namespace attnc::tile {

LogicalResult verifyRowBounds(Operation* op, Value tensor, size_t given) {
  auto gather = tensor.getDefiningOp<attn::GatherOp>();
  if (given != (gather ? 2U : 0U))
    return op->emitOpError("needs bounds on the rows of a gathered tensor, and of no other");
  if (tensor.getDefiningOp<attn::DequantizeOp>())
    return op->emitOpError("can read a dequantized tensor only through a gather");
  if (gather && gather.getSource().getDefiningOp<attn::GatherOp>())
    return op->emitOpError("can't go through a gather of a gather");
  return success();
}

bool isList(Value tensor) {
  const auto type = cast<attn::TensorType>(tensor.getType());
  return tensor.getDefiningOp<BufferOp>() && type.getRank() == 2 && type.getDim(1).isStatic() &&
         type.getDim(1).factor >= kListColumns && type.getElementType().isInteger(32);
}

LogicalResult BufferOp::verify() {
  if (getTiled()) return verifyTiledBuffer(*this);
  if (!getTimes()) return success();
  for (Operation* user : getResult().getUsers()) {
    if (isa<attn::ReturnOp>(user))
      return emitOpError("is an output, so its type must give its sizes");
    if (!isa_and_present<TileDialect>(user->getDialect()) &&
        !isa<attn::LookupOp, attn::GatherOp>(user))
      return emitOpError("isn't the size of its type, so only kernels, look-ups and gathers can "
                         "use it");
  }
  return success();
}

LogicalResult SchedulerOp::verify() {
  if (!isList(getTiles()) || !isList(getSplits()) || getTiles() == getSplits())
    return emitOpError("fills two buffers of four i32 a row");
  const Type i32 = getTarget().getType();
  if (getSplits().getType().getDim(1).factor != kListColumns + std::ssize(getFacts()) ||
      getTiles().getType().getDim(1).factor != kListColumns ||
      (getMost() > 1 && !getFacts().empty()))
    return emitOpError("needs a further column of `splits` for each fact, which takes `most` 1");
  for (Region& fact : getFacts())
    if (failed(attn::verifyScalarRegion(fact, "fact", i32, i32))) return failure();
  auto rowsOf = [](Value x) { return cast<attn::TensorType>(x.getType()).getDim(attn::kRow); };
  for (const Value packed : getPacked())
    if (const auto type = cast<attn::TensorType>(packed.getType());
        !packed.getDefiningOp<BufferOp>() || (type.getRank() != 3 && type.getRank() != 4) ||
        !type.getDim(attn::kBatch).isOne() || rowsOf(packed) != rowsOf(getPacked().front()) ||
        getFirstRow().empty() || getRowCount().empty())
      return emitOpError("clears buffers of rank 3 or 4, with one batch and equally many rows");
  if (!getPacked().empty() && (failed(attn::verifyScalarRegion(getFirstRow(), "first", i32, i32)) ||
                               failed(attn::verifyScalarRegion(getRowCount(), "count", i32, i32))))
    return failure();
  return success(succeeded(attn::verifyScalarRegion(getTileCount(), "tiles", i32, i32)) &&
                 succeeded(attn::verifyScalarRegion(getBlockCount(), "blocks", i32, i32)));
}

LogicalResult MergeOp::verify() {
  const attn::TensorType outputs = getOutputs().getType(), logSums = getShifts().getType();
  if (!isList(getTiles()) || !getOutputs().getDefiningOp<BufferOp>() ||
      !getShifts().getDefiningOp<BufferOp>() || !getTotals().getDefiningOp<BufferOp>() ||
      outputs.getRank() != 4 || outputs.getShape().drop_back() != logSums.getShape() ||
      !outputs.getElementType().isF32() || !logSums.getElementType().isF32() ||
      !outputs.getDim(attn::kRow).isStatic() || !outputs.getDim(attn::kColumn).isStatic())
    return emitOpError("needs a list, and f32 buffers of outputs and LSEs with a fixed tile size");
  for (const Value target : getTargets()) {
    auto gather = target.getDefiningOp<attn::GatherOp>();
    if (!gather || !gather.getSource().getDefiningOp<BufferOp>() ||
        (gather.getType().getRank() == 4
             ? gather.getType().getDim(attn::kColumn) != outputs.getDim(attn::kColumn)
             : !gather.getType().getElementType().isF32()))
      return emitOpError("stores through gathers of buffers: of its width, or of f32 and rank 3");
  }
  const Type f32 = outputs.getElementType(), i32 = getRows().getType();
  return attn::verifyScalarRegion(getEpilogue(), "epilogue", {f32, f32, f32, i32, i32, i32, i32},
                                  f32);
}

} // namespace attnc::tile
