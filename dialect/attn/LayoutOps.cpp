// Result types and verifiers of the ops for cache layouts and number formats.
#include "dialect/attn/Attn.h"

#include <llvm/ADT/SetVector.h>

using namespace mlir;

namespace attnc::attn {
namespace {

constexpr int64_t kCodeRun = 16;

/// `from` and `to` have the same rows, and the region says where each goes.
LogicalResult verifyMove(Operation* op, TensorType from, TensorType to) {
  const bool matrices = from.getRank() == 4 && to.getRank() == 4 &&
                        from.getDim(kColumn).isStatic() &&
                        from.getDim(kColumn) == to.getDim(kColumn);
  if (!matrices && (from.getRank() != 3 || to.getRank() != 3))
    return op->emitOpError(
        "moves rows between tensors of rank 3, or of rank 4 and one fixed width");
  Block& body = op->getRegion(0).front();
  const SmallVector<Type> indices(3, IntegerType::get(op->getContext(), 32));
  if (!llvm::equal(body.getArgumentTypes(), indices) || body.empty() || !isa<PlaceOp>(body.back()))
    return op->emitOpError("needs its region to take three i32, and to end in an attn.place");
  for (LookupOp lookup : body.getOps<LookupOp>())
    if (!isa<BlockArgument>(lookup.getTable()))
      return lookup.emitOpError("finds a row's place, so it can read only the graph's inputs");
  return verifyScalarOps(body);
}

} // namespace

LogicalResult GatherOp::verify() {
  const Type element = getType().getElementType();
  // A kernel stores into a cache through a gather of it, and may multiply the codes in one.
  const bool staysCodes = llvm::all_of(getResult().getUsers(), [](Operation* user) {
    return isa<AttentionOp, SelectionOp, GatherOp>(user) ||
           user->getName().getDialectNamespace() == "tile";
  });
  if (getSource().getType().getElementType() != element ||
      !(isHalf(element) || element.isF32() || (isByte(element) && staysCodes)))
    return emitOpError("takes and gives f16, bf16 or f32 alike; dequantize 8-bit tensors first");
  if (failed(verifyMove(*this, getSource().getType(), getType()))) return failure();
  return placeOf(*this).getLength() ? emitOpError("takes no length; bound the keys by a mask")
                                    : success();
}

LogicalResult ScatterOp::verify() {
  const Type from = getInput().getType().getElementType(), to = getType().getElementType();
  if (!(isHalf(from) || from.isF32()) || !(isHalf(to) || to.isF32() || isByte(to)))
    return emitOpError("puts f16, bf16 or f32 into one of those, or into an 8-bit type");
  if (getType().getRank() == 3 && !to.isF32()) return emitOpError("gives f32 where it has rank 3");
  if (failed(verifyMove(*this, getInput().getType(), getType()))) return failure();
  const Value target = getTarget();
  if (target &&
      (!isa<BlockArgument>(target) || !target.hasOneUse() || target.getType() != getType()))
    return emitOpError("updates an input of the result's type that has no other use; read the "
                       "updated tensor through the result");
  if (target && getZeros()) return emitOpError("takes `into` or `zeros`, not both");
  if (target && llvm::any_of(getResult().getUsers(), llvm::IsaPred<ReturnOp>))
    return emitOpError("updates the caller's tensor in place; don't return it too");

  llvm::SetVector<Value> sources;
  if (const Value length = placeOf(*this).getLength()) sources.insert(length);
  for (size_t n = 0; n < sources.size(); ++n) {
    if (llvm::is_contained(getBody()->getArguments().drop_front(), sources[n]))
      return emitOpError("needs a length that depends on the batch alone");
    if (Operation* op = sources[n].getDefiningOp()) sources.insert_range(op->getOperands());
  }
  return success();
}

void ScatterOp::getEffects(SmallVectorImpl<MemoryEffects::EffectInstance>& effects) {
  if (getTarget()) effects.emplace_back(MemoryEffects::Write::get());
}

LogicalResult DequantizeOp::inferReturnTypes(MLIRContext* context, std::optional<Location> at,
                                             Adaptor op, SmallVectorImpl<Type>& results) {
  const auto codes = dyn_cast<TensorType>(op.getCodes().getType());
  if (!codes || codes.getRank() != 4 || !isByte(codes.getElementType()) ||
      !codes.getDim(kColumn).isStatic() || !isHalf(op.getTo()))
    return emitOptionalError(at, "attn.dequantize turns 8-bit codes, of rank 4 and a fixed width, "
                                 "into f16 or bf16");
  const auto bits = static_cast<int64_t>(op.getBits().value_or(8));
  if (codes.getElementType().isUnsignedInteger() ? bits != 4 && bits != 6 : bits != 8)
    return emitOptionalError(at, "attn.dequantize takes `bits 4` or `bits 6` for ui8, and only "
                                 "for ui8");
  const int64_t rowBits = 8 * codes.getDim(kColumn).factor;
  if (rowBits % (kCodeRun * bits) != 0 || rowBits > 8 * 1024)
    return emitOptionalError(at, "attn.dequantize needs a multiple of ", kCodeRun,
                             " codes in a row, and at most 1024 bytes");
  SmallVector<Dim> shape(codes.getShape());
  shape.back() = {rowBits / bits};
  if (op.getScales()) {
    const auto scales = dyn_cast<TensorType>(op.getScales().getType());
    if (!scales || scales.getShape().drop_back() != codes.getShape().drop_back() ||
        !(isHalf(scales.getElementType()) || scales.getElementType().isF32() ||
          scales.getElementType().isUnsignedInteger(8)) ||
        !scales.getDim(kColumn).isStatic() ||
        shape.back().factor % (kCodeRun * scales.getDim(kColumn).factor) != 0)
      return emitOptionalError(at,
                               "attn.dequantize needs float scales for each row, that cut it "
                               "into groups of a multiple of ",
                               kCodeRun, " codes");
  }
  if (op.getTail()) {
    const auto tail = dyn_cast<TensorType>(op.getTail().getType());
    if (!tail || !op.getScales() || tail.getShape().drop_back() != codes.getShape().drop_back() ||
        tail.getElementType() != op.getTo() || !tail.getDim(kColumn).isStatic() ||
        (tail.getDim(kColumn).factor | shape.back().factor) % 64 != 0)
      return emitOptionalError(at,
                               "attn.dequantize takes a tail of its result's type for each row, "
                               "after scaled codes; each is a multiple of 64 columns wide");
    shape.back().factor += tail.getDim(kColumn).factor;
  }
  results.push_back(TensorType::get(context, shape, op.getTo()));
  return success();
}

} // namespace attnc::attn
