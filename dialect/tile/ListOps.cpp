// Verifiers of what serves gathered tensors, and work that only the device can list.
#include "dialect/tile/Verify.h"

using namespace mlir;

namespace attnc::tile {
namespace {

LogicalResult verifyOfBatch(Region& region, StringRef name) {
  const Type i32 = IntegerType::get(region.getContext(), 32);
  return attn::verifyScalarRegion(region, name, i32, i32);
}

template <typename Op> LogicalResult verifyClearing(Op op) {
  if (op.getPacked().empty()) return success();
  auto rowsOf = [](Value x) { return cast<attn::TensorType>(x.getType()).getDim(attn::kRow); };
  for (const Value packed : op.getPacked())
    if (const auto type = cast<attn::TensorType>(packed.getType());
        !packed.getDefiningOp<BufferOp>() || (type.getRank() != 3 && type.getRank() != 4) ||
        !type.getDim(attn::kBatch).isOne() || rowsOf(packed) != rowsOf(op.getPacked().front()) ||
        op.getFirstRow().empty() || op.getRowCount().empty())
      return op.emitOpError("clears buffers of rank 3 or 4, with one batch and equally many rows");
  return success(succeeded(verifyOfBatch(op.getFirstRow(), "first")) &&
                 succeeded(verifyOfBatch(op.getRowCount(), "count")));
}

template <typename Op> LogicalResult verifySplitting(Op op) {
  if (!isList(op.getItems()) || !isList(op.getMerges()) || op.getItems() == op.getMerges() ||
      op.getItems().getType().getDim(1).factor != kListColumns)
    return op.emitOpError("fills two buffers of four i32 a row");
  return success(succeeded(verifyOfBatch(op.getRowCount(), "rows")) &&
                 succeeded(verifyOfBatch(op.getBlockCount(), "blocks")) &&
                 succeeded(verifyOfBatch(op.getFinest(), "finest")));
}

} // namespace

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
  if (!isList(getList()) ||
      getList().getType().getDim(1).factor != kListColumns + std::ssize(getFacts()))
    return emitOpError("fills a buffer of four i32 a row, and a further one for each fact");
  for (Region& fact : getFacts())
    if (failed(verifyOfBatch(fact, "fact"))) return failure();
  return success(succeeded(verifyClearing(*this)) &&
                 succeeded(verifyOfBatch(getTileCount(), "tiles")) &&
                 succeeded(verifyOfBatch(getBlockCount(), "blocks")));
}

LogicalResult SplitOp::verify() { return verifySplitting(*this); }

LogicalResult PlanOp::verify() { return verifySplitting(*this); }

LogicalResult EntryOp::verify() {
  const bool isInRole = (*this)->getParentOfType<RoleOp>();
  if (isInRole ? getList().getDefiningOp<PlanOp>() != nullptr : isList(getList())) return success();
  return emitOpError("reads the list of a tile.split, and in a role that of a tile.plan");
}

LogicalResult SpillOp::verify() {
  if (getType().getElementType().isF32() && getType().getRows() > 1 &&
      getType().getColumns() % 16 == 0 && llvm::all_of(getResult().getUses(), [](OpOperand& use) {
        return isa<FoldOp>(use.getOwner()) && use.getOperandNumber() == 0;
      }))
    return success();
  return emitOpError("is a matrix of f32, which only a tile.fold can use");
}

LogicalResult FoldOp::verify() {
  const Matrix factors{getType().getRows(), 1, getType().getElementType()};
  if (!getOuter().getDefiningOp<SpillOp>() || matrixOf(getEarlier()) != factors)
    return emitOpError("needs a tile.spill, and two factors for each of its rows");
  return success();
}

LogicalResult MergeOp::verify() {
  const attn::TensorType outputs = getOutputs().getType(), logSums = getShifts().getType();
  if (!isList(getMerges()) || !getOutputs().getDefiningOp<BufferOp>() ||
      !getShifts().getDefiningOp<BufferOp>() || !getTotals().getDefiningOp<BufferOp>() ||
      outputs.getRank() != 4 || outputs.getShape().drop_back() != logSums.getShape() ||
      !outputs.getElementType().isF32() || !logSums.getElementType().isF32() ||
      !outputs.getDim(attn::kRow).isStatic() || !outputs.getDim(attn::kColumn).isStatic())
    return emitOpError("needs a list, and f32 buffers of outputs and LSEs with a fixed tile size");
  if (failed(verifyClearing(*this))) return failure();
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
