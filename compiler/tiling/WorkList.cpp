#include "compiler/tiling/WorkList.h"

#include "compiler/analysis/FusedGradients.h"
#include "compiler/support/Places.h"

using namespace mlir;

namespace attnc {

WorkList::WorkList(Builder& host, Value batches, Value rows, bool ragged, int64_t step,
                   function_ref<Value(Value)> lengthOf, const Splitting& splitting) {
  auto ceilDiv = [&](Value a, int64_t c) { return host.fold<arith::CeilDivSIOp>(a, host.i32(c)); };
  const Value each = ceilDiv(rows, step);
  const Value mostTiles = ragged ? host.add(each, batches) : host.mul(each, batches);
  const Value zero = host.i32(0), one = host.i32(1);
  Value mostSplit = zero, mostCuts = one;
  mostSplits = mostTiles;
  if (splitting.most > 1) {
    const Value cuts = host.max(host.div(splitting.mostBlocks, host.i32(splitting.least)), one);
    mostCuts = host.min(cuts, host.i32(splitting.most));
    mostSplits = host.mul(mostTiles, mostCuts);
    mostSplit = mostTiles;
  }
  if (splitting.most > 1 && splitting.target) {
    // One wave is sure to do where there are few tiles.
    const Value half = host.add(host.div(splitting.target, host.i32(2)), 1);
    const Value isCrowded = host.min(host.div(mostTiles, half), one);
    const Value waves = host.mul(host.mul(isCrowded, splitting.target), 5);
    mostSplits = host.min(mostSplits, host.max(splitting.target, host.add(mostTiles, waves)));
    mostSplit = host.min(mostSplit, mostSplits);
  }
  Value tileRows = host.add(mostSplit, 1), splitRows = host.add(mostSplits, 1);
  mergedEvenly = zero;
  if (splitting.most > 1 && splitting.target && !ragged) {
    const Value listed = host.min(host.max(host.add(batches, -1), zero), one);
    const Value unlisted = host.sub(one, listed);
    const Value cuts =
        host.max(host.min(mostCuts, host.div(splitting.target, host.max(each, one))), one);
    evenCuts_ = setName(host.mul(unlisted, cuts), "evenCuts");
    mergedEvenly = setName(host.mul(evenCuts_, host.min(host.add(cuts, -1), one)), "mergedEvenly");
    mostSplits = host.add(host.mul(listed, mostSplits), host.mul(evenCuts_, mostTiles));
    tileRows = host.mul(listed, tileRows);
    splitRows = setName(host.mul(listed, splitRows), "listRows");
  }
  const auto type =
      attn::TensorType::get(host.getContext(), {{1}, {tile::kListColumns}}, host.getI32Type());
  tiles = host.make<tile::BufferOp>("tiles", type, tileRows);
  splits = host.make<tile::BufferOp>("splits", type, splitRows);
  scheduler_ = tile::SchedulerOp::create(
      host, batches, tiles, splits, splitting.target ? splitting.target : zero, splitting.least,
      splitting.most, ValueRange(), /*front=*/false, /*factsCount=*/0);

  const Builder::Guard guard(host);
  Value batch = host.enter(scheduler_.getTileCount(), {"batch"})->getArgument(0);
  tile::YieldOp::create(host, host.ceilDiv(lengthOf(batch), host.i32(step)));
  batch = host.enter(scheduler_.getBlockCount(), {"batch"})->getArgument(0);
  tile::YieldOp::create(host, splitting.blocksOf ? splitting.blocksOf(batch, lengthOf(batch))
                                                 : lengthOf(batch));
}

bool WorkList::clearsAround(attn::ScatterOp scatter, Value buffer) {
  if (evenCuts_ || !attn::placeOf(scatter).getLength() || !packs(scatter, scatter.getType()) ||
      scatter.getType().getDim(attn::kHead) != scatter.getInput().getType().getDim(attn::kHead))
    return false;
  if (!packer_) {
    packer_ = scatter;
    Builder b(scheduler_.getLoc(), scheduler_);
    Value batch = b.enter(scheduler_.getFirstRow(), {"batch"})->getArgument(0);
    tile::YieldOp::create(b, placeIn(b, scatter, {batch, b.i32(0), b.i32(0)}).row);
    batch = b.enter(scheduler_.getRowCount(), {"batch"})->getArgument(0);
    tile::YieldOp::create(b, lengthIn(b, scatter, batch));
  }
  if (!areAlike(scatter.getBodyRegion(), packer_.getBodyRegion()) ||
      scatter.getType().getDim(attn::kRow) != packer_.getType().getDim(attn::kRow))
    return false;
  scheduler_.getPackedMutable().append(buffer);
  return true;
}

WorkList::Entry WorkList::entry(Builder& b, Value index) const {
  auto field = [&](StringRef name, int64_t column) -> Value {
    return b.make<attn::LookupOp>(name, splits, Values{b.add(index, 1), b.i32(column)}, 1);
  };
  Entry entry{field("request", 0), field("tile", 1), field("split", 2), field("splitCount", 3)};
  if (!evenCuts_) return entry;
  // An empty list gives zeros.
  const Value isEven = setName(b.less(b.i32(0), evenCuts_), "isEven");
  const Value cuts = b.max(evenCuts_, b.i32(1));
  return {entry.batch, setName(b.select(isEven, b.div(index, cuts), entry.tile), "tile"),
          setName(b.select(isEven, b.rem(index, cuts), entry.split), "split"),
          setName(b.add(entry.splits, evenCuts_), "splitCount")};
}

} // namespace attnc
