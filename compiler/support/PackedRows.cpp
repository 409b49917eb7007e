#include "compiler/support/PackedRows.h"

#include <mlir/Dialect/Utils/StaticValueUtils.h>

using namespace mlir;

namespace attnc {
namespace {

bool isNotNegative(Value value, int depth = 0) {
  if (const std::optional<int64_t> known = getConstantIntValue(value)) return *known >= 0;
  Operation* op = value.getDefiningOp();
  if (!isa_and_present<arith::MinSIOp, arith::MaxSIOp>(op)) return isa_and_present<attn::DimOp>(op);
  const auto count = llvm::count_if(
      op->getOperands(), [&](Value x) { return depth < 4 && isNotNegative(x, depth + 1); });
  return count >= (isa<arith::MinSIOp>(op) ? 2 : 1);
}

/// `length`, where a batch is `row < length ? 0 : -1`.
Value lengthBehind(Value batch, Value row) {
  auto choice = batch.getDefiningOp<arith::SelectOp>();
  auto test = choice ? choice.getCondition().getDefiningOp<arith::CmpIOp>() : nullptr;
  const bool matches = test && test.getPredicate() == arith::CmpIPredicate::slt &&
                       test.getLhs() == row && !dependsOn(test.getRhs(), row) &&
                       isZeroInteger(choice.getTrueValue()) &&
                       isConstantIntValue(choice.getFalseValue(), -1);
  return matches ? test.getRhs() : Value();
}

} // namespace

std::optional<PackedRows> PackedRows::of(Value tensor) {
  PackedRows rows;
  rows.mover_ = tensor.getDefiningOp();
  if (!isa_and_present<attn::GatherOp, attn::ScatterOp>(rows.mover_) || isView(rows.stored()) ||
      typeOf(tensor).getRank() != 4 || !typeOf(rows.stored()).getDim(attn::kBatch).isOne())
    return std::nullopt;
  const Value row = rows.mover_->getRegion(0).getArgument(attn::kRow);
  attn::PlaceOp place = attn::placeOf(rows.mover_);
  auto sum = place.getRow().getDefiningOp<arith::AddIOp>();
  if (!sum || !llvm::is_contained(sum->getOperands(), row)) return std::nullopt;
  rows.start_ = sum.getLhs() == row ? sum.getRhs() : sum.getLhs();
  rows.length_ = place.getLength() ? place.getLength() : lengthBehind(place.getBatch(), row);
  const bool hasOneBatch = isZeroInteger(place.getBatch()) || (rows.length_ && !place.getLength());
  if (!hasOneBatch || dependsOn(place.getHead(), row) || dependsOn(rows.start_, row) ||
      !isNotNegative(rows.start_))
    return std::nullopt;
  return rows;
}

Value PackedRows::stored() const {
  return isa<attn::GatherOp>(mover_) ? mover_->getOperand(0) : mover_->getResult(0);
}

PackedRows::Span PackedRows::spanOf(Builder& b, Place at, Value limit) const {
  Block& body = mover_->getRegion(0).front();
  IRMapping mapping;
  mapping.map(body.getArguments(), at.values());
  auto clone = [&](Value value) { return b.cloneSlice(value, body, mapping); };
  const Value all = b.size(typeOf(stored()).getDim(attn::kRow));
  const Value start = b.min(clone(start_), all);
  Value count = b.sub(all, start);
  if (length_) count = b.min(count, clone(length_));
  if (limit) count = b.min(count, limit);
  return {clone(attn::placeOf(mover_).getHead()), b.add(start, at.row),
          setName(b.add(start, b.max(count, b.i32(0))), "end")};
}

bool fillsOneBuffer(Operation* op) {
  auto scatter = op->hasOneUse() ? dyn_cast<attn::ScatterOp>(*op->user_begin()) : nullptr;
  return scatter
             ? !scatter.getTarget() && PackedRows::of(scatter) && packs(scatter, scatter.getType())
             : llvm::none_of(op->getUsers(), llvm::IsaPred<attn::ScatterOp>);
}

} // namespace attnc
