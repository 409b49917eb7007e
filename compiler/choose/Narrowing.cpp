#include "compiler/choose/Narrowing.h"

#include "compiler/support/Places.h"

#include <mlir/IR/Matchers.h>

using namespace mlir;

namespace attnc {
namespace {

/// Null unless `tensor` is 8-bit codes, widened and no more.
Value codesOf(Value tensor) {
  auto op = tensor ? tensor.getDefiningOp<attn::DequantizeOp>() : nullptr;
  return op && tile::plainCodesOf(tensor) ? op.getCodes() : Value();
}

bool holdsFloats(Value codes) {
  return codes && isa<Float8E4M3FNType>(typeOf(codes).getElementType());
}

} // namespace

bool isUniformlyScaled(Value score) {
  auto product = score.getDefiningOp<arith::MulFOp>();
  if (!product || !isa<attn::AttentionOp>(product->getParentOp())) return false;
  const ValueRange arguments = product->getBlock()->getArguments();
  return !dependsOn(product.getRhs(), arguments.take_front()) &&
         !dependsOn(product.getRhs(), arguments.take_back(2));
}

bool takesByteWeights(attn::AttentionOp op) {
  const attn::Dim width = typeOf(op.getValue()).getDim(attn::kColumn);
  return width.factor <= kMaxProductColumns && width.factor % 16 == 0 &&
         op.getReduction() == attn::Reduction::Softmax &&
         matchPattern(yielded(op.getWeight()), m_OneFloat());
}

void narrowOperands(attn::AttentionOp op, const Gpu& gpu, const FixedFields& fixed) {
  const bool hopper = gpu.family == Family::Hopper && fixed.allowsHopper();
  const Value queries = codesOf(op.getQuery()), keys = codesOf(op.getKey());
  // A cache of codes is widened, so a batch-invariant graph widens them in any layout.
  if (op->getParentOfType<attn::GraphOp>().getBatchInvariant()) return;
  if (!queries || !keys || op.getGradient() || op.getValue() == op.getKey() ||
      !raggedUsers(op).empty() || (op.getValue() && op.getValue().getDefiningOp<attn::GatherOp>()))
    return;
  const Type type = typeOf(queries).getElementType();
  if (type != typeOf(keys).getElementType() ||
      !(type.isInteger(8) || (holdsFloats(queries) && hopper)))
    return;
  op.getQueryMutable().set(queries);
  op.getKeyMutable().set(keys);
  const Value values = codesOf(op.getValue());
  if (holdsFloats(queries) && holdsFloats(values) && takesByteWeights(op))
    op.getValueMutable().assign(values);
}

} // namespace attnc
