// The dialect's registration and generated code, and its tensor type.
#include "dialect/attn/Attn.h"

#include <llvm/ADT/TypeSwitch.h>
#include <mlir/IR/DialectImplementation.h>

using namespace mlir;

namespace {

ParseResult parseOptionalTensor(OpAsmParser& parser, Type& type) {
  if (failed(parser.parseOptionalComma())) return success();
  type = attnc::attn::TensorType::parse(parser);
  return success(type != nullptr);
}

void printOptionalTensor(OpAsmPrinter& printer, Operation*, Type type) {
  if (!type) return;
  printer << ", ";
  cast<attnc::attn::TensorType>(type).print(printer);
}

/// Gives an optional operand the type of the result, and prints nothing.
ParseResult parseSameType(OpAsmParser&, std::optional<OpAsmParser::UnresolvedOperand> operand,
                          Type& type, Type result) {
  if (operand) type = result;
  return success();
}

void printSameType(OpAsmPrinter&, Operation*, Value, Type, Type) {}

} // namespace

#include "dialect/attn/AttnDialect.cpp.inc"
#include "dialect/attn/AttnEnums.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "dialect/attn/AttnTypes.cpp.inc"
#define GET_OP_CLASSES
#include "dialect/attn/AttnOps.cpp.inc"

namespace attnc::attn {
namespace {

constexpr size_t kMaxRank = 6;
constexpr int64_t kMaxFactor = int64_t{1} << 29;

/// dim ::= integer | symbol | integer `*` symbol
ParseResult parseDim(AsmParser& parser, Dim& dim) {
  const OptionalParseResult number = parser.parseOptionalInteger(dim.factor);
  if (number.has_value() && failed(*number)) return failure();
  if (number.has_value() && failed(parser.parseOptionalStar())) return success();
  StringRef symbol;
  if (failed(parser.parseOptionalKeyword(&symbol)))
    return parser.emitError(parser.getCurrentLocation(),
                            "expected a size: a number, a symbol, or a multiple such as 4*H");
  dim.symbol = parser.getBuilder().getStringAttr(symbol);
  return success();
}

} // namespace

Operation* AttnDialect::materializeConstant(OpBuilder& builder, Attribute value, Type type,
                                            Location loc) {
  return arith::ConstantOp::materialize(builder, value, type, loc);
}

void AttnDialect::initialize() {
  addTypes<
#define GET_TYPEDEF_LIST
#include "dialect/attn/AttnTypes.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "dialect/attn/AttnOps.cpp.inc"
      >();
}

std::string Dim::str() const {
  if (isStatic()) return std::to_string(factor);
  return factor == 1 ? symbol.str() : std::to_string(factor) + "*" + symbol.str();
}

Type TensorType::parse(AsmParser& parser) {
  const SMLoc location = parser.getCurrentLocation();
  SmallVector<Dim> shape;
  Type elementType;
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square,
                                     [&] { return parseDim(parser, shape.emplace_back()); }) ||
      parser.parseType(elementType))
    return {};
  return parser.getChecked<TensorType>(location, parser.getContext(), ArrayRef(shape), elementType);
}

void TensorType::print(AsmPrinter& printer) const {
  printer << '[';
  llvm::interleaveComma(getShape(), printer, [&](const Dim& dim) { printer << dim.str(); });
  printer << "] " << getElementType();
}

ParseResult parseTensorTypes(OpAsmParser& parser, SmallVectorImpl<Type>& types) {
  return parser.parseCommaSeparatedList([&]() -> ParseResult {
    TensorType type;
    if (parser.parseCustomTypeWithFallback(type)) return failure();
    types.push_back(type);
    return success();
  });
}

void printTensorTypes(OpAsmPrinter& printer, Operation*, TypeRange types) {
  llvm::interleaveComma(types, printer, [&](Type type) { cast<TensorType>(type).print(printer); });
}

ParseResult parseBody(OpAsmParser& parser, Region& region) {
  const SMLoc location = parser.getCurrentLocation();
  const ParseResult parsed = parser.parseRegion(region);
  const auto isOutside = [&](Operation* user) {
    while (user && user->getParentRegion() != &region) user = user->getParentOp();
    return user == nullptr;
  };
  bool escapes = false;
  region.walk([&](Block* block) {
    for (const Value argument : block->getArguments())
      escapes |= llvm::any_of(argument.getUsers(), isOutside);
    for (Operation& op : *block) escapes |= llvm::any_of(op.getUsers(), isOutside);
  });
  if (!escapes) return parsed;
  for (Block& block : region) block.dropAllDefinedValueUses();
  return parser.emitError(location, "a value of this region is used before the region begins");
}

void printBody(OpAsmPrinter& printer, Operation*, Region& region) { printer.printRegion(region); }

ParseResult parseBodies(OpAsmParser& parser, SmallVectorImpl<std::unique_ptr<Region>>& regions) {
  return parser.parseCommaSeparatedList(
      [&] { return parseBody(parser, *regions.emplace_back(std::make_unique<Region>())); });
}

void printBodies(OpAsmPrinter& printer, Operation*, MutableArrayRef<Region> regions) {
  llvm::interleaveComma(regions, printer, [&](Region& region) { printer.printRegion(region); });
}

LogicalResult TensorType::verify(function_ref<InFlightDiagnostic()> emitError, ArrayRef<Dim> shape,
                                 Type elementType) {
  if (shape.empty() || shape.size() > kMaxRank)
    return emitError() << "a tensor has 1 to " << kMaxRank << " axes, not " << shape.size();
  for (const Dim& dim : shape)
    if (dim.factor < 1 || dim.factor > kMaxFactor)
      return emitError() << "size " << dim.str() << " is out of range: a number in a size is 1 to "
                         << kMaxFactor;
  if (!isHalf(elementType) && !isByte(elementType) && !elementType.isF32() &&
      !elementType.isSignlessInteger(1) && !elementType.isSignlessInteger(32) &&
      !elementType.isSignlessInteger(64))
    return emitError() << "a tensor holds f16, bf16, f32, i1, i32 or i64, or codes of f8E4M3FN, "
                          "f8E5M2, i8 or ui8, not "
                       << elementType;
  return success();
}

} // namespace attnc::attn
