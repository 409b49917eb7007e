// Result types and verifiers of the ops that stage 4 adds.
#include "dialect/tile/Verify.h"

#include <mlir/Dialect/Utils/StaticValueUtils.h>

using namespace mlir;

namespace attnc::tile {
namespace {

constexpr uint64_t kSwizzleBytes = 1024; // the swizzle repeats after eight rows of a panel
constexpr uint64_t kWarpgroup = 4;

LogicalResult verifyHasBarriers(Operation* op, Value port) {
  return ringOf(port).getLockstep() ? op->emitOpError("can't use a lockstep ring") : success();
}

LogicalResult verifyFitsSlot(Operation* op, Value port, SharedType matrix) {
  const auto bytes = static_cast<int64_t>(ringOf(port).getBytes());
  if (matrix.getBytes() <= bytes) return success();
  return op->emitOpError() << "needs " << matrix.getBytes() << " bytes; a slot has " << bytes;
}

LogicalResult verifyBank(Operation* op, Value bank, uint64_t banks) {
  const int64_t index = getConstantIntValue(bank).value_or(0);
  if (index >= 0 && index < static_cast<int64_t>(banks)) return success();
  return op->emitOpError() << "uses bank " << index << " of " << banks;
}

/// TMA moves `rows` rows of `matrix` at a time.
LogicalResult verifyTensorMap(Operation* op, Value source, Matrix matrix, int64_t rows) {
  auto map = source.getDefiningOp<TensorMapOp>();
  if (!map || static_cast<int64_t>(map.getRows()) != rows)
    return op->emitOpError() << "needs a tile.tensor_map of " << rows << " rows";
  return verifyAccess(op, map.getTensor().getType(), matrix);
}

LogicalResult verifyHandOver(Operation* op, TypeRange tiles) {
  const Value port = op->getOperand(0);
  if (failed(verifyInWarpgroup(op)) || failed(verifyHasBarriers(op, port))) return failure();
  const bool inWords = llvm::all_of(tiles, [](Type type) {
    return matrixOf(type).rows == 64 && !attn::isByte(matrixOf(type).elementType) &&
           !matrixOf(type).elementType.isInteger(1) && !matrixOf(type).elementType.isInteger(64);
  });
  if (inWords && handedBytes(tiles) <= static_cast<int64_t>(ringOf(port).getBytes()))
    return success();
  return op->emitOpError("needs tiles of 64 rows of floats or i32, which fit a slot together");
}

LogicalResult verifyRow(Operation* op, TileType row, uint64_t index) {
  const Value port = op->getOperand(0);
  if (carriesAddends(port) &&
      (index > 1 || !row.getElementType().isF32() || row.getColumns() % 32 != 0 ||
       kAddendBytes * row.getColumns() > static_cast<int64_t>(ringOf(port).getBytes()) ||
       !llvm::all_of(op->getUsers(), llvm::IsaPred<MatmulAsyncOp>)))
    return op->emitOpError("is in a ring of addends, whose slots hold two rows of f32 at 16 bytes "
                           "a column, for matmuls alone");
  if (row.getRows() == 1 && row.getColumns() % 16 == 0 &&
      (row.getElementType().isF32() || row.getElementType().isInteger(32)) &&
      4 * (index + 1) * static_cast<uint64_t>(row.getColumns()) <= ringOf(port).getBytes())
    return success();
  return op->emitOpError("needs one row of f32 or i32, which lies inside a slot");
}

} // namespace

LogicalResult verifyInWarpgroup(Operation* op) {
  auto role = op->getParentOfType<RoleOp>();
  if (role && role.getWarps() == kWarpgroup && !role.getSolo()) return success();
  return op->emitOpError("needs a role of whole warpgroups (4 warps)");
}

int64_t handedBytes(TypeRange tiles) {
  int64_t bytes = 0;
  for (const Type type : tiles) {
    const Matrix tile = matrixOf(type); // four lanes have a copy of a single column
    bytes +=
        tile.rows * std::max(tile.columns, kPartialSums) * (attn::isHalf(tile.elementType) ? 2 : 4);
  }
  return bytes;
}

bool carriesAddends(Value port) {
  for (Operation* open : ringOf(port)->getUsers())
    for (Operation* user : open->getUsers())
      if (isa<RowOp>(user) && llvm::any_of(user->getUsers(), llvm::IsaPred<MatmulAsyncOp>))
        return true;
  return false;
}

LogicalResult verifyUsesPort(Operation* op) {
  auto open = op->getNumOperands() > 0 ? op->getOperand(0).getDefiningOp<OpenOp>() : nullptr;
  if (open && open.getRing().getDefiningOp<RingOp>()) return success();
  return op->emitOpError("needs a port straight from a tile.open of a tile.ring");
}

LogicalResult TensorMapOp::verify() {
  const attn::TensorType tensor = getTensor().getType();
  if (getPacked() && (storageOf(getTensor()) != getTensor() || tensor.getRank() != 4 ||
                      !tensor.getDim(attn::kBatch).isOne()))
    return emitOpError("is packed, so it needs a stored tensor of one batch");
  if (tensor.getRank() == 4 && attn::isMultipliable(tensor.getElementType()) &&
      tensor.getDim(attn::kColumn).isStatic() &&
      cast<attn::TensorType>(storageOf(getTensor()).getType()).getElementType() ==
          tensor.getElementType())
    return success();
  return emitOpError("needs an 8-bit or 16-bit tensor with rank 4 and a fixed width");
}

LogicalResult SeekOp::verify() {
  return attn::verifyScalarRegion(getBodyRegion(), "test", getBegin().getType(),
                                  IntegerType::get(getContext(), 1));
}

LogicalResult SeekOnOp::verify() {
  return attn::verifyScalarRegion(getBodyRegion(), "test", getEnd().getType(),
                                  IntegerType::get(getContext(), 1));
}

LogicalResult RoleOp::verify() {
  if (getBody()->getNumArguments() != 1 || !getBody()->getArgument(0).getType().isInteger(32))
    return emitOpError("needs its body to take one i32, the instance's number");
  if (getWarps() != 1 && getWarps() != kWarpgroup) return emitOpError("has 1 or 4 warps");
  if (getRegisters() && (*getRegisters() % 8 != 0 || getWarps() != kWarpgroup))
    return emitOpError("can trade registers only in eights, and as a warpgroup");
  return success();
}

LogicalResult RingOp::verify() {
  if (getBytes() % kSwizzleBytes != 0 || getOffset().value_or(0) % kSwizzleBytes != 0 ||
      getControlOffset().value_or(0) % 16 != 0)
    return emitOpError("needs slots aligned to 1024 bytes, and control words to 16");
  return success();
}

LogicalResult ScratchOp::verify() {
  if (getBytes() % kSwizzleBytes == 0 && getOffset().value_or(0) % kSwizzleBytes == 0)
    return success();
  return emitOpError("needs banks aligned to 1024 bytes");
}

LogicalResult OpenOp::verify() {
  auto ring = getRing().getDefiningOp<RingOp>();
  return ring ? verifyBank(*this, getBank(), ring.getBanks()) : emitOpError("needs a tile.ring");
}

LogicalResult AwaitOp::verify() {
  if ((getLeaving() == 0 && !getCovered()) || ringOf(getPort()).getLockstep()) return success();
  return emitOpError("can leave copies in flight, or be covered, only in a lockstep ring");
}

LogicalResult PostOp::verify() {
  if (getMessage().size() != 4) return emitOpError("sends four integers");
  return verifyHasBarriers(*this, getPort());
}

LogicalResult FetchOp::verify() { return verifyHasBarriers(*this, getPort()); }

LogicalResult PutOp::verify() { return verifyHandOver(*this, getTiles().getTypes()); }

LogicalResult GetOp::verify() { return verifyHandOver(*this, getResultTypes()); }

SharedType WriteOp::getMatrix() {
  const Matrix part = matrixOf(getTiles().front());
  return SharedType::get(getContext(), part.rows, part.columns * std::ssize(getTiles()),
                         part.elementType);
}

LogicalResult WriteOp::verify() {
  if (getTiles().empty() || !llvm::all_equal(getTiles().getTypes()) ||
      matrixOf(getTiles().front()).rows != 64 ||
      matrixOf(getTiles().front()).columns != kPanelColumns ||
      !attn::isHalf(matrixOf(getTiles().front()).elementType) || getTiles().size() > 4)
    return emitOpError("needs one to four 64x64 tiles of one 16-bit type");
  return success(succeeded(verifyInWarpgroup(*this)) &&
                 succeeded(verifyHasBarriers(*this, getPort())) &&
                 succeeded(verifyFitsSlot(*this, getPort(), getMatrix())));
}

LogicalResult WritePartOp::verify() {
  const Matrix part = matrixOf(getValue()), whole = matrixOf(getMatrix());
  if (!ringOf(getPort()).getLockstep() || !attn::isHalf(part.elementType) ||
      part.elementType != whole.elementType || part.rows % 16 != 0 || part.columns % 16 != 0)
    return emitOpError("needs a lockstep ring, and 16x16 squares of the matrix's 16-bit type");
  return verifyFitsSlot(*this, getPort(), getMatrix());
}

LogicalResult TabulateOp::verify() {
  if (failed(verifyRow(*this, getRow(), getIndex()))) return failure();
  return attn::verifyScalarRegion(getBodyRegion(), "region", getFirst().getType(),
                                  getRow().getElementType());
}

LogicalResult RowOp::verify() {
  if (getHalf() && !ringOf(getPort()).getLockstep())
    return emitOpError("reads half a row only from a lockstep ring");
  return verifyRow(*this, getType(), getHalf() ? 2 * getIndex() + 1 : getIndex());
}

LogicalResult ViewOp::verify() { return verifyFitsSlot(*this, getPort(), getType()); }

LogicalResult AcquireOp::verify() {
  auto copy = dyn_cast_if_present<CopyOp>((*this)->getNextNode());
  if (!getDeferred() || (copy && copy.getSlot() == getSlot() && copy.copiesRuns()))
    return success();
  return emitOpError("is deferred, so a copy of gathered runs into its slot must come next");
}

LogicalResult ReleaseOp::verify() {
  return getElect() ? verifyHasBarriers(*this, getPort()) : success();
}

LogicalResult FenceOp::verify() {
  auto role = (*this)->getParentOfType<RoleOp>();
  return role && role.getWarps() == kWarpgroup ? success()
                                               : emitOpError("needs a role of warpgroups");
}

LogicalResult CopyOp::verify() {
  Matrix matrix = matrixOf(getMatrix());
  if (failed(verifyFitsSlot(*this, getPort(), getMatrix()))) return failure();
  auto map = getSource().getDefiningOp<TensorMapOp>();
  const Value tensor = map ? map.getTensor() : getSource();
  if (!isa<attn::TensorType>(tensor.getType())) return emitOpError("needs a tile.tensor_map");
  if (failed(verifyRowBounds(*this, tensor, getBounds().size()))) return failure();
  const bool lockstep = ringOf(getPort()).getLockstep(), gathers = !getBounds().empty();
  if ((map ? lockstep : !lockstep && !gathers) ||
      (lockstep && (*this)->getParentOfType<RoleOp>().getSolo()))
    return emitOpError("copies a tensor into a lockstep ring, by all its warps, or a tensor map or "
                       "a gather into any other");
  if (getOnce() && !(lockstep && gathers))
    return emitOpError("has `once` only for a gather into a lockstep ring");
  if (getTransposed() &&
      (failed(verifyInWarpgroup(*this)) || failed(verifyTransposed(*this, getSource(), matrix))))
    return failure();
  if (getKeeps() != 0 && !copiesRuns()) return emitOpError("has `keeps` only for gathered runs");
  if (lockstep && gathers && matrix.elementType == codeOf(tensor))
    matrix.elementType = cast<attn::TensorType>(tensor.getType()).getElementType();
  if (!map) return verifyAccess(*this, cast<attn::TensorType>(tensor.getType()), matrix);
  const auto run = static_cast<int64_t>(map.getRows());
  auto role = (*this)->getParentOfType<RoleOp>();
  const int64_t each = matrix.rows / static_cast<int64_t>(role.getSolo() ? 1 : role.getWarps());
  if (gathers && (run % 8 != 0 || 32 % run != 0 || each % run != 0))
    return emitOpError("needs a tile.tensor_map of 8, 16 or 32 rows, which divide each warp's");
  return verifyTensorMap(*this, getSource(), matrix, gathers ? run : matrix.rows);
}

LogicalResult PrefetchRowsOp::verify() { return verifyRowBounds(*this, getSource(), 2); }

LogicalResult PrefetchOp::verify() {
  auto map = getSource().getDefiningOp<TensorMapOp>();
  return map ? verifyRowBounds(*this, map.getTensor(), 0) : emitOpError("needs a tile.tensor_map");
}

LogicalResult SplitFloatsOp::verify() {
  auto view = getInput().getDefiningOp<ViewOp>();
  if (view && view->hasOneUse() && ringOf(view.getPort()).getLockstep() &&
      getType().getElementType().isF32() && (*this)->getParentOfType<attn::GraphOp>().getProducts())
    return success();
  return emitOpError("must be the only user of a view of f32 in a lockstep ring, in a graph with "
                     "`products`");
}

LogicalResult ReadOp::inferReturnTypes(MLIRContext* context, std::optional<Location> at, Adaptor op,
                                       SmallVectorImpl<Type>& results) {
  const auto input = dyn_cast<SharedType>(op.getInput().getType());
  if (!input || !attn::isMultipliable(input.getElementType()))
    return emitOptionalError(at, "tile.read needs a shared matrix of 16-bit floats, e4m3 or i8");
  results.push_back(
      TileType::get(context, input.getRows(), input.getColumns(), input.getElementType()));
  return success();
}

LogicalResult StoreAsyncOp::verify() {
  const Matrix value = matrixOf(getValue());
  if (failed(verifyInWarpgroup(*this)) ||
      failed(verifyTensorMap(*this, getTarget(), value, kWarpRows)))
    return failure();
  const Value tensor = getTarget().getDefiningOp<TensorMapOp>().getTensor();
  if (!tensor.getDefiningOp<BufferOp>()) return emitOpError("must store into a tile.buffer");
  const int64_t width = cast<attn::TensorType>(tensor.getType()).getDim(attn::kColumn).factor;
  if (value.columns % kPanelColumns != 0 &&
      getConstantIntValue(getColumn()).value_or(0) + value.columns < width)
    return emitOpError("must store whole panels of 64 columns, or reach the last column");
  auto scratch = getScratch().getDefiningOp<ScratchOp>();
  const int64_t bytes =
      SharedType::get(getContext(), value.rows, value.columns, value.elementType).getBytes();
  if (value.rows != 64 || !attn::isHalf(value.elementType) || !scratch ||
      bytes > static_cast<int64_t>(scratch.getBytes()))
    return emitOpError() << "needs 64 rows, and a tile.scratch with banks of " << bytes << " bytes";
  return verifyBank(*this, getBank(), scratch.getBanks());
}

LogicalResult MatmulAsyncOp::verify() {
  if (getAddend() && matrixOf(getAddend()).rows == 1 &&
      (!getAddend().getDefiningOp<RowOp>() || !attn::isHalf(matrixOf(getA()).elementType)))
    return emitOpError("adds one row only straight from a tile.row, to 16-bit products");
  if (!getResult().hasOneUse())
    return emitOpError("must be used exactly once, by a wait or a further matmul");
  if (failed(verifyInWarpgroup(*this))) return failure();
  if (getTransposeA() &&
      (!isa<SharedType>(getA().getType()) || !attn::isHalf(matrixOf(getA()).elementType) ||
       matrixOf(getA()).rows != matrixOf(getA()).columns))
    return emitOpError("can transpose only a square `a` in shared memory");
  return verifyProduct(*this, getA(), getB(), getTransposeB(), getAddend());
}

LogicalResult WaitOp::inferReturnTypes(MLIRContext* context, std::optional<Location> at, Adaptor op,
                                       SmallVectorImpl<Type>& results) {
  const auto input = dyn_cast<PendingType>(op.getInput().getType());
  if (!input) return emitOptionalError(at, "tile.wait needs a pending product");
  results.push_back(
      TileType::get(context, input.getRows(), input.getColumns(), input.getElementType()));
  return success();
}

LogicalResult PingPongOp::verify() {
  auto role = (*this)->getParentOfType<RoleOp>();
  if (role.getCount() < 2) return emitOpError("needs a role of several instances");
  int64_t count = 0;
  role->getParentOp()->walk([&](PingPongOp) { ++count; });
  if (count > 1) return emitOpError("can be in a kernel only once");
  return verifyInWarpgroup(*this);
}

} // namespace attnc::tile
