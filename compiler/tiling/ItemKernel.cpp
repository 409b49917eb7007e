#include "compiler/tiling/ItemKernel.h"

using namespace mlir;

namespace attnc {
namespace {

StringRef outputName(OpResult result) {
  auto graph = result.getOwner()->getParentOfType<attn::GraphOp>();
  for (OpOperand& use : result.getUses())
    if (isa<attn::ReturnOp>(use.getOwner()))
      return cast<StringAttr>(graph.getOutputNames()[use.getOperandNumber()]).getValue();
  return "temporary";
}

} // namespace

ItemKernel::ItemKernel(Operation* op) : b(named("", op->getLoc()), op), op_(op) {
  for (const OpResult result : op->getResults())
    buffers_.push_back(b.make<tile::BufferOp>(outputName(result), result.getType(), Value()));
}

void ItemKernel::enter(tile::ScheduleAttr schedule, attn::TensorType type, int64_t step) {
  const Value batches = b.size(type.getDim(attn::kBatch));
  const Value heads = b.size(type.getDim(attn::kHead));
  const Value length = b.size(type.getDim(attn::kRow));
  auto kernel = tile::KernelOp::create(b, schedule, Value(), 1, IntegerAttr());
  b.enter(kernel.getBodyRegion());
  auto items = tile::ItemsOp::create(b, batches, setName(heads, "heads"), length, step, Value());
  item_ = b.enter(items.getBodyRegion(), {"batch", "head", "row", "rowEnd"});
  step_ = step;
  rows = {item_->getArgument(0), item_->getArgument(1), item_->getArgument(2),
          b.make<arith::SubIOp>("lastRow", item_->getArgument(3), b.i32(1)), step};
}

Value ItemKernel::rowIndices() {
  return b.make<tile::IotaOp>("rows", b.tileType(step_, 1, b.getI32Type()), rows.first);
}

Value ItemKernel::map(StringRef name, const RegionMap& what) {
  const RegionIndices& indices = what.indices;
  Block& region = *cast<BlockArgument>(indices.batch).getOwner();
  IRMapping mapping;
  mapping.map(indices.batch, rows.batch);
  mapping.map(indices.head, rows.head);
  for (const auto& [formal, actual] : what.scalars) mapping.map(formal, actual);

  // A look-up that is the same for the whole item is made once, before any loop.
  Values varying(region.getArguments());
  llvm::erase_if(varying, [&](Value x) { return x == indices.batch || x == indices.head; });
  for (attn::LookupOp lookup : region.getOps<attn::LookupOp>()) {
    if (dependsOn(lookup, varying) || !dependsOn(what.value, lookup.getResult())) continue;
    const Builder::Guard guard(b);
    b.setInsertionPointToStart(item_);
    IRMapping once;
    once.map(Values{indices.batch, indices.head}, Values{rows.batch, rows.head});
    mapping.map(lookup.getResult(), b.cloneSlice(lookup, region, once));
  }

  Values formals, inputs;
  int64_t rowsCovered = 1, columnsCovered = 1;
  auto add = [&](Value formal, Value tile) {
    formals.push_back(formal);
    inputs.push_back(tile);
    rowsCovered = std::max(rowsCovered, tile::matrixOf(tile).rows);
    columnsCovered = std::max(columnsCovered, tile::matrixOf(tile).columns);
  };
  auto needs = [&](Value formal) { return dependsOn(what.value, formal, &mapping); };
  for (const auto& [formal, tile] : what.tiles)
    if (needs(formal)) add(formal, tile);
  if (needs(indices.row) || rowsCovered == 1) add(indices.row, rowIndices());
  if (what.columns == 1)
    mapping.map(indices.column, what.firstColumn);
  else if (needs(indices.column) || columnsCovered == 1)
    add(indices.column, b.make<tile::IotaOp>("columns", b.tileType(1, what.columns, b.getI32Type()),
                                             what.firstColumn, what.wide));
  auto body = [&](ValueRange x) {
    mapping.map(formals, x);
    return b.cloneSlice(what.value, region, mapping);
  };
  return b.map(name, inputs, body, what.element).getResult();
}

void ItemKernel::store(Value tile, size_t result, Value column, bool wide) {
  tile::StoreOp::create(b, tile, buffers_[result], rows.batch, rows.head, rows.first, column, wide);
}

void ItemKernel::finish() {
  op_->replaceAllUsesWith(buffers_);
  op_->erase();
}

} // namespace attnc
