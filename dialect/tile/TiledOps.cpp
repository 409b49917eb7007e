// Result types, verifiers and folders of the ops of stage 3.
#include "dialect/attn/ScalarOps.h"
#include "dialect/tile/Codes.h"
#include "dialect/tile/Verify.h"

#include <mlir/Dialect/Utils/StaticValueUtils.h>

using namespace mlir;

namespace attnc::tile {
namespace {

constexpr int64_t kMaxThreads = 1024, kRegisterFile = 65536;

LogicalResult inferRowReduction(std::optional<Location> at, Value input,
                                SmallVectorImpl<Type>& results) {
  const auto type = dyn_cast<TileType>(input.getType());
  if (!type || !type.getElementType().isF32() || type.getColumns() == 1 || type.getRows() == 1)
    return emitOptionalError(at, "a row reduction needs an f32 tile of several rows and columns");
  results.push_back(TileType::get(type.getContext(), type.getRows(), 1, type.getElementType()));
  return success();
}

/// Checks an op in a kernel against where it stands.
LogicalResult verifyPlace(KernelOp kernel, Operation* op) {
  if (!op->getDialect()) return op->emitOpError("can't be in a kernel");
  if (isa<arith::ArithDialect, math::MathDialect>(op->getDialect()))
    return attn::verifyScalarOp(op);
  if (isa<scf::ForOp, scf::IfOp, scf::WhileOp>(op)) {
    auto carried = [](Type type) { return attn::isScalar(type) || isa<TileType, SlotType>(type); };
    if (!llvm::all_of(op->getResultTypes(), carried) ||
        !llvm::all_of(op->getOperandTypes(), carried))
      return op->emitOpError("can carry only scalars, tiles and slots");
  } else if (!isa<TileDialect>(op->getDialect()) && !attn::scalarKindOf(op) &&
             !isa<scf::YieldOp, scf::ConditionOp, attn::DimOp, attn::LookupOp>(op)) {
    return op->emitOpError("can't be in a kernel");
  }
  if (!kernel.getGrid()) {
    if (isa<RoleOp, RingOp, ScratchOp, StartOp, CtaOp, NextWorkOp>(op))
      return op->emitOpError("needs a kernel with a grid");
    return success();
  }
  if (isa<ItemsOp, LoadOp>(op)) return op->emitOpError("can't be in a kernel with a grid");
  auto role = op->getParentOfType<RoleOp>();
  for (const Type type : op->getResultTypes()) {
    if (!isa<TileType, PendingType>(type)) continue;
    if (!role || role.getSolo()) return op->emitOpError("holds a tile outside a role's warps");
    const int64_t rows = matrixOf(type).rows, warps = static_cast<int64_t>(role.getWarps());
    if (rows != 1 && rows % (kWarpRows * warps) != 0)
      return op->emitOpError() << "has " << rows << " rows, which " << warps
                               << " warps can't share";
  }
  return success();
}

/// Whether it is a branch or a loop that no tile leaves, nor enters unless it is the same all over.
bool standsApart(Operation* branch) {
  if (!isa<scf::IfOp, scf::ForOp>(branch) || branch->getNumResults() > 0) return false;
  auto takesTile = [&](Operation* op) {
    return WalkResult(failure(llvm::any_of(op->getOperands(), [&](Value x) {
      return isa<TileType>(x.getType()) && !x.getDefiningOp<FillOp>() &&
             !branch->isAncestor(x.getParentRegion()->getParentOp());
    })));
  };
  return !branch->walk(takesTile).wasInterrupted();
}

/// Wide runs of columns are another layout, so nothing that they can meet may assume the usual one.
LogicalResult verifyColumnRuns(Operation* root) {
  bool wide = false, usual = false;
  const WalkResult walk = root->walk<WalkOrder::PreOrder>([&](Operation* op) {
    if (op != root && standsApart(op))
      return failed(verifyColumnRuns(op)) ? WalkResult::interrupt() : WalkResult::skip();
    auto iota = dyn_cast<IotaOp>(op);
    auto store = dyn_cast<StoreOp>(op);
    const int64_t columns = iota    ? iota.getType().getColumns()
                            : store ? matrixOf(store.getValue()).columns
                                    : 1;
    const bool isWide = iota ? iota.getWide() : store && store.getWide();
    wide |= isWide;
    usual |=
        (isWide ? columns % 32 != 0 : columns > 1) ||
        isa<MatmulOp, MatmulAsyncOp, KeepColumnsOp, SliceOp, ReadOp, StoreAsyncOp, CollectOp>(op);
    return WalkResult::advance();
  });
  if (!wide || !usual) return failure(walk.wasInterrupted());
  return root->emitOpError("mixes wide runs of columns, which need a multiple of 32, with others");
}

/// Once offsets are assigned, the areas lie apart and within the kernel's total.
LogicalResult verifySharedLayout(KernelOp kernel, uint64_t total) {
  SmallVector<std::pair<std::optional<uint64_t>, uint64_t>> areas;
  for (RingOp ring : kernel.getOps<RingOp>()) {
    areas.emplace_back(ring.getOffset(), ring.getBufferBytes());
    if (!ring.getLockstep()) areas.emplace_back(ring.getControlOffset(), ring.getControlBytes());
  }
  for (ScratchOp scratch : kernel.getOps<ScratchOp>())
    areas.emplace_back(scratch.getOffset(), scratch.getBytes() * scratch.getBanks());
  llvm::sort(areas);
  uint64_t end = 0;
  for (const auto& [offset, bytes] : areas) {
    if (!offset || *offset < end || *offset + bytes > total)
      return kernel.emitOpError("has areas of shared memory that overlap, lack an offset or pass "
                                "its total; delete its `shared` total to have them placed anew");
    end = *offset + bytes;
  }
  return success();
}

} // namespace

LogicalResult verifyInKernel(Operation* op) {
  return op->getParentOfType<KernelOp>() ? success() : op->emitOpError("must be in a tile.kernel");
}

LogicalResult verifyProduct(Operation* op, Value a, Value b, bool transposeB, Value addend) {
  const Matrix left = matrixOf(a), result = matrixOf(op->getResult(0));
  Matrix right = matrixOf(b);
  if (transposeB) std::swap(right.rows, right.columns);
  const auto code = dyn_cast<CodeType>(right.elementType);
  if (code && isa<MatmulOp>(op)) right.elementType = code.getNumber();
  auto read = a.getDefiningOp<ReadOp>();
  if (isa<TileType>(a.getType()) && (code && transposeB) != (read && read.getStrided()))
    return op->emitOpError("needs a strided tile.read beside transposed codes, and nowhere else");
  if (code && !isReadInStretches(code.getBits(), code.getGroup(), matrixOf(b).columns))
    return op->emitOpError(
        "needs each eighth of a row of codes to be whole pairs of bytes with one scale");
  const bool isFloat = left.elementType.isF32();
  if (!(attn::isMultipliable(left.elementType) || isFloat) ||
      left.elementType != right.elementType || !result.elementType.isF32())
    return op->emitOpError("multiplies matrices of one float type, or of i8, into f32");
  if (isFloat && (!isa<MatmulOp>(op) || !op->getParentOfType<attn::GraphOp>().getProducts() ||
                  (op->getParentOfType<RoleOp>() && isa<SharedType>(a.getType()) != transposeB)))
    return op->emitOpError("multiplies f32 only in a graph with `products`, and with `a` in shared "
                           "memory just where `b` is transposed");
  for (Value matrix : {a, b}) {
    while (auto slice = matrix.getDefiningOp<SliceOp>()) matrix = slice.getInput();
    if (isFloat && isa<SharedType>(matrix.getType()) && !matrix.getDefiningOp<SplitFloatsOp>())
      return op->emitOpError("reads f32 in shared memory only through a tile.split_floats");
  }
  if (attn::isByte(left.elementType) &&
      (!transposeB || left.columns % 32 != 0 || (addend && left.elementType.isInteger())))
    return op->emitOpError("multiplies 8-bit matrices along a multiple of 32 columns of both, and "
                           "integers with no addend");
  if (left.columns != right.rows || result.rows != left.rows || result.columns != right.columns)
    return op->emitOpError() << "can't multiply " << left.rows << 'x' << left.columns << " by "
                             << right.rows << 'x' << right.columns << " into " << result.rows << 'x'
                             << result.columns;
  const bool mayBeRow = isa<MatmulAsyncOp>(op) || !op->getParentOfType<RoleOp>();
  if (addend && matrixOf(addend) != result &&
      !(mayBeRow && matrixOf(addend) == Matrix{1, result.columns, result.elementType}))
    return op->emitOpError("needs an addend like its result");
  return success();
}

LogicalResult verifyAccess(Operation* op, attn::TensorType tensor, Matrix matrix) {
  if (tensor.getRank() != 4 || !tensor.getDim(attn::kColumn).isStatic() ||
      tensor.getElementType() != matrix.elementType ||
      !(attn::isMultipliable(matrix.elementType) || matrix.elementType.isF32()) ||
      matrix.rows == 1 || matrix.columns % 16 != 0)
    return op->emitOpError("needs a float matrix, and a tensor of its type with rank 4 and a fixed "
                           "width");
  return success();
}

int64_t KernelOp::getThreads() {
  uint64_t warps = 0;
  for (RoleOp role : getOps<RoleOp>()) warps += role.getCount() * role.getWarps();
  return static_cast<int64_t>(32 * warps);
}

LogicalResult KernelOp::verifyRegions() {
  const WalkResult walk =
      getBodyRegion().walk([&](Operation* op) { return WalkResult(verifyPlace(*this, op)); });
  if (walk.wasInterrupted()) return failure();
  if (failed(verifyColumnRuns(*this))) return failure();
  if (!getGrid()) return success();
  if (const std::optional<uint64_t> total = getSharedBytes())
    if (failed(verifySharedLayout(*this, *total))) return failure();

  if (getThreads() == 0 || getThreads() > kMaxThreads)
    return emitOpError() << "has roles with " << getThreads() << " threads; a CTA has 32 to "
                         << kMaxThreads;
  bool started = false, needsStart = false, inRoles = false;
  int64_t registers = 0, budgeted = 0, threads = 0;
  for (Operation& op : *getBody()) {
    auto role = dyn_cast<RoleOp>(op);
    if (inRoles && !role) return op.emitOpError("must come before the kernel's roles");
    if (auto ring = dyn_cast<RingOp>(op)) {
      if (started) return ring.emitOpError("must come before tile.start");
      needsStart |= !ring.getLockstep();
      if (ring.getLockstep() && !llvm::hasSingleElement(getOps<RoleOp>()))
        return ring.emitOpError("is in lockstep, so its kernel can have only one role");
    }
    started |= isa<StartOp>(op);
    if (!role) continue;
    inRoles = true;
    const auto warps = static_cast<int64_t>(role.getWarps());
    if (threads % (32 * warps) != 0)
      return role.emitOpError("must start at a multiple of its warp count");
    const int64_t own = 32 * warps * static_cast<int64_t>(role.getCount());
    threads += own;
    budgeted += role.getRegisters() ? own : 0;
    registers += own * static_cast<int64_t>(role.getRegisters().value_or(0));
  }
  if (needsStart && !started) return emitOpError("needs a tile.start after its rings");
  if (budgeted != 0 && budgeted != threads)
    return emitOpError("needs a register budget for every role, or for none");
  // Roles trade the registers that the CTA was launched with, in eights.
  const int64_t launched = kRegisterFile / static_cast<int64_t>(getResident()) / threads / 8 * 8;
  if (registers > launched * threads)
    return emitOpError() << "has roles that take " << registers << " registers; a CTA of "
                         << threads << " threads has " << launched * threads;
  return success();
}

Type lookedUpTypeOf(attn::TensorType table) {
  const Type element = table.getElementType();
  if (element.isInteger(1)) return Float16Type::get(table.getContext());
  return element.isF32() || attn::isHalf(element) ? element : Type();
}

LogicalResult LookupOp::verify() {
  const attn::TensorType table = getTable().getType();
  const auto rank = static_cast<uint64_t>(table.getRank());
  if (getRaw() && !llvm::all_of((*this)->getUsers(), llvm::IsaPred<ArrangeOp>))
    return emitOpError("is raw, so only a tile.arrange may use it");
  if (getIndices().size() == rank && getRowAxis() < rank && getColumnAxis() < rank &&
      getRowAxis() != getColumnAxis() && getType().getElementType() == lookedUpTypeOf(table) &&
      getType().getRows() > 1 && getType().getColumns() > kPartialSums)
    return success();
  return emitOpError("reads a whole matrix along two axes of floats or booleans, with an index for "
                     "each axis");
}

LogicalResult ArrangeOp::verify() {
  auto lookup = getInput().getDefiningOp<LookupOp>();
  return lookup && lookup.getRaw() ? success() : emitOpError("needs a raw tile.lookup");
}

LogicalResult SummaryOp::verify() {
  const attn::TensorType table = getTable().getType();
  if (isa<BlockArgument>(getTable()) && !attn::isByte(table.getElementType()) &&
      static_cast<int64_t>(getCell().size()) == table.getRank() &&
      llvm::all_of(getCell(), [](int64_t size) { return size >= 1 && size <= 1024; }))
    return success();
  return emitOpError(
      "needs an input of integers or floats, and a cell size of 1 to 1024 for each axis");
}

LogicalResult RangeOp::verify() {
  auto summary = getSummary().getDefiningOp<SummaryOp>();
  const attn::TensorType table = summary ? summary.getTable().getType() : nullptr;
  if (table && static_cast<int64_t>(getFirst().size()) == table.getRank() &&
      getLast().size() == getFirst().size() &&
      getLow().getType() == attn::scalarTypeOf(table.getElementType()) &&
      getHigh().getType() == attn::scalarTypeOf(table.getElementType()))
    return success();
  return emitOpError("needs a tile.summary, indices for each axis, and the table's type");
}

LogicalResult LeastOp::verify() {
  return attn::verifyScalarRegion(getBodyRegion(), "region", getBegin().getType(), getType());
}

LogicalResult ItemsOp::verify() {
  if (getListed() && !isList(getListed())) return emitOpError("needs a list of i32");
  if (getBody()->getNumArguments() == 4 &&
      llvm::all_of(getBody()->getArgumentTypes(), [](Type type) { return type.isInteger(32); }))
    return success();
  return emitOpError("needs its body to take a batch, a head and two rows, all i32");
}

LogicalResult verifyTransposed(Operation* op, Value source, Matrix matrix) {
  auto gather = source.getDefiningOp<attn::GatherOp>();
  if (gather && isa<Float8E4M3FNType>(matrix.elementType) && matrix.columns % 32 == 0 &&
      matrix.columns <= 128 && gather.getType().getRank() == 4 &&
      matrix.rows == gather.getType().getDim(attn::kColumn).factor)
    return success();
  return op->emitOpError("transposes 32, 64, 96 or 128 whole rows of a gather of e4m3");
}

LogicalResult LoadOp::verify() {
  if (getTransposed() && failed(verifyTransposed(*this, getSource(), matrixOf(getType()))))
    return failure();
  if (failed(verifyRowBounds(*this, getSource(), getBounds().size()))) return failure();
  return verifyAccess(*this, getSource().getType(), matrixOf(getType()));
}

static bool canTakeItsWay(StoreOp op) {
  const attn::TensorType target = op.getTarget().getType();
  if (!op.getTarget().getDefiningOp<attn::GatherOp>() || target.getRank() == 3) return !op.getWay();
  const bool isBuffer = !isa<BlockArgument>(storageOf(op.getTarget()));
  const bool isByte = attn::isByte(target.getElementType());
  if (!op.getWay()) return !op->getParentOfType<RoleOp>() || (isBuffer && !isByte);
  if (op.getWay() == StoreWay::Codes) return isBuffer && isByte && op.getWide();
  return op.getWay() == StoreWay::Elements ||
         (isBuffer && attn::isHalf(target.getElementType()) && !op.getWide() &&
          matrixOf(op.getValue()).columns % 32 == 0);
}

LogicalResult StoreOp::verify() {
  auto gather = getTarget().getDefiningOp<attn::GatherOp>();
  const Value storage = gather ? gather.getSource() : getTarget();
  if (!storage.getDefiningOp<BufferOp>() && !(gather && isa<BlockArgument>(storage)))
    return emitOpError("must store into a tile.buffer");
  if (!canTakeItsWay(*this)) return emitOpError("needs a `by` that suits its tile and its target");
  const Matrix value = matrixOf(getValue());
  attn::TensorType target = getTarget().getType();
  if (attn::isByte(target.getElementType()))
    target = target.withElementType(Float32Type::get(getContext()));
  if (target.getRank() != 3) return verifyAccess(*this, target, value);
  if (value.columns == 1 && value.rows != 1 && value.elementType.isF32() &&
      target.getElementType().isF32())
    return success();
  return emitOpError("stores one column of f32 into a tensor of rank 3");
}

LogicalResult FillOp::verify() {
  return getType().getElementType().isF32() ? success() : emitOpError("gives an f32 tile");
}

LogicalResult IotaOp::verify() {
  const Matrix result = matrixOf(getType());
  if (result.elementType.isInteger(32) && (result.rows == 1) != (result.columns == 1))
    return success();
  return emitOpError("gives one row or one column of i32");
}

LogicalResult MapOp::verify() {
  const Type f32 = Float32Type::get(getContext());
  const Matrix result = matrixOf(getResult());
  int64_t rows = 1, columns = 1;
  SmallVector<Type> elements;
  for (const Value value : getInputs()) {
    const Matrix input = matrixOf(value);
    if ((input.rows != 1 && input.rows != result.rows) ||
        (input.columns != 1 && input.columns != result.columns))
      return emitOpError("has an input that doesn't broadcast to its result");
    rows = std::max(rows, input.rows);
    columns = std::max(columns, input.columns);
    if (attn::isByte(input.elementType)) return emitOpError("can't read an 8-bit tile");
    elements.push_back(attn::scalarTypeOf(input.elementType));
  }
  if (result.elementType.isInteger(8)) return emitOpError("can't give an i8 tile");
  if (getInputs().empty() || rows != result.rows || columns != result.columns)
    return emitOpError("must give the shape to which its inputs broadcast");
  if (getAddend() || getSums()) {
    const Matrix sums{rows, kPartialSums, f32};
    if (!getAddend() || !getSums() || matrixOf(getAddend()) != sums ||
        matrixOf(getSums()) != sums || rows == 1 || columns % 16 != 0 ||
        attn::scalarTypeOf(result.elementType) != f32)
      return emitOpError("sums a float matrix into four columns of f32");
  }
  return attn::verifyScalarRegion(getBodyRegion(), "region", elements,
                                  attn::scalarTypeOf(result.elementType));
}

LogicalResult RowMaxOp::inferReturnTypes(MLIRContext*, std::optional<Location> at, Adaptor op,
                                         SmallVectorImpl<Type>& results) {
  return inferRowReduction(at, op.getInput(), results);
}

LogicalResult RowSumOp::inferReturnTypes(MLIRContext*, std::optional<Location> at, Adaptor op,
                                         SmallVectorImpl<Type>& results) {
  return inferRowReduction(at, op.getInput(), results);
}

static LogicalResult verifyFlags(Operation* op) {
  return matrixOf(op->getOperand(0)).elementType.isInteger(1) ? success()
                                                              : op->emitOpError("needs i1");
}

LogicalResult AnyOp::verify() { return verifyFlags(*this); }

LogicalResult MostOp::verify() { return verifyFlags(*this); }

LogicalResult KeepColumnsOp::verify() {
  const Matrix input = matrixOf(getInput());
  if (!input.elementType.isF32() || input.rows == 1 || input.columns % 16 != 0)
    return emitOpError("needs an f32 matrix");
  const Matrix bounds{input.rows, 1, IntegerType::get(getContext(), 32)};
  for (const Value bound : {Value(getBegin()), Value(getEnd())})
    if (bound && matrixOf(bound) != bounds) return emitOpError("needs one i32 bound for each row");
  return success();
}

LogicalResult SliceOp::verify() {
  const Matrix input = matrixOf(getInput()), result = matrixOf(getType());
  const bool shared = isa<SharedType>(getType());
  if (shared != isa<SharedType>(getInput().getType()) || input.elementType != result.elementType ||
      (result.columns % 16 != 0 && result.columns != input.columns))
    return emitOpError("must give a matrix of the kind that it takes");
  const std::optional<int64_t> row = getConstantIntValue(getRow());
  const std::optional<int64_t> column = getConstantIntValue(getColumn());
  if (!shared && (!row || !column)) return emitOpError("needs constant offsets in registers");
  if (!shared && (*this)->getParentOfType<RoleOp>() && result.rows != input.rows)
    return emitOpError("can't cut rows that warps share");
  auto fits = [](int64_t offset, int64_t step, int64_t size, int64_t whole) {
    return offset >= 0 && offset % step == 0 && offset + size <= whole;
  };
  const int64_t panel = shared ? cast<SharedType>(getType()).getPanelColumns() : 16;
  const bool inPanel = shared && result.columns <= kPanelColumns;
  if (!fits(row.value_or(0), 16, result.rows, input.rows) ||
      (!shared && attn::isByte(input.elementType) && (*this)->getParentOfType<RoleOp>()) ||
      !fits(column.value_or(0), inPanel ? kPanelColumns : panel, result.columns, input.columns))
    return emitOpError("is misaligned, or reaches outside its input");
  return success();
}

OpFoldResult SliceOp::fold(FoldAdaptor) {
  return getType() == getInput().getType() ? getInput() : Value();
}

LogicalResult MatmulOp::verify() {
  if (auto role = (*this)->getParentOfType<RoleOp>())
    if (role.getWarps() != 1 || !isa<SharedType>(getB().getType()) ||
        isa<Float8E4M3FNType>(matrixOf(getA()).elementType))
      return emitOpError("needs a role of single warps, `b` in shared memory, and no e4m3 `a`");
  if (getMirrored() && !(getTransposeB() && matrixOf(getA()).elementType.isF32()))
    return emitOpError("can be mirrored only with f32 operands and `transpose_b`");
  return verifyProduct(*this, getA(), getB(), getTransposeB(), getAddend());
}

} // namespace attnc::tile
