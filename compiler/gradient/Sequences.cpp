#include "compiler/gradient/Sequences.h"

#include "compiler/analysis/FusedPasses.h"
#include "compiler/support/Places.h"

using namespace mlir;

namespace attnc::gradient {
namespace {

Refusal notPacked(Operation* op) {
  return {op->getLoc(), "gradients pass through packed sequences of known lengths, but not through "
                        "caches, keys with descales, or other gathered rows"};
}

attn::TensorType withSizesOf(attn::TensorType type, attn::TensorType other) {
  return resized(resized(type, attn::kBatch, other.getDim(attn::kBatch)), attn::kRow,
                 other.getDim(attn::kRow));
}

} // namespace

Sequences::Sequences(Operation* mover, attn::TensorType spread, attn::TensorType packed,
                     Length length)
    : mover_(mover), spread_(spread), packed_(packed), length_(std::move(length)) {
  if (!length_ || !packs(mover, packed)) throw notPacked(mover);
}

Sequences Sequences::ofOperand(Value operand, Length length) {
  auto gather = operand.getDefiningOp<attn::GatherOp>();
  if (!gather) return {};
  if (isView(gather.getSource())) throw notPacked(gather);
  return {gather, gather.getType(), gather.getSource().getType(), std::move(length)};
}

Sequences Sequences::ofResults(Operation* op) {
  if (llvm::none_of(op->getUsers(), llvm::IsaPred<attn::ScatterOp>)) return {};
  SmallVector<attn::ScatterOp> scatters = raggedUsers(op);
  if (scatters.empty() ||
      llvm::any_of(op->getResults(), [](Value x) { return x.hasNUsesOrMore(2); }))
    throw notPacked(op);
  const attn::ScatterOp first = scatters.front();
  for (attn::ScatterOp scatter : scatters)
    if (!areAlike(scatter.getBodyRegion(), first->getRegion(0)) ||
        scatter.getType().getDim(attn::kRow) != typeOf(first->getResult(0)).getDim(attn::kRow))
      throw notPacked(scatter);
  return {first, typeOf(op->getResult(0)), typeOf(first->getResult(0)),
          [first](Builder& b, Value batch) { return lengthIn(b, first, batch); }};
}

Value Sequences::stored(Value tensor) {
  if (!tensor) return {};
  if (auto gather = tensor.getDefiningOp<attn::GatherOp>()) return gather.getSource();
  if (isa_and_present<attn::AttentionOp, attn::RowsOp>(tensor.getDefiningOp()))
    for (Operation* user : tensor.getUsers())
      if (isa<attn::ScatterOp>(user)) return user->getResult(0);
  return tensor;
}

Value Sequences::spread(Builder& host, Value packed) const {
  if (mover_ == nullptr || !packed) return packed;
  return makeGather(host, "spread", packed, withSizesOf(typeOf(packed), spread_),
                    [&](Place at) { return placeIn(host, mover_, at); });
}

Value Sequences::pack(Builder& host, Value spread) const {
  if (mover_ == nullptr || !spread) return spread;
  auto op = host.make<attn::ScatterOp>("packed", withSizesOf(typeOf(spread), packed_), spread,
                                       Value(), /*zeros=*/true);
  const Builder::Guard guard(host);
  const ValueRange at = host.enter(op.getBodyRegion(), {"b", "h", "i"})->getArguments();
  const Place place = placeIn(host, mover_, {at[0], at[1], at[2]});
  attn::PlaceOp::create(host, place.batch, place.head, place.row, length_(host, at[0]));
  return op;
}

Value Sequences::read(Builder& b, Value packed, ValueRange at) const {
  if (mover_ == nullptr || !packed) return gradient::read(b, packed, at);
  Values place = placeIn(b, mover_, {at[0], at[1], at[2]}).values();
  place.push_back(at[3]);
  return b.select(b.less(at[attn::kRow], length_(b, at[attn::kBatch])),
                  gradient::read(b, packed, place), b.f32(0));
}

} // namespace attnc::gradient
