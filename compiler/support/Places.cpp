#include "compiler/support/Places.h"

#include <mlir/Dialect/Utils/StaticValueUtils.h>
#include <mlir/IR/Matchers.h>

#include <numeric>

using namespace mlir;

namespace attnc {

Place placeIn(Builder& b, Operation* mover, Place at) {
  Block& body = mover->getRegion(0).front();
  IRMapping mapping;
  mapping.map(body.getArguments(), at.values());
  attn::PlaceOp end = attn::placeOf(mover);
  auto clone = [&](Value index) { return b.cloneSlice(index, body, mapping); };
  return {clone(end.getBatch()), clone(end.getHead()), clone(end.getRow())};
}

bool packs(Operation* mover, attn::TensorType packed) {
  const ValueRange at = mover->getRegion(0).getArguments();
  attn::PlaceOp place = attn::placeOf(mover);
  auto row = place.getRow().getDefiningOp<arith::AddIOp>();
  if (!packed.getDim(attn::kBatch).isOne() || !matchPattern(place.getBatch(), m_Zero()) ||
      place.getHead() != at[attn::kHead] || !row ||
      !llvm::is_contained(row->getOperands(), at[attn::kRow]))
    return false;
  return !dependsOn(row.getLhs() == at[attn::kRow] ? row.getRhs() : row.getLhs(), at.drop_front());
}

Value lengthIn(Builder& b, attn::ScatterOp scatter, Value batch) {
  const Value all = b.size(scatter.getInput().getType().getDim(attn::kRow));
  const Value given = attn::placeOf(scatter).getLength();
  if (!given) return all;
  IRMapping mapping;
  mapping.map(scatter.getBody()->getArgument(0), batch);
  return b.max(b.min(b.cloneSlice(given, *scatter.getBody(), mapping), all), b.i32(0));
}

SmallVector<attn::ScatterOp> raggedUsers(Operation* op) {
  SmallVector<attn::ScatterOp> scatters;
  for (Operation* user : op->getUsers()) {
    auto scatter = dyn_cast<attn::ScatterOp>(user);
    if (!scatter || !attn::placeOf(scatter).getLength()) return {};
    scatters.push_back(scatter);
  }
  llvm::sort(scatters, [](Operation* a, Operation* c) { return a->isBeforeInBlock(c); });
  return scatters;
}

Value isInside(Builder& b, Place place, attn::TensorType type) {
  Value inside = b.boolean(true);
  for (auto [index, dim] : llvm::zip(place.values(), type.getShape()))
    inside = b.both(b.compare(Builder::Predicate::ult, index, b.size(dim)), inside);
  return inside;
}

Place onlyIf(Builder& b, Value condition, Place place) {
  return {b.select(condition, place.batch, b.i32(-1)), place.head, place.row};
}

Value makeGather(Builder& b, StringRef name, Value source, attn::TensorType type,
                 function_ref<Place(Place)> find) {
  auto op = b.make<attn::GatherOp>(name, type, source);
  const Builder::Guard guard(b);
  const ValueRange at = b.enter(op.getBodyRegion(), {"b", "h", "i"})->getArguments();
  const Place place = find({at[0], at[1], at[2]});
  attn::PlaceOp::create(b, place.batch, place.head, place.row, Value());
  return op;
}

bool isSlowToFind(Value tensor) {
  auto gather = tensor.getDefiningOp<attn::GatherOp>();
  if (!gather || isDequantized(tensor)) return isView(tensor);
  return llvm::any_of(gather.getBody()->getOps<attn::LookupOp>(), [&](attn::LookupOp lookup) {
    return dependsOn(lookup, gather.getBody()->getArgument(attn::kRow));
  });
}

int64_t runOf(attn::GatherOp gather, int64_t rows) {
  // Within a run, a value stays the same or rises with the row. Any other has no entry.
  const Value row = gather.getBody()->getArgument(attn::kRow);
  DenseMap<Value, int> slopes{{row, 1}};
  auto slopeOf = [&](Value value) {
    if (!dependsOn(value, row)) return 0;
    return slopes.contains(value) ? slopes[value] : -1;
  };
  for (Operation& op : gather.getBody()->without_terminator()) {
    const auto in = llvm::map_to_vector(op.getOperands(), slopeOf);
    const bool divides = isa<arith::FloorDivSIOp, arith::DivSIOp, arith::DivUIOp>(op);
    const bool wraps = isa<attn::RemainderOp, arith::RemSIOp, arith::RemUIOp>(op);
    if (llvm::all_of(in, [](int slope) { return slope == 0; })) {
      slopes[op.getResult(0)] = 0;
    } else if (isa<arith::AddIOp>(op) && in[0] + in[1] == 1 && in[0] * in[1] == 0) {
      slopes[op.getResult(0)] = 1;
    } else if ((divides || wraps) && op.getOperand(0) == row) {
      rows =
          std::gcd(rows, std::max<int64_t>(getConstantIntValue(op.getOperand(1)).value_or(1), 1));
      slopes[op.getResult(0)] = wraps ? 1 : 0;
    }
  }
  attn::PlaceOp end = attn::placeOf(gather);
  return slopeOf(end.getBatch()) == 0 && slopeOf(end.getHead()) == 0 && slopeOf(end.getRow()) == 1
             ? rows
             : 1;
}

} // namespace attnc
