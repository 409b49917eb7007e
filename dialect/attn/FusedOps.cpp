// Verifiers of the ops that fusion makes.
#include "dialect/attn/Attn.h"

using namespace mlir;

namespace attnc::attn {
namespace {

constexpr int64_t kMaxRowWidth = 1024;

LogicalResult verifyOperands(AttentionOp op) {
  const TensorType query = op.getQuery().getType(), key = op.getKey().getType();
  const TensorType value = op.getValue() ? op.getValue().getType() : key;
  if (query.getRank() != 4 || key.getRank() != 4 || value.getRank() != 4)
    return op.emitOpError("needs [batch, heads, rows, columns] operands");
  for (const TensorType shared : {key, value}) {
    Dim heads = query.getDim(kHead);
    heads.factor *= op.getSummedHeads();
    const Dim fewer = shared.getDim(kHead);
    if (shared.getDim(kBatch) != query.getDim(kBatch) || heads.symbol != fewer.symbol ||
        heads.factor % fewer.factor != 0 || (op.getSummedHeads() > 1 && heads != fewer))
      return op.emitOpError("needs one batch, and key and value heads that divide the query's");
  }
  if (key.getDim(kColumn) != query.getDim(kColumn) || key.getDim(kRow) != value.getDim(kRow))
    return op.emitOpError("needs keys as wide as the queries, and a value for each key");
  if (op.getValue() && op.getReduction() > Reduction::Sum)
    return op.emitOpError("takes a value only for `softmax` and `sum`");
  return success();
}

LogicalResult verifyDp(AttentionOp op) {
  if (op.getDp().empty()) return success();
  if (op.getDp().size() != 2 || !op.getGradient() ||
      (op.getValue() && op.getValue() != op.getKey()))
    return op.emitOpError(
        "takes two operands of dP only for a gradient, whose values are its keys");
  const TensorType query = op.getQuery().getType(), key = op.getKey().getType();
  const auto rows = cast<TensorType>(op.getDp()[0].getType()),
             keys = cast<TensorType>(op.getDp()[1].getType());
  if (rows.getShape().drop_back() == query.getShape().drop_back() && keys.getRank() == 4 &&
      keys.getDim(kBatch) == key.getDim(kBatch) && keys.getDim(kRow) == key.getDim(kRow) &&
      keys.getDim(kColumn) == rows.getDim(kColumn) &&
      keys.getDim(kHead).symbol == rows.getDim(kHead).symbol &&
      (op.getSummedHeads() > 1 ? keys.getDim(kHead) == key.getDim(kHead)
                               : rows.getDim(kHead).factor % keys.getDim(kHead).factor == 0))
    return success();
  return op.emitOpError(
      "needs operands of dP of one width, with a row for each query and for each key");
}

LogicalResult verifyGradient(AttentionOp op) {
  if (op.getSummedHeads() > 1 &&
      (!op.getGradient() || !op.getValue() || !op.getMask().getArgument(kHead).use_empty()))
    return op.emitOpError("sums over heads only as a gradient with values, under a mask that is "
                          "the same for all heads");
  if (!op.getGradient()) return success();
  if (op.getReduction() != Reduction::Sum || op.getNumResults() != 1 ||
      !op.getEpilogue().getArgument(1).use_empty() ||
      (op.getValue() && cast<TensorType>(op.getOut().getType()).getDim(kColumn) !=
                            op.getValue().getType().getDim(kColumn)))
    return op.emitOpError(
        "is a gradient, so it is a `sum` that gives one result, and uses no other");
  return success();
}

LogicalResult verifyCheck(AttentionOp op) {
  Region& check = op.getCheck();
  if (check.empty()) return success();
  if (failed(verifyScalarRegion(check, "check", withIndices(op.getContext()),
                                IntegerType::get(op.getContext(), 1))))
    return failure();
  if (op.getReduction() == Reduction::Softmax && check.getArgument(kHead).use_empty() &&
      check.getArgument(kRow).use_empty())
    return success();
  return op.emitOpError("takes a check only for a `softmax`, and of the batch and the key alone");
}

LogicalResult verifyResults(AttentionOp op) {
  if (op.getOutputs().empty() || op.getOutputs().size() > (op.getValue() ? 2U : 1U))
    return op.emitOpError("gives its output, its statistic, or both");
  SmallVector<Dim> shape(op.getQuery().getType().getShape().drop_back());
  if (op.getStatistic() &&
      op.getStatistic().getType() !=
          TensorType::get(op.getContext(), shape, Float32Type::get(op.getContext())))
    return op.emitOpError("must give one f32 for each query as its statistic");
  if (!op.getValue()) {
    shape.push_back(op.getKey().getType().getDim(kRow));
    if (op.getStatistic() ||
        (op.getGradient() && llvm::all_of(op->getUsers(), llvm::IsaPred<ScatterAddOp>) &&
         op.getResult(0).getType() ==
             TensorType::get(op.getContext(), shape, Float32Type::get(op.getContext()))))
      return success();
    return op.emitOpError("must give one f32 for each query as its statistic");
  }
  if (op.getNumResults() == 2 && !op.getStatistic())
    return op.emitOpError("must give one f32 for each query as its statistic");
  const auto out = cast<TensorType>(op.getOut().getType());
  const Dim width = op.getValue().getType().getDim(kColumn), taken = out.getShape().back();
  const bool leads =
      op.getValue() == op.getKey() && taken.isStatic() && taken.factor < width.factor;
  shape.push_back(leads ? taken : width);
  if (out.getShape() == ArrayRef(shape) && isa<FloatType>(out.getElementType())) return success();
  return op.emitOpError("must give a row of floats for each query, as wide as a value");
}

} // namespace

LogicalResult AttentionOp::verify() {
  MLIRContext* context = getContext();
  const Type f32 = Float32Type::get(context), i1 = IntegerType::get(context, 1);
  const SmallVector<Type> products(getDp().empty() ? 1 : 2, f32);
  return success(
      succeeded(verifyOperands(*this)) && succeeded(verifyDp(*this)) &&
      succeeded(verifyResults(*this)) &&
      succeeded(verifyScalarRegion(getScore(), "score", withIndices(context, products), f32)) &&
      succeeded(verifyScalarRegion(getMask(), "mask", withIndices(context), i1)) &&
      succeeded(verifyScalarRegion(getWeight(), "weight", withIndices(context, f32), f32)) &&
      succeeded(
          verifyScalarRegion(getEpilogue(), "epilogue", withIndices(context, {f32, f32}), f32)) &&
      succeeded(verifyGradient(*this)) && succeeded(verifyCheck(*this)));
}

LogicalResult ScatterAddOp::verify() {
  const Type element = getType().getElementType();
  if (getTerms().empty() || getPlaces().size() != getTerms().size() ||
      !(isHalf(element) || element.isF32()))
    return emitOpError("gives f16, bf16 or f32, and needs a region for each of its operands");
  for (auto [terms, place] : llvm::zip(getTerms(), getPlaces())) {
    auto pass = terms.getDefiningOp<AttentionOp>();
    if (!cast<TensorType>(terms.getType()).getElementType().isF32() ||
        (pass ? !pass.getGradient() || pass.getStatistic() : !terms.getDefiningOp<RowsOp>()))
      return emitOpError("adds up the f32 of an attn.rows, or all the terms of an attn.attention");
    if (pass && pass.getValue() &&
        pass.getValue().getType().getShape().back() != getType().getShape().back())
      return emitOpError("adds an attention's rows only to rows of their width");
    if (failed(verifyScalarRegion(place, "place", withIndices(getContext()),
                                  IntegerType::get(getContext(), 64))))
      return failure();
  }
  return success();
}

LogicalResult RowsOp::verify() {
  const TensorType type = getType();
  const Type f32 = Float32Type::get(getContext());
  const Dim width = type.getShape().back();
  auto fits = [](int64_t columns) {
    return columns != 0 && columns >= -kMaxRowWidth && columns <= kMaxRowWidth;
  };
  if (!(type.getRank() == 3 ? type.getElementType() == f32
                            : type.getRank() == 4 && isa<FloatType>(type.getElementType()) &&
                                  width.isStatic() && fits(width.factor)) ||
      !llvm::all_of(getExtents(), fits))
    return emitOpError() << "gives one f32 for each row, or floats of rank 4; rows have at most "
                         << kMaxRowWidth << " columns";
  if (getBodies().size() != getExtents().size() + 1)
    return emitOpError("needs a region for each reduction, and one for its result");
  SmallVector<Type> arguments = withIndices(getContext());
  for (Region& body : getBodies()) {
    if (failed(verifyScalarRegion(body, "region", arguments, f32))) return failure();
    arguments.push_back(f32);
  }
  return success();
}

} // namespace attnc::attn
