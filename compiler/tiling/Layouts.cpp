#include "compiler/tiling/Layouts.h"

#include <mlir/Dialect/Utils/StaticValueUtils.h>

using namespace mlir;

namespace attnc {
namespace {

std::string rowsName(Value tensor) { return (nameOf(tensor) + "Rows").str(); }

} // namespace

Value newBuffer(Builder& host, Value tensor) {
  auto graph = tensor.getDefiningOp()->getParentOfType<attn::GraphOp>();
  StringRef name = "temporary";
  for (OpOperand& use : tensor.getUses())
    if (isa<attn::ReturnOp>(use.getOwner()))
      name = cast<StringAttr>(graph.getOutputNames()[use.getOperandNumber()]).getValue();
  return host.make<tile::BufferOp>(name, tensor.getType(), Value());
}

attn::TensorType Packing::packed(attn::TensorType type) const {
  SmallVector<attn::Dim> shape(type.getShape());
  shape[attn::kHead].factor /= group;
  shape[attn::kRow].factor *= group;
  return attn::TensorType::get(type.getContext(), shape, type.getElementType());
}

Place Packing::unpacked(Builder& b, Place place) const {
  if (group == 1) return place;
  const Value member = attn::RemainderOp::create(b, place.row, b.i32(group));
  return {place.batch, b.add(b.mul(place.head, group), member),
          b.fold<arith::FloorDivSIOp>(place.row, b.i32(group))};
}

void Packing::apply(Region& region) const {
  if (group == 1) return;
  const ValueRange indices = region.getArguments().take_back(4);
  const Value head = indices[attn::kHead], row = indices[attn::kRow];
  SmallVector<OpOperand*> uses;
  for (const Value index : {head, row})
    for (OpOperand& use : index.getUses()) uses.push_back(&use);
  Builder b(named("", region.getLoc()), &region.front(), region.front().begin());
  const Place own = unpacked(b, {indices[attn::kBatch], head, row});
  for (OpOperand* use : uses) {
    // What belongs to the whole group stays the same for a tile.
    Operation* user = use->getOwner();
    if (isa<arith::DivUIOp, arith::FloorDivSIOp>(user) && use->get() == head &&
        getConstantIntValue(user->getOperand(1)) == group)
      user->replaceAllUsesWith(ValueRange(head));
    else
      use->set(use->get() == head ? own.head : own.row);
  }
}

Value loadable(Builder& host, Value tensor, Packing packing) {
  SmallVector<attn::GatherOp> chain;
  Value source = tensor;
  for (; source.getDefiningOp<attn::GatherOp>(); source = chain.back().getSource())
    chain.push_back(source.getDefiningOp<attn::GatherOp>());
  if (packing.group == 1 && chain.size() == (isView(tensor) ? 1U : 0U)) return tensor;
  return makeGather(host, rowsName(tensor), source, packing.packed(typeOf(tensor)), [&](Place at) {
    at = packing.unpacked(host, at);
    Value exists = host.boolean(true);
    for (attn::GatherOp gather : chain) {
      if (gather != chain.front()) exists = host.both(isInside(host, at, gather.getType()), exists);
      at = placeIn(host, gather, at);
    }
    return onlyIf(host, exists, at);
  });
}

Destinations::Destinations(Builder& host, Operation* op, Packing packing, bool asGathers)
    : op_(op) {
  for (const Value result : op->getResults()) {
    auto through = [&](Value tensor, attn::ScatterOp scatter) {
      const attn::TensorType type =
          packing.packed(typeOf(result)).withElementType(typeOf(tensor).getElementType());
      return makeGather(host, rowsName(tensor), tensor, type, [&](Place at) {
        at = packing.unpacked(host, at);
        if (!scatter) return at;
        const Value taken = host.less(at.row, lengthIn(host, scatter, at.batch));
        return onlyIf(host, taken, placeIn(host, scatter, at));
      });
    };
    Values& targets = targets_.emplace_back();
    for (attn::ScatterOp scatter : op->getBlock()->getOps<attn::ScatterOp>()) {
      if (scatter.getInput() != result) continue;
      const Value tensor = scatter.getTarget() ? scatter.getTarget() : newBuffer(host, scatter);
      if (scatter.getZeros()) zeroed_.emplace_back(scatter, tensor);
      replacements_.emplace_back(scatter, tensor);
      targets.push_back(through(tensor, scatter));
    }
    if (!targets.empty() && targets.size() == result.getNumUses()) continue;
    const Value buffer = newBuffer(host, result);
    replacements_.emplace_back(result, buffer);
    targets.push_back(asGathers || packing.group > 1 ? through(buffer, {}) : buffer);
  }
}

void Destinations::clear(Builder& host, WorkList* list) {
  for (auto [scatter, buffer] : zeroed_)
    if (list == nullptr || !list->clearsAround(scatter, buffer))
      tile::ClearOp::create(host, buffer);
}

void Destinations::replace() {
  for (auto [old, tensor] : replacements_) {
    old.replaceAllUsesWith(tensor);
    if (old.getDefiningOp() != op_) old.getDefiningOp()->erase();
  }
  op_->erase();
}

} // namespace attnc
