#include "compiler/tiling/ItemKernel.h"

#include <mlir/Dialect/Utils/StaticValueUtils.h>

using namespace mlir;

namespace attnc {
namespace {

/// Whether a place is one of a row of the table plus the column, clamped to that row.
bool followsColumn(Region& place) {
  const Value column = indicesOf(place).column;
  auto sum = yielded(place).getDefiningOp<arith::AddIOp>();
  auto wide = sum ? sum.getRhs().getDefiningOp<arith::ExtSIOp>() : nullptr;
  auto raised = wide ? wide.getIn().getDefiningOp<arith::MaxSIOp>() : nullptr;
  auto lowered = raised ? raised.getLhs().getDefiningOp<arith::MinSIOp>() : nullptr;
  return lowered && lowered.getLhs() == column && isZeroInteger(raised.getRhs()) &&
         !dependsOn(sum.getLhs(), column) && sum.getLhs().getDefiningOp<arith::MulIOp>();
}

} // namespace

Value fromLookedUp(Builder& b, Value element, Type type) {
  return type == element.getType() || !type.isInteger(1)
             ? element
             : b.fold<arith::CmpFOp>(arith::CmpFPredicate::ONE, element, b.f32(0));
}

ItemKernel::ItemKernel(Operation* op, Packing packing, bool asGathers)
    : b(named("", op->getLoc()), op), op_(op), packing_(packing),
      destinations_(b, op, packing, asGathers) {}

Value ItemKernel::lengthOf(Value batch) {
  Value longest;
  for (const attn::ScatterOp scatter : raggedUsers(op_)) {
    const Value own = b.mul(lengthIn(b, scatter, batch), packing_.group);
    longest = longest ? b.max(longest, own) : own;
  }
  return longest ? longest : b.size(type_.getDim(attn::kRow));
}

void ItemKernel::enter(tile::ScheduleAttr schedule, attn::TensorType type, int64_t step,
                       const Splitting& splitting, Value headSplits) {
  type_ = packing_.packed(type);
  step_ = step;
  const Value heads = b.size(type_.getDim(attn::kHead));
  if (const bool ragged = !raggedUsers(op_).empty(); ragged || splitting.finestOf)
    list_.emplace(
        b,
        WorkList::Sizes{b.size(type_.getDim(attn::kBatch)), heads, b.size(type_.getDim(attn::kRow)),
                        ragged, step},
        [this](Value batch) { return lengthOf(batch); }, splitting);
  destinations_.clear(b, list_ ? &*list_ : nullptr);
  open(schedule, headSplits ? b.mul(heads, headSplits) : heads, headSplits);
}

void ItemKernel::enterAgain(tile::ScheduleAttr schedule, Value wanted) {
  b.setInsertionPointAfter(kernel_);
  open(schedule, b.mul(b.size(type_.getDim(attn::kHead)), wanted), Value());
}

void ItemKernel::open(tile::ScheduleAttr schedule, Value heads, Value headSplits) {
  setName(heads, "heads");
  const Value batches = list_ ? list_->mostItems : b.size(type_.getDim(attn::kBatch));
  const Value all = list_ ? b.i32(step_) : b.size(type_.getDim(attn::kRow));
  kernel_ = tile::KernelOp::create(b, schedule, Value(), 1, IntegerAttr());
  b.enter(kernel_.getBodyRegion());
  auto items = tile::ItemsOp::create(b, batches, heads, all, step_, list_ ? list_->items : Value(),
                                     Value(), headSplits);
  item_ = b.enter(items.getBodyRegion(), {"batch", "head", "row", "rowEnd"});
  const ValueRange at = item_->getArguments();
  Value head = at[1];
  if (headSplits) {
    head = setName(b.div(at[1], headSplits), "ownHead");
    headSplit = setName(b.sub(at[1], b.mul(head, headSplits)), "headSplit");
  }
  auto before = [&](Value end) { return b.make<arith::SubIOp>("lastRow", end, b.i32(1)); };
  const WorkList::Entry entry = list_ ? list_->entry(b, at[0]) : WorkList::Entry();
  begun_ = item_->empty() ? nullptr : &item_->back();
  if (!list_) {
    length = all;
    rows = {at[0], head, at[2], before(at[3]), step_};
    return;
  }
  length = lengthOf(entry.batch);
  const Value first = setName(b.mul(entry.tile, step_), "tileRow");
  rows = {entry.batch, head, setName(b.add(first, at[2]), "firstRow"),
          before(b.min(b.add(first, at[3]), length)), step_};
  if (!entry.splits) return;
  tileRows = {entry.batch, head, first, before(b.min(b.add(first, step_), length)), step_};
  split = entry.split;
  splits = entry.splits;
  partial_ = entry.partial;
}

void ItemKernel::markFront() {
  cast<tile::ItemsOp>(item_->getParentOp()).setFront(true);
  if (list_) list_->markFront();
}

void ItemKernel::markMask(bool triangular, bool sliding) {
  auto items = cast<tile::ItemsOp>(item_->getParentOp());
  items.setTriangular(triangular && !sliding);
  items.setSliding(sliding);
}

Value ItemKernel::goInWaves(int64_t ctas, Value drifts) {
  if (list_) return {};
  auto items = cast<tile::ItemsOp>(item_->getParentOp());
  Builder host = this->host();
  const Value one = host.i32(1),
              heads = host.max(host.mul(items.getBatches(), items.getHeads()), one);
  const Value all =
      host.mul(heads, host.fold<arith::CeilDivSIOp>(items.getRows(), host.i32(step_)));
  const Value groups =
      host.max(host.div(host.add(host.div(all, host.i32(ctas)), 1), host.i32(2)), one);
  const Value wanted = host.div(heads, groups);
  const Value together =
      setName(host.max(drifts ? host.mul(wanted, host.sub(one, drifts)) : wanted, one), "together");
  const Value first =
      host.sub(host.add(heads, together), host.mul(host.div(heads, together), together));
  items.getTogetherMutable().assign(together);

  const ValueRange at = item_->getArguments();
  const Value head = b.add(b.mul(at[0], items.getHeads()), at[1]), isFirst = b.less(head, first);
  const Value place = b.add(b.mul(b.div(at[2], b.i32(step_)), b.select(isFirst, first, together)),
                            b.select(isFirst, head, b.rem(b.sub(head, first), together)));
  return setName(b.div(place, b.i32(ctas)), "wave");
}

void ItemKernel::clear(Destinations& others) {
  Builder before = host();
  others.clear(before, list_ ? &*list_ : nullptr);
}

Value ItemKernel::rowIndices() {
  return b.make<tile::IotaOp>("rows", b.tileType(step_, 1, b.getI32Type()), rows.first);
}

RegionMap::Pairs ItemKernel::lookUpTiles(Region& region, ValueRange roots, Value column,
                                         int64_t columns, Value head) {
  constexpr size_t kMost = 2; // that the registers hold
  const RegionIndices at = indicesOf(region);
  IRMapping first;
  first.map(Values{at.batch, at.head, at.row, at.column},
            Values{rows.batch, head ? head : rows.head, rows.first, column});
  Values varying(region.getArguments().drop_back(4));
  varying.append({at.row, at.column});
  auto follows = [&](Value index, Value own) {
    auto sum = index.getDefiningOp<arith::AddIOp>();
    return index == own || (sum && llvm::is_contained(sum->getOperands(), own) &&
                            !dependsOn(sum.getLhs() == own ? sum.getRhs() : sum.getLhs(), varying));
  };
  RegionMap::Pairs tiles;
  for (attn::LookupOp lookup : region.getOps<attn::LookupOp>()) {
    const Values indices = lookup.getIndices();
    auto axisOf = [&](Value own) {
      return llvm::find_if(indices, [&](Value x) { return follows(x, own); }) - indices.begin();
    };
    const int64_t rowAxis = axisOf(at.row), columnAxis = axisOf(at.column);
    const Type element = tile::lookedUpTypeOf(lookup.getTable().getType());
    if (!element || tiles.size() == kMost || std::max(rowAxis, columnAxis) == std::ssize(indices) ||
        llvm::count_if(indices, [&](Value x) { return dependsOn(x, varying); }) != 2 ||
        llvm::none_of(roots, [&](Value root) { return dependsOn(root, lookup.getResult()); }))
      continue;
    const Values corner = llvm::map_to_vector(
        indices, [&](Value x) { return b.cloneSlice(x, region.front(), first); });
    tiles.emplace_back(lookup,
                       b.make<tile::LookupOp>((nameOf(lookup.getTable()) + "Tile").str(),
                                              b.tileType(step_, columns, element),
                                              lookup.getTable(), corner, rowAxis, columnAxis));
  }
  return tiles;
}

Value ItemKernel::map(StringRef name, const RegionMap& what) {
  const RegionIndices& indices = what.indices;
  Block& region = *cast<BlockArgument>(indices.batch).getOwner();
  IRMapping mapping;
  mapping.map(indices.batch, rows.batch);
  mapping.map(indices.head, what.head ? what.head : rows.head);
  for (const auto& [formal, actual] : what.scalars) mapping.map(formal, actual);

  // A look-up that is the same for the whole item is made once, before any loop.
  Values varying(region.getArguments());
  llvm::erase_if(varying,
                 [&](Value x) { return x == indices.batch || (x == indices.head && !what.head); });
  for (attn::LookupOp lookup : region.getOps<attn::LookupOp>()) {
    if (dependsOn(lookup, varying) || !dependsOn(what.value, lookup.getResult())) continue;
    const Builder::Guard guard(b);
    if (begun_ != nullptr)
      b.setInsertionPointAfter(begun_);
    else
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
  // What lies behind a value that a tile stands for isn't needed.
  auto needs = [&](Value formal) {
    IRMapping given = mapping;
    for (const auto& [other, tile] : what.tiles)
      if (other != formal) given.map(other, tile);
    return dependsOn(what.value, formal, &given);
  };
  for (const auto& [formal, tile] : what.tiles)
    if (needs(formal)) add(formal, tile);
  if (needs(indices.row) || (rowsCovered == 1 && !what.oneRow)) add(indices.row, rowIndices());
  if (what.columns == 1)
    mapping.map(indices.column, what.firstColumn);
  else if (needs(indices.column) || columnsCovered == 1)
    add(indices.column, b.make<tile::IotaOp>("columns", b.tileType(1, what.columns, b.getI32Type()),
                                             what.firstColumn, what.wide));
  auto body = [&](ValueRange x) {
    for (auto [formal, element] : llvm::zip(formals, x))
      mapping.map(formal, fromLookedUp(b, element, formal.getType()));
    return b.cloneSlice(what.value, region, mapping);
  };
  return b.map(name, inputs, body, what.element).getResult();
}

void ItemKernel::store(Value tile, size_t result, Value column, bool wide) {
  const Value row =
      splits ? b.select(b.equal(splits, b.i32(1)), rows.first, b.size(type_.getDim(attn::kRow)))
             : rows.first;
  for (const Value target : destinations_.targetsOf(result))
    tile::StoreOp::create(b, tile, target, rows.batch, rows.head, row, column, wide);
}

void ItemKernel::scatterAdd(Value terms, const Sink& sink, Value column, bool wide) {
  RegionMap places{yielded(*sink.place),          indicesOf(*sink.place), {},  column,
                   tile::matrixOf(terms).columns, b.getI64Type(),         wide};
  // Terms past the last key are zeros, so with an element for each key nothing is clamped.
  if (auto pass = dyn_cast<attn::AttentionOp>(op_);
      pass && (sink.takesRows ||
               (followsColumn(*sink.place) && dependsOn(places.value, places.indices.row) &&
                sink.width == pass.getKey().getType().getDim(attn::kRow))))
    places.columns = 1;
  places.oneRow = places.columns > 1 && dependsOn(places.value, places.indices.column) &&
                  !dependsOn(places.value, places.indices.row);
  Value at = map("places", places);
  if (const Value copies = sink.sums.getDefiningOp<tile::BufferOp>().getTimes()) {
    const Value tile = b.div(rows.first, b.i32(step_));
    Value first = b.convert(b.rem(b.add(rows.batch, tile), copies), b.getI64Type());
    for (const attn::Dim dim : typeOf(sink.sums).getShape())
      first = b.mul(first, b.convert(b.size(dim), b.getI64Type()));
    at = b.map("places", at, [&](ValueRange x) { return b.add(x[0], first); }).getResult();
  }
  tile::AtomicAddOp::create(b, terms, at, sink.sums, sink.largest);
}

void ItemKernel::storeSplit(Value output, Value shift, Value total, int64_t width,
                            Region& epilogue) {
  if (!list_) return;
  Builder host = this->host();
  // The tile's rows go to the end of its place, so that those past its last fall outside.
  const Value spare = b.sub(b.add(tileRows.first, step_ - 1), tileRows.last);
  const Value row =
      b.select(b.equal(splits, b.i32(1)), b.i32(step_), b.add(spare, item_->getArgument(2)));
  auto leave = [&](StringRef name, Value tile, ArrayRef<attn::Dim> columns) -> Value {
    SmallVector<attn::Dim> shape{{1}, type_.getDim(attn::kHead), {step_}};
    llvm::append_range(shape, columns);
    const Value buffer = host.make<tile::BufferOp>(
        name, attn::TensorType::get(b.getContext(), shape, b.getF32Type()), list_->mostPartials);
    tile::StoreOp::create(b, tile, buffer, partial_, rows.head, row, b.i32(0), false);
    return buffer;
  };
  const Values partials{leave("partialOutputs", output, attn::Dim{width}),
                        leave("partialShifts", shift, {}), leave("partialTotals", total, {})};

  Values targets;
  for (size_t result = 0; result < op_->getNumResults(); ++result)
    for (const Value target : destinations_.targetsOf(result))
      targets.push_back(isView(target) ? target
                                       : makeGather(host, (nameOf(target) + "Rows").str(), target,
                                                    typeOf(target), [](Place at) { return at; }));
  host.setInsertionPointAfter(kernel_);
  tile::MergeOp merge = list_->merge(host, partials, targets);
  IRMapping mapping;
  epilogue.cloneInto(&merge.getEpilogue(), mapping);
  Operation& end = merge.getEpilogue().front().back();
  host.setInsertionPoint(&end);
  tile::YieldOp::create(host, end.getOperand(0));
  end.erase();
}

void ItemKernel::finish() { destinations_.replace(); }

} // namespace attnc
