// Result types, verifiers and folders of the ops in a graph.
#include "dialect/attn/Attn.h"

using namespace mlir;

namespace attnc::attn {
namespace {

constexpr int64_t kMaxGroup = 4096, kMaxWidth = int64_t{1} << 29;

bool isFloatTensor(TensorType type) { return isa<FloatType>(type.getElementType()); }

Attribute rounded(Attribute input, const llvm::fltSemantics& narrow) {
  const auto number = dyn_cast_if_present<FloatAttr>(input);
  if (!number) return {};
  APFloat value = number.getValue();
  bool isInexact = false;
  for (const llvm::fltSemantics* to : {&narrow, &APFloat::IEEEsingle()})
    value.convert(*to, APFloat::rmNearestTiesToEven, &isInexact);
  return FloatAttr::get(number.getType(), value);
}

/// Reports against `location`, and gives nothing, if the shapes don't broadcast.
std::optional<SmallVector<Dim>> broadcastShape(TypeRange types, Location location) {
  if (types.empty()) {
    emitError(location, "attn.map needs an input, or a whole type after its arrow");
    return std::nullopt;
  }
  SmallVector<Dim> shape(cast<TensorType>(types.front()).getShape());
  for (const Type type : types.drop_front()) {
    const ArrayRef<Dim> other = cast<TensorType>(type).getShape();
    if (other.size() != shape.size()) {
      emitError(location, "attn.map needs inputs of one rank; give the smaller one sizes of 1");
      return std::nullopt;
    }
    for (auto [mine, theirs] : llvm::zip(shape, other)) {
      if (mine.isOne()) mine = theirs;
      if (mine == theirs || theirs.isOne()) continue;
      emitError(location) << "attn.map can't broadcast " << mine.str() << " with " << theirs.str();
      return std::nullopt;
    }
  }
  return shape;
}

LogicalResult inferReduction(std::optional<Location> at, Value value, bool keepDim,
                             SmallVectorImpl<Type>& results) {
  const auto input = dyn_cast<TensorType>(value.getType());
  if (!input || !isFloatTensor(input) || input.getRank() < 2)
    return emitOptionalError(at, "a reduction needs floats, with at least two axes");
  SmallVector<Dim> shape(input.getShape().drop_back());
  if (keepDim) shape.emplace_back();
  MLIRContext* context = input.getContext();
  results.push_back(TensorType::get(context, shape, Float32Type::get(context)));
  return success();
}

TensorType withWidth(TensorType type, int64_t width) {
  SmallVector<Dim> shape(type.getShape());
  shape.back() = {width};
  return TensorType::get(type.getContext(), shape, type.getElementType());
}

} // namespace

LogicalResult DimOp::verify() {
  auto graph = (*this)->getParentOfType<GraphOp>();
  if (graph && llvm::is_contained(graph.getSymbols(), getSymbolAttr())) return success();
  return emitOpError() << "names " << getSymbolAttr() << ", which no input's type uses";
}

LogicalResult IndexOp::verify() {
  const int64_t rank = (*this)->getParentOfType<MapOp>().getType().getRank();
  if (static_cast<int64_t>(getAxis()) < rank) return success();
  return emitOpError() << "asks for axis " << getAxis() << " of a tensor with " << rank;
}

LogicalResult RepeatHeadsOp::inferReturnTypes(MLIRContext* context, std::optional<Location> at,
                                              Adaptor op, SmallVectorImpl<Type>& results) {
  const auto input = dyn_cast<TensorType>(op.getInput().getType());
  if (!input || input.getRank() != 4)
    return emitOptionalError(at, "attn.repeat_heads needs a [batch, heads, rows, columns] tensor");
  const auto count = static_cast<int64_t>(op.getCount());
  SmallVector<Dim> shape(input.getShape());
  if (count < 1 || count > kMaxGroup || shape[kHead].factor > kMaxWidth / count)
    return emitOptionalError(at, "attn.repeat_heads repeats 1 to ", kMaxGroup,
                             " times, to at most 2^29 heads, not ", count, " times");
  shape[kHead].factor *= count;
  results.push_back(TensorType::get(context, shape, input.getElementType()));
  return success();
}

OpFoldResult NanIfOp::fold(FoldAdaptor op) {
  const auto condition = dyn_cast_if_present<BoolAttr>(op.getCondition());
  return condition && !condition.getValue() ? getInput() : Value();
}

OpFoldResult RoundF16Op::fold(FoldAdaptor op) {
  return rounded(op.getInput(), APFloat::IEEEhalf());
}

OpFoldResult RoundBf16Op::fold(FoldAdaptor op) { return rounded(op.getInput(), APFloat::BFloat()); }

OpFoldResult RepeatHeadsOp::fold(FoldAdaptor) { return getCount() == 1 ? getInput() : Value(); }

LogicalResult MatmulOp::inferReturnTypes(MLIRContext* context, std::optional<Location> at,
                                         Adaptor op, SmallVectorImpl<Type>& results) {
  const auto a = dyn_cast<TensorType>(op.getA().getType());
  const auto b = dyn_cast<TensorType>(op.getB().getType());
  if (!a || !b || a.getRank() != 4 || b.getRank() != 4 || !isFloatTensor(a) || !isFloatTensor(b))
    return emitOptionalError(at,
                             "attn.matmul needs [batch, heads, rows, columns] tensors of floats");
  if (a.getDim(kBatch) != b.getDim(kBatch))
    return emitOptionalError(at, "attn.matmul's operands have different batches, ",
                             a.getDim(kBatch).str(), " and ", b.getDim(kBatch).str());
  if (a.getDim(kHead) != b.getDim(kHead))
    return emitOptionalError(at, "attn.matmul's operands have ", a.getDim(kHead).str(), " and ",
                             b.getDim(kHead).str(), " heads; share heads with attn.repeat_heads");
  const Dim inner = b.getDim(op.getTransposeB() ? kColumn : kRow);
  if (a.getDim(kColumn) != inner)
    return emitOptionalError(at, "attn.matmul contracts ", a.getDim(kColumn).str(), " with ",
                             inner.str(), "; check the sizes and `transpose_b`");
  SmallVector<Dim> shape(a.getShape());
  shape[kColumn] = b.getDim(op.getTransposeB() ? kRow : kColumn);
  results.push_back(TensorType::get(context, shape, Float32Type::get(context)));
  return success();
}

ParseResult MapOp::parse(OpAsmParser& parser, OperationState& state) {
  const SMLoc start = parser.getCurrentLocation();
  SmallVector<OpAsmParser::UnresolvedOperand> inputs;
  SmallVector<Type> types;
  if (parser.parseOperandList(inputs) || parser.parseOptionalAttrDict(state.attributes) ||
      (!inputs.empty() && (parser.parseColon() || parseTensorTypes(parser, types))) ||
      parser.resolveOperands(inputs, types, start, state.operands) || parser.parseArrow())
    return failure();
  Type type;
  const OptionalParseResult element = parser.parseOptionalType(type);
  if (element.has_value() ? failed(*element) : !(type = TensorType::parse(parser)))
    return failure();
  if (!isa<TensorType>(type)) {
    const std::optional<SmallVector<Dim>> shape = broadcastShape(types, state.location);
    if (!shape) return failure();
    type = parser.getChecked<TensorType>(start, parser.getContext(), ArrayRef(*shape), type);
    if (!type) return failure();
  }
  state.addTypes(type);
  return parser.parseRegion(*state.addRegion());
}

void MapOp::print(OpAsmPrinter& printer) {
  if (!getInputs().empty()) printer << ' ' << getInputs();
  printer.printOptionalAttrDict((*this)->getAttrs());
  if (!getInputs().empty()) printer << " : ";
  printTensorTypes(printer, *this, getInputs().getTypes());
  printer << " -> ";
  if (!getInputs().empty() &&
      broadcastShape(getInputs().getTypes(), getLoc()) == SmallVector<Dim>(getType().getShape()))
    printer << getType().getElementType();
  else
    getType().print(printer);
  printer << ' ';
  printer.printRegion(getBodyRegion());
}

LogicalResult MapOp::verify() {
  SmallVector<Type> types(getInputs().getTypes()), elements;
  for (const Type type : types)
    elements.push_back(scalarTypeOf(cast<TensorType>(type).getElementType()));
  types.push_back(getType());
  const std::optional<SmallVector<Dim>> shape = broadcastShape(types, getLoc());
  if (!shape) return failure();
  if (getType().getShape() != ArrayRef(*shape))
    return emitOpError("has an input that doesn't broadcast to its result");
  return verifyScalarRegion(getBodyRegion(), "region", elements,
                            scalarTypeOf(getType().getElementType()));
}

LogicalResult LookupOp::inferReturnTypes(MLIRContext*, std::optional<Location> at, Adaptor op,
                                         SmallVectorImpl<Type>& results) {
  const auto table = dyn_cast<TensorType>(op.getTable().getType());
  if (!table || table.getRank() != static_cast<int64_t>(op.getIndices().size()))
    return emitOptionalError(at, "attn.lookup needs a tensor, and an index for each of its axes");
  results.push_back(scalarTypeOf(table.getElementType()));
  return success();
}

LogicalResult LookupOp::verify() {
  if (isa<GraphOp>((*this)->getParentOp())) return emitOpError("must stand inside a region");
  const TensorType table = getTable().getType();
  const Dim width = table.getShape().back();
  if (getRun() == 1 || ((getRun() == 2 || getRun() == 8) && table.getRank() == 4 &&
                        isFloatTensor(table) && width.isStatic() && width.factor % 8 == 0))
    return success();
  return emitOpError("reads runs of 2 or 8 only from floats of rank 4, a multiple of 8 wide");
}

LogicalResult SliceOp::inferReturnTypes(MLIRContext*, std::optional<Location> at, Adaptor op,
                                        SmallVectorImpl<Type>& results) {
  const auto input = dyn_cast<TensorType>(op.getInput().getType());
  if (!input || !input.getShape().back().isStatic())
    return emitOptionalError(at, "attn.slice needs a last axis of a fixed size");
  const auto width = static_cast<uint64_t>(input.getShape().back().factor);
  const uint64_t step = op.getStepAttr() ? op.getStep() : 1; // a parser hasn't set defaults yet
  if (op.getFrom() >= width || op.getCount() - 1 >= width || step - 1 >= width ||
      op.getFrom() + (op.getCount() - 1) * step >= width)
    return emitOptionalError(at, "attn.slice must take at least one of the ", width,
                             " columns, in rising order, and none outside them");
  results.push_back(withWidth(input, static_cast<int64_t>(op.getCount())));
  return success();
}

LogicalResult ConcatOp::inferReturnTypes(MLIRContext*, std::optional<Location> at, Adaptor op,
                                         SmallVectorImpl<Type>& results) {
  TensorType first;
  int64_t width = 0;
  for (const Type type : op.getInputs().getTypes()) {
    const auto input = dyn_cast<TensorType>(type);
    if (!first) first = input;
    if (!input || !input.getShape().back().isStatic() ||
        withWidth(input, 1) != withWidth(first, 1) || (op.getInterleaved() && input != first))
      return emitOptionalError(at, "attn.concat needs tensors that differ only in a fixed width, "
                                   "and not even in that if they are interleaved");
    width += input.getShape().back().factor;
  }
  if (!first || width > kMaxWidth)
    return emitOptionalError(at, "attn.concat gives 1 to 2^29 columns");
  results.push_back(withWidth(first, width));
  return success();
}

LogicalResult MaskOp::verify() {
  if (getType().getRank() != 4 || !isFloatTensor(getType()))
    return emitOpError("needs [batch, heads, queries, keys] scores of a float type");
  return verifyScalarRegion(getBodyRegion(), "region", withIndices(getContext()),
                            IntegerType::get(getContext(), 1));
}

LogicalResult SoftmaxOp::inferReturnTypes(MLIRContext*, std::optional<Location> at, Adaptor op,
                                          SmallVectorImpl<Type>& results) {
  const auto input = dyn_cast<TensorType>(op.getInput().getType());
  if (!input || !isFloatTensor(input)) return emitOptionalError(at, "attn.softmax needs floats");
  results.push_back(input);
  return success();
}

LogicalResult LogSumExpOp::inferReturnTypes(MLIRContext*, std::optional<Location> at, Adaptor op,
                                            SmallVectorImpl<Type>& results) {
  return inferReduction(at, op.getInput(), op.getKeepDim(), results);
}

LogicalResult SumOp::inferReturnTypes(MLIRContext*, std::optional<Location> at, Adaptor op,
                                      SmallVectorImpl<Type>& results) {
  return inferReduction(at, op.getInput(), true, results);
}

LogicalResult MaxOp::inferReturnTypes(MLIRContext*, std::optional<Location> at, Adaptor op,
                                      SmallVectorImpl<Type>& results) {
  return inferReduction(at, op.getInput(), true, results);
}

LogicalResult KthLargestOp::inferReturnTypes(MLIRContext*, std::optional<Location> at, Adaptor op,
                                             SmallVectorImpl<Type>& results) {
  return inferReduction(at, op.getInput(), true, results);
}

LogicalResult CastOp::inferReturnTypes(MLIRContext*, std::optional<Location> at, Adaptor op,
                                       SmallVectorImpl<Type>& results) {
  const auto input = dyn_cast<TensorType>(op.getInput().getType());
  if (!input || !isFloatTensor(input) || !(isHalf(op.getTo()) || op.getTo().isF32()))
    return emitOptionalError(at, "attn.cast converts among f16, bf16 and f32");
  results.push_back(input.withElementType(op.getTo()));
  return success();
}

OpFoldResult CastOp::fold(FoldAdaptor) {
  if (getInput().getType() == getType()) return getInput();
  // Widening loses nothing, so a cast of its result may start from its input.
  auto widening = getInput().getDefiningOp<CastOp>();
  if (!widening || !widening.getTo().isF32()) return {};
  getInputMutable().assign(widening.getInput());
  return getResult();
}

} // namespace attnc::attn
