#include "compiler/schedule/Band.h"

#include "dialect/attn/ScalarOps.h"

#include <mlir/Dialect/Utils/StaticValueUtils.h>

using namespace mlir;

namespace attnc {

Band::Band(Builder& builder, const KernelParts& parts, const Schedule& schedule, Value instance)
    : b_(builder), parts_(parts), schedule_(schedule) {
  const Value splits = b_.i32(schedule.columnSplits);
  index_ = b_.div(instance, splits);
  rowOffset_ = setName(b_.mul(index_, schedule.bandRows), "bandOffset");
  columnPart_ = b_.rem(instance, splits);
}

// Unless the weights are split too, only an output of over 256 columns is, and no block has as many
// keys.
bool Band::isSplit(int64_t columns) const {
  return schedule_.splitsWeights() ? columns > 1 : schedule_.columnSplits > 1 && isWide(columns);
}

Value Band::columnOffset(Builder& b, int64_t columns) const {
  return isSplit(columns) ? b.mul(columnPart_, columns / schedule_.columnSplits) : b.i32(0);
}

void Band::moveColumns(Operation* op, int64_t columns) const {
  if (!isSplit(columns)) return;
  Builder b(op->getLoc(), op);
  const Value offset = columnOffset(b, columns);
  if (isa<tile::KeepColumnsOp>(op)) {
    for (OpOperand& bound : op->getOpOperands().drop_front())
      bound.set(b.map(nameOf(bound.get()), bound.get(), [&](ValueRange x) {
                   return b.sub(x[0], offset);
                 }).getResult());
    return;
  }
  if (auto add = dyn_cast<tile::AtomicAddOp>(op)) {
    const Value wide = b.convert(offset, b.getI64Type());
    auto moved = [&](ValueRange x) { return b.add(x[0], wide); };
    add.getPlacesMutable().set(b.map("places", add.getPlaces(), moved).getResult());
    return;
  }
  auto lookup = dyn_cast<tile::LookupOp>(op);
  OpOperand& first =
      lookup ? lookup.getIndicesMutable()[lookup.getColumnAxis()] : op->getOpOperands().back();
  first.set(b.add(offset, first.get()));
}

Type Band::ownPart(Type type) const {
  const auto tile = dyn_cast<tile::TileType>(type);
  if (!tile) return type;
  const int64_t columns = tile.getColumns();
  return tile::TileType::get(type.getContext(), tile.getRows() == 1 ? 1 : schedule_.bandRows,
                             isSplit(columns) ? columns / schedule_.columnSplits : columns,
                             tile.getElementType());
}

void Band::narrow(Operation* op) {
  for (OpResult result : op->getResults()) result.setType(ownPart(result.getType()));
  for (Region& region : op->getRegions())
    for (BlockArgument argument : region.getArguments())
      argument.setType(ownPart(argument.getType()));
}

void Band::begin(Item item, Item band) {
  Block& body = *tile::ItemsOp(parts_.items).getBody();
  mapping_.map(body.getArguments(), band.values());
  for (Operation& op : body) {
    if (&op == parts_.loop) break;
    if (!isa<tile::LoadOp>(op)) clone(op);
    for (const Value result : op.getResults())
      if (llvm::is_contained(parts_.placing, result))
        mapping_.map(result, parts_.recompute(b_, result, parts_.at(item)));
  }
}

Values Band::lookup(ValueRange originals) const {
  return llvm::map_to_vector(originals, [&](Value original) { return lookup(original); });
}

void Band::clone(Operation& op) {
  if (auto branch = dyn_cast<scf::IfOp>(op))
    if (const std::optional<int64_t> taken = getConstantIntValue(lookup(branch.getCondition()))) {
      Region& region = *taken != 0 ? branch.getThenRegion() : branch.getElseRegion();
      if (region.empty()) return;
      for (Operation& inner : region.front().without_terminator()) clone(inner);
      map(op.getResults(), lookup(region.front().getTerminator()->getOperands()));
      return;
    }

  // An argument that an earlier clone left mapped would be dropped from this one.
  op.walk([&](Block* block) {
    for (const Value argument : block->getArguments()) mapping_.erase(argument);
  });
  Operation* copy = b_.clone(op, mapping_);
  copy->walk([&](Operation* inner) { narrow(inner); });
  op.walk([&](Operation* inner) {
    if (auto store = dyn_cast<tile::StoreOp>(inner))
      moveColumns(mapping_.lookup(inner), store.getValue().getType().getColumns());
    else if (auto add = dyn_cast<tile::AtomicAddOp>(inner);
             add && add.getPlaces().getType().getColumns() == 1)
      moveColumns(mapping_.lookup(inner), add.getValues().getType().getColumns());
    else if (isa<tile::IotaOp, tile::LookupOp, tile::KeepColumnsOp>(inner))
      moveColumns(mapping_.lookup(inner), tile::matrixOf(inner->getResult(0)).columns);
  });
  Values folded;
  if (attn::scalarKindOf(copy) && succeeded(b_.tryFold(copy, folded)) && !folded.empty())
    map(op.getResults(), folded);
}

Value Band::streamedOperand(tile::MatmulOp matmul, Value block) {
  tile::Matrix wanted = tile::matrixOf(matmul.getB());
  auto slice = matmul.getB().getDefiningOp<tile::SliceOp>();
  auto offset = [&](Value given) { return b_.i32(getConstantIntValue(given).value_or(0)); };
  Value row = slice ? offset(slice.getRow()) : b_.i32(0);
  Value column = slice ? offset(slice.getColumn()) : b_.i32(0);
  int64_t& count = matmul.getTransposeB() ? wanted.rows : wanted.columns;
  Value& first = matmul.getTransposeB() ? row : column;
  first = b_.add(columnOffset(b_, count), first);
  if (isSplit(count)) count /= schedule_.columnSplits;
  const auto type = tile::SharedType::get(b_.getContext(), wanted.rows, wanted.columns,
                                          tile::matrixOf(block).elementType);
  return b_.make<tile::SliceOp>(nameOf(block), type, block, row, column);
}

} // namespace attnc
