// Result types, verifiers and folders of the ops in a graph.
#include "dialect/attn/Attn.h"

using namespace mlir;

namespace attnc::attn {
namespace {

constexpr int64_t kMaxGroup = 4096;

bool isFloatTensor(TensorType type) { return isa<FloatType>(type.getElementType()); }

/// The type in which a region sees an element.
Type scalarTypeOf(Type elementType) {
  return isHalf(elementType) ? Float32Type::get(elementType.getContext()) : elementType;
}

/// Reports against `location`, and gives nothing, if the shapes don't broadcast.
std::optional<SmallVector<Dim>> broadcastShape(TypeRange types, Location location) {
  if (types.empty()) {
    emitError(location, "attn.map needs at least one input");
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

SmallVector<Type> withIndices(MLIRContext* context, ArrayRef<Type> leading) {
  SmallVector<Type> types(leading);
  types.append(4, IntegerType::get(context, 32));
  return types;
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
  if (count < 1 || count > kMaxGroup || shape[kHead].factor > (int64_t{1} << 29) / count)
    return emitOptionalError(at, "attn.repeat_heads repeats 1 to ", kMaxGroup,
                             " times, to at most 2^29 heads, not ", count, " times");
  shape[kHead].factor *= count;
  results.push_back(TensorType::get(context, shape, input.getElementType()));
  return success();
}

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
  Type elementType;
  if (parser.parseOperandList(inputs) || parser.parseOptionalAttrDict(state.attributes) ||
      parser.parseColon() || parseTensorTypes(parser, types) ||
      parser.parseArrow() || parser.parseType(elementType) ||
      parser.resolveOperands(inputs, types, start, state.operands) ||
      parser.parseRegion(*state.addRegion()))
    return failure();
  const std::optional<SmallVector<Dim>> shape = broadcastShape(types, state.location);
  if (!shape) return failure();
  const auto type =
      parser.getChecked<TensorType>(start, parser.getContext(), ArrayRef(*shape), elementType);
  if (!type) return failure();
  state.addTypes(type);
  return success();
}

void MapOp::print(OpAsmPrinter& printer) {
  printer << ' ' << getInputs();
  printer.printOptionalAttrDict((*this)->getAttrs());
  printer << " : ";
  printTensorTypes(printer, *this, getInputs().getTypes());
  printer << " -> " << getType().getElementType() << ' ';
  printer.printRegion(getBodyRegion());
}

LogicalResult MapOp::verify() {
  const std::optional<SmallVector<Dim>> shape = broadcastShape(getInputs().getTypes(), getLoc());
  if (!shape) return failure();
  if (getType().getShape() != ArrayRef(*shape)) return emitOpError("must keep its inputs' shape");
  SmallVector<Type> elements;
  for (const Type type : getInputs().getTypes())
    elements.push_back(scalarTypeOf(cast<TensorType>(type).getElementType()));
  return verifyScalarRegion(getBodyRegion(), "region", elements,
                            scalarTypeOf(getType().getElementType()));
}

LogicalResult MaskOp::verify() {
  if (getType().getRank() != 4 || !isFloatTensor(getType()))
    return emitOpError("needs [batch, heads, queries, keys] scores of a float type");
  return verifyScalarRegion(getBodyRegion(), "region", withIndices(getContext(), {}),
                            IntegerType::get(getContext(), 1));
}

LogicalResult SoftmaxOp::inferReturnTypes(MLIRContext*, std::optional<Location> at, Adaptor op,
                                          SmallVectorImpl<Type>& results) {
  const auto input = dyn_cast<TensorType>(op.getInput().getType());
  if (!input || !isFloatTensor(input)) return emitOptionalError(at, "attn.softmax needs floats");
  results.push_back(input);
  return success();
}

LogicalResult LogSumExpOp::inferReturnTypes(MLIRContext* context, std::optional<Location> at,
                                            Adaptor op, SmallVectorImpl<Type>& results) {
  const auto input = dyn_cast<TensorType>(op.getInput().getType());
  if (!input || !isFloatTensor(input) || input.getRank() < 2)
    return emitOptionalError(at, "attn.logsumexp needs floats, with at least two axes");
  results.push_back(
      TensorType::get(context, input.getShape().drop_back(), Float32Type::get(context)));
  return success();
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

LogicalResult AttentionOp::verify() {
  const TensorType query = getQuery().getType(), key = getKey().getType();
  const TensorType value = getValue().getType(), out = getOut().getType();
  if (query.getRank() != 4 || key.getRank() != 4 || value.getRank() != 4)
    return emitOpError("needs [batch, heads, rows, columns] operands");
  for (const TensorType shared : {key, value}) {
    const Dim heads = query.getDim(kHead), fewer = shared.getDim(kHead);
    if (shared.getDim(kBatch) != query.getDim(kBatch) || heads.symbol != fewer.symbol ||
        heads.factor % fewer.factor != 0)
      return emitOpError("needs one batch, and key and value heads that divide the query's");
  }
  if (key.getDim(kColumn) != query.getDim(kColumn) || key.getDim(kRow) != value.getDim(kRow))
    return emitOpError("needs keys as wide as the queries, and a value for each key");
  SmallVector<Dim> shape(query.getShape());
  shape[kColumn] = value.getDim(kColumn);
  if (out.getShape() != ArrayRef(shape) || !isFloatTensor(out))
    return emitOpError("must give a row of floats for each query, as wide as a value");
  const Type f32 = Float32Type::get(getContext());
  if (getLse() &&
      getLse().getType() != TensorType::get(getContext(), ArrayRef(shape).drop_back(), f32))
    return emitOpError("must give one f32 for each query as its second result");

  const SmallVector<Type> element = withIndices(getContext(), f32);
  return success(succeeded(verifyScalarRegion(getScore(), "score", element, f32)) &&
                 succeeded(verifyScalarRegion(getMask(), "mask", withIndices(getContext(), {}),
                                              IntegerType::get(getContext(), 1))) &&
                 succeeded(verifyScalarRegion(getEpilogue(), "epilogue", element, f32)));
}

} // namespace attnc::attn
