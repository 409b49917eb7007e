#include "compiler/choose/Narrowing.h"

#include "compiler/choose/Attribute.h"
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

/// Null unless `tensor` is such codes, perhaps gathered.
Value codesBehind(Value tensor) {
  auto gather = tensor ? tensor.getDefiningOp<attn::GatherOp>() : nullptr;
  return gather ? codesBehind(gather.getSource()) : codesOf(tensor);
}

/// Those codes through the same gathers: as they are, or else as f16.
Value reread(OpBuilder& b, Value tensor, bool asF16) {
  auto gather = tensor.getDefiningOp<attn::GatherOp>();
  const Value source = gather ? reread(b, gather.getSource(), asF16) : codesOf(tensor);
  if (!gather && !asF16) return source;
  Operation* copy = b.clone(*tensor.getDefiningOp());
  const Type element = asF16 ? b.getF16Type() : typeOf(source).getElementType();
  copy->setOperand(0, source);
  if (!gather) cast<attn::DequantizeOp>(copy).setTo(element);
  copy->getResult(0).setType(typeOf(tensor).withElementType(element));
  return copy->getResult(0);
}

void rereadAll(attn::AttentionOp op, bool asF16) {
  OpBuilder b(op);
  const Value keys = reread(b, op.getKey(), asF16);
  op.getValueMutable().assign(op.getValue() == op.getKey() ? keys
                                                           : reread(b, op.getValue(), asF16));
  op.getKeyMutable().set(keys);
  op.getQueryMutable().set(reread(b, op.getQuery(), asF16));
}

bool isPlainSoftmax(attn::AttentionOp op) {
  return op.getReduction() == attn::Reduction::Softmax &&
         matchPattern(yielded(op.getWeight()), m_OneFloat());
}

/// For whole sequences, whose values a first pass can transpose or widen.
bool narrowInPlace(attn::AttentionOp op, bool hopper) {
  const Value queries = codesOf(op.getQuery()), keys = codesOf(op.getKey());
  if (!queries || !keys || op.getValue() == op.getKey() || !raggedUsers(op).empty() ||
      (op.getValue() && op.getValue().getDefiningOp<attn::GatherOp>()))
    return false;
  const Type type = typeOf(queries).getElementType();
  if (type != typeOf(keys).getElementType() ||
      !(type.isInteger(8) || (holdsFloats(queries) && hopper)))
    return false;
  op.getQueryMutable().set(queries);
  op.getKeyMutable().set(keys);
  const Value values = codesOf(op.getValue());
  if (holdsFloats(queries) && holdsFloats(values) && takesByteWeights(op))
    op.getValueMutable().assign(values);
  return true;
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
  // Decoding widens codes, so a batch-invariant graph does in any layout.
  if (op->getParentOfType<attn::GraphOp>().getBatchInvariant() || op.getGradient() ||
      narrowInPlace(op, hopper))
    return;
  const std::array codes{codesBehind(op.getQuery()), codesBehind(op.getKey()),
                         codesBehind(op.getValue())};
  if (llvm::is_contained(codes, Value()) || !isPlainSoftmax(op)) return;
  const std::optional<Problem> problem = problemOf(op);
  if (!problem) return;
  // Up to this size the softmax sets the speed, and e4m3 weights only add to its work.
  constexpr int kNarrow = 64;
  if (hopper && problem->keySize > kNarrow && llvm::all_of(codes, holdsFloats) &&
      isGather(op.getKey()) && isGather(op.getValue()) && !problem->sharesValues &&
      takesByteWeights(op) && !problem->isMemoryBound())
    rereadAll(op, /*asF16=*/false);
  // f16 holds every code and weight, and takes a quarter of bf16's instructions to make.
  else if (typeOf(op.getQuery()).getElementType().isBF16())
    rereadAll(op, /*asF16=*/true);
}

// An attention compares its own scores with a threshold, so they are narrowed alike.
void narrowOperands(attn::SelectionOp op) {
  const auto find = op.getRank() ? codesOf : codesBehind;
  if (!holdsFloats(find(op.getQuery())) || !holdsFloats(find(op.getKey())) ||
      op->getParentOfType<attn::GraphOp>().getBatchInvariant())
    return;
  OpBuilder b(op);
  op.getQueryMutable().set(reread(b, op.getQuery(), /*asF16=*/false));
  op.getKeyMutable().set(reread(b, op.getKey(), /*asF16=*/false));
}

} // namespace attnc
