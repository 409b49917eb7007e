// The dialect's registration and generated code, and its types.
#include "dialect/tile/Tile.h"

#include <llvm/ADT/TypeSwitch.h>
#include <mlir/IR/DialectImplementation.h>

using namespace mlir;
// NOLINTBEGIN(misc-unused-using-decls): the generated parsers and printers call these
using attnc::attn::parseBodies;
using attnc::attn::parseBody;
using attnc::attn::parseTensorTypes;
using attnc::attn::printBodies;
using attnc::attn::printBody;
using attnc::attn::printTensorTypes;
// NOLINTEND(misc-unused-using-decls)

namespace {

ParseResult parseTensor(OpAsmParser& parser, Type& type) {
  type = attnc::attn::TensorType::parse(parser);
  return success(static_cast<bool>(type));
}

void printTensor(OpAsmPrinter& printer, Operation*, Type type) {
  cast<attnc::attn::TensorType>(type).print(printer);
}

} // namespace

namespace {

ParseResult parseMatrix(AsmParser& parser, int64_t& rows, int64_t& columns, Type& elementType) {
  const SMLoc location = parser.getCurrentLocation();
  SmallVector<int64_t> sizes;
  if (parser.parseDimensionList(sizes, /*allowDynamic=*/false) || parser.parseType(elementType))
    return failure();
  if (sizes.size() != 2) return parser.emitError(location, "expected rows and columns");
  rows = sizes[0];
  columns = sizes[1];
  return success();
}

void printMatrix(AsmPrinter& printer, int64_t rows, int64_t columns, Type elementType) {
  printer << rows << 'x' << columns << 'x' << elementType;
}

bool isMatrixSize(int64_t size) { return size >= 16 && size <= 1024 && size % 16 == 0; }

} // namespace

#include "dialect/tile/TileDialect.cpp.inc"
#include "dialect/tile/TileEnums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "dialect/tile/TileAttributes.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "dialect/tile/TileTypes.cpp.inc"
#define GET_OP_CLASSES
#include "dialect/tile/TileOps.cpp.inc"

namespace attnc::tile {

void TileDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialect/tile/TileAttributes.cpp.inc"
      >();
  addTypes<
#define GET_TYPEDEF_LIST
#include "dialect/tile/TileTypes.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "dialect/tile/TileOps.cpp.inc"
      >();
}

void registerDialects(DialectRegistry& registry) {
  registry.insert<attn::AttnDialect, TileDialect, arith::ArithDialect, math::MathDialect,
                  scf::SCFDialect>();
}

LogicalResult TileType::verify(function_ref<InFlightDiagnostic()> emitError, int64_t rows,
                               int64_t columns, Type elementType) {
  const bool narrow = columns == 1 || columns == kPartialSums;
  if ((rows != 1 && !isMatrixSize(rows)) || (!narrow && !isMatrixSize(columns)))
    return emitError() << "a tile has 1 row and 1 or 4 columns, or multiples of 16 up to 1024";
  if (attn::isMultipliable(elementType))
    return narrow || rows == 1 ? emitError() << "an 8-bit or 16-bit tile must be a whole matrix"
                               : success();
  if (elementType.isF32() || elementType.isSignlessInteger(1) ||
      elementType.isSignlessInteger(32) || elementType.isSignlessInteger(64))
    return success();
  return emitError() << "a tile holds f8E4M3FN, f16, bf16, f32, i1, i8, i32 or i64";
}

LogicalResult SharedType::verify(function_ref<InFlightDiagnostic()> emitError, int64_t rows,
                                 int64_t columns, Type elementType) {
  if (isMatrixSize(rows) && isMatrixSize(columns) &&
      (attn::isMultipliable(elementType) || isa<Float32Type, CodeType>(elementType)))
    return success();
  return emitError() << "a shared matrix has floats or codes, in multiples of 16 up to 1024";
}

int64_t SharedType::getBytes() const {
  if (const auto code = dyn_cast<CodeType>(getElementType()))
    return llvm::divideCeilSigned(getRows() * code.getRowBytes(), 1024) * 1024;
  return getRows() * llvm::divideCeilSigned(getColumns(), getPanelColumns()) * 128;
}

LogicalResult CodeType::verify(function_ref<InFlightDiagnostic()> emitError, Type number,
                               Type stored, int64_t bits, int64_t width, int64_t group,
                               Type scale) {
  if (attn::isHalf(number) && attn::isByte(stored) && (bits == 4 || bits == 6 || bits == 8) &&
      isMatrixSize(width) && (group == 0 || (isMatrixSize(group) && width % group == 0)) &&
      (attn::isHalf(scale) || scale.isF32() || scale.isUnsignedInteger(8)))
    return success();
  return emitError() << "a code is one that attn.dequantize can read";
}

int64_t CodeType::getRowBytes() const {
  const int64_t scales = getGroup() == 0 ? 0 : getWidth() / getGroup();
  const int64_t bits = getWidth() * getBits() + scales * getScale().getIntOrFloatBitWidth();
  return (llvm::divideCeilSigned(bits, 128) | 1) * 16;
}

LogicalResult PendingType::verify(function_ref<InFlightDiagnostic()> emitError, int64_t rows,
                                  int64_t columns, Type elementType) {
  if (rows == 64 && isMatrixSize(columns) && columns <= 256 && elementType.isF32())
    return success();
  return emitError() << "a pending product has 64 rows of f32, and a multiple of 16 columns up "
                        "to 256";
}

CodeType codeOf(Value tensor) {
  while (auto gather = tensor.getDefiningOp<attn::GatherOp>()) tensor = gather.getSource();
  auto op = tensor.getDefiningOp<attn::DequantizeOp>();
  if (!op) return {};
  const attn::TensorType scales = op.getScales() ? op.getScales().getType() : nullptr;
  const int64_t width = op.getType().getDim(attn::kColumn).factor -
                        (op.getTail() ? op.getTail().getType().getDim(attn::kColumn).factor : 0);
  return CodeType::get(op.getContext(), op.getTo(), op.getCodes().getType().getElementType(),
                       op.getBits().value_or(8), width,
                       scales ? width / scales.getDim(attn::kColumn).factor : 0,
                       scales ? scales.getElementType() : Float32Type::get(op.getContext()));
}

bool canStayCodes(Value tensor) {
  const CodeType code = codeOf(tensor);
  return isa<FloatType>(code.getScale()) &&
         std::cmp_equal(code.getWidth(),
                        cast<attn::TensorType>(tensor.getType()).getDim(attn::kColumn).factor);
}

Value storageOf(Value tensor) {
  while (isa_and_present<TensorMapOp, attn::GatherOp, attn::DequantizeOp>(tensor.getDefiningOp()))
    tensor = tensor.getDefiningOp()->getOperand(0);
  return tensor;
}

Matrix matrixOf(Type type) {
  return llvm::TypeSwitch<Type, Matrix>(type)
      .Case<TileType, SharedType, PendingType>([](auto matrix) {
        return Matrix{matrix.getRows(), matrix.getColumns(), matrix.getElementType()};
      })
      .Default(Matrix{});
}

} // namespace attnc::tile
