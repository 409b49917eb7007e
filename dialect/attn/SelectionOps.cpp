// Result types and verifiers of the ops that choose keys.
#include "dialect/attn/Attn.h"

using namespace mlir;

namespace attnc::attn {
namespace {

constexpr int64_t kMostChosen = int64_t{1} << 20;

TensorType scoresIn(Value value) {
  const auto type = dyn_cast<TensorType>(value.getType());
  return type && type.getRank() == 4 && isa<FloatType>(type.getElementType()) ? type : nullptr;
}

bool divides(Dim fewer, Dim heads) {
  return fewer.symbol == heads.symbol && heads.factor % fewer.factor == 0;
}

LogicalResult verifyShapes(SelectionOp op) {
  const TensorType query = op.getQuery().getType(), key = op.getKey().getType();
  if (query.getRank() != 4 || key.getRank() != 4 || query.getDim(kBatch) != key.getDim(kBatch) ||
      query.getDim(kColumn) != key.getDim(kColumn))
    return op.emitOpError("needs [batch, heads, rows, columns] operands of one batch and width");
  if (op.getRank() ? op.getNumResults() != 1 || !op.getEpilogues().empty() || op.getSorted()
                   : op.getNumResults() == 0 || op.getNumResults() != op.getEpilogues().size())
    return op.emitOpError("needs a region for each result, or else a rank and one result");
  const TensorType first = op.getResultType();
  if (first.getRank() != (op.getRank() ? 3 : 4) || first.getDim(kBatch) != query.getDim(kBatch) ||
      first.getDim(kRow) != query.getDim(kRow) ||
      (op.getRank()
           ? !first.getElementType().isF32()
           : !first.getDim(kColumn).isStatic() || first.getDim(kColumn).factor > kMostChosen))
    return op.emitOpError("must give each query a fixed number of keys, up to 2^20, or one f32");
  if (!divides(first.getDim(kHead), query.getDim(kHead)) ||
      !divides(key.getDim(kHead), first.getDim(kHead)))
    return op.emitOpError("adds up groups of heads that share their keys");
  return success();
}

} // namespace

LogicalResult SumHeadsOp::inferReturnTypes(MLIRContext* context, std::optional<Location> at,
                                           Adaptor op, SmallVectorImpl<Type>& results) {
  const TensorType input = scoresIn(op.getInput());
  if (!input) return emitOptionalError(at, "attn.sum_heads needs floats of rank 4");
  const auto count = static_cast<int64_t>(op.getCount());
  SmallVector<Dim> shape(input.getShape());
  if (count < 1 || shape[kHead].factor % count != 0)
    return emitOptionalError(at, "attn.sum_heads can't cut ", shape[kHead].str(),
                             " heads into groups of ", count);
  shape[kHead].factor /= count;
  results.push_back(TensorType::get(context, shape, Float32Type::get(context)));
  return success();
}

LogicalResult TopKOp::inferReturnTypes(MLIRContext* context, std::optional<Location> at, Adaptor op,
                                       SmallVectorImpl<Type>& results) {
  const TensorType input = scoresIn(op.getInput());
  if (!input) return emitOptionalError(at, "attn.top_k needs floats of rank 4");
  const auto count = static_cast<int64_t>(op.getCount());
  if (count < 1 || count > kMostChosen)
    return emitOptionalError(at, "attn.top_k chooses 1 to 2^20 keys, not ", count);
  SmallVector<Dim> shape(input.getShape());
  shape[kColumn] = {count};
  results.push_back(TensorType::get(context, shape, Float32Type::get(context)));
  results.push_back(TensorType::get(context, shape, IntegerType::get(context, 32)));
  return success();
}

LogicalResult SelectionOp::verify() {
  MLIRContext* context = getContext();
  const Type f32 = Float32Type::get(context), i32 = IntegerType::get(context, 32);
  if (failed(verifyShapes(*this)) ||
      failed(verifyScalarRegion(getTerm(), "term", withIndices(context, f32), f32)) ||
      failed(verifyScalarRegion(getScore(), "score", withIndices(context, f32), f32)) ||
      failed(verifyScalarRegion(getMask(), "mask", withIndices(context),
                                IntegerType::get(context, 1))))
    return failure();
  for (auto [result, epilogue] : llvm::zip(getResultTypes(), getEpilogues())) {
    const auto type = cast<TensorType>(result);
    if (type.getShape() != getResultType().getShape() || isByte(type.getElementType()))
      return emitOpError("must give results of one shape, and none of 8 bits");
    if (failed(verifyScalarRegion(epilogue, "epilogue", withIndices(context, {f32, i32}),
                                  scalarTypeOf(type.getElementType()))))
      return failure();
  }
  return success();
}

} // namespace attnc::attn
