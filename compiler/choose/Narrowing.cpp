#include "compiler/choose/Narrowing.h"

#include "compiler/support/Places.h"

#include <mlir/IR/Matchers.h>

using namespace mlir;

namespace attnc {
namespace {

/// Null unless `tensor` is 8-bit codes, widened and no more.
Value codesOf(Value tensor) {
  auto op = tensor ? tensor.getDefiningOp<attn::DequantizeOp>() : nullptr;
  return op && !op.getScales() && op.getBits().value_or(8) == 8 ? op.getCodes() : Value();
}

bool holdsFloats(Value codes) {
  return codes && isa<Float8E4M3FNType>(typeOf(codes).getElementType());
}

/// The codes of `tensor` as f16, through the same gathers. Null unless they have no scales.
Value asF16(Value tensor, Operation* before) {
  Operation* op = tensor.getDefiningOp();
  auto gather = dyn_cast_if_present<attn::GatherOp>(op);
  const Value source = gather ? asF16(gather.getSource(), before) : codesOf(tensor);
  if (!source) return {};
  OpBuilder b(before);
  Operation* copy = b.clone(*op);
  copy->setOperand(0, source);
  if (!gather) cast<attn::DequantizeOp>(copy).setTo(b.getF16Type());
  copy->getResult(0).setType(typeOf(tensor).withElementType(b.getF16Type()));
  return copy->getResult(0);
}

bool isPlainSoftmax(attn::AttentionOp op) {
  return op.getReduction() == attn::Reduction::Softmax &&
         matchPattern(yielded(op.getWeight()), m_OneFloat());
}

/// f16 holds every code, and a softmax's weights, and takes a quarter of bf16's instructions to
/// make.
void widenToF16(attn::AttentionOp op) {
  if (!op.getValue() || !isPlainSoftmax(op) || !typeOf(op.getQuery()).getElementType().isBF16())
    return;
  const Value queries = asF16(op.getQuery(), op), keys = queries ? asF16(op.getKey(), op) : Value();
  const Value values = !keys || op.getValue() == op.getKey() ? keys : asF16(op.getValue(), op);
  if (!values) return;
  op.getQueryMutable().set(queries);
  op.getKeyMutable().set(keys);
  op.getValueMutable().assign(values);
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
  return width.factor <= kMaxProductColumns && width.factor % 16 == 0 && isPlainSoftmax(op);
}

void narrowOperands(attn::AttentionOp op, const Gpu& gpu, const FixedFields& fixed) {
  const bool hopper = gpu.family == Family::Hopper && fixed.allowsHopper();
  const Value queries = codesOf(op.getQuery()), keys = codesOf(op.getKey());
  // A cache of codes is widened, so a batch-invariant graph widens them in any layout.
  if (op->getParentOfType<attn::GraphOp>().getBatchInvariant() || op.getGradient()) return;
  if (!queries || !keys || op.getValue() == op.getKey() || !raggedUsers(op).empty() ||
      (op.getValue() && op.getValue().getDefiningOp<attn::GatherOp>()))
    return widenToF16(op);
  const Type type = typeOf(queries).getElementType();
  if (type != typeOf(keys).getElementType() ||
      !(type.isInteger(8) || (holdsFloats(queries) && hopper)))
    return widenToF16(op);
  op.getQueryMutable().set(queries);
  op.getKeyMutable().set(keys);
  const Value values = codesOf(op.getValue());
  if (holdsFloats(queries) && holdsFloats(values) && takesByteWeights(op))
    op.getValueMutable().assign(values);
}

} // namespace attnc
