#include "compiler/tiling/WorkList.h"

#include "compiler/KvSplits.h"
#include "compiler/analysis/FusedPasses.h"
#include "compiler/support/Places.h"

using namespace mlir;

namespace attnc {
namespace {

Value ceilDiv(Builder& host, Value a, int64_t b) {
  return host.fold<arith::CeilDivSIOp>(a, host.i32(b));
}

/// 1 where `a < b`, and else 0. The host has no comparisons.
Value isBelow(Builder& host, Value a, Value b) {
  return host.min(host.max(host.sub(b, a), host.i32(0)), host.i32(1));
}

Value newList(Builder& host, StringRef name, Value entries) {
  const auto type =
      attn::TensorType::get(host.getContext(), {{1}, {tile::kListColumns}}, host.getI32Type());
  return host.make<tile::BufferOp>(name, type, host.add(entries, 1));
}

void describe(Builder& b, Region& region, function_ref<Value(Value batch)> of) {
  const Builder::Guard guard(b);
  tile::YieldOp::create(b, of(b.enter(region, {"batch"})->getArgument(0)));
}

} // namespace

WorkList::WorkList(Builder& host, Sizes sizes, std::function<Value(Value)> lengthOf,
                   const Splitting& splitting)
    : sizes_(sizes), lengthOf_(std::move(lengthOf)) {
  const Value each = ceilDiv(host, sizes.rows, sizes.step);
  mostItems = sizes.ragged ? host.add(each, sizes.batches) : host.mul(each, sizes.batches);
  if (splitting.finestOf) {
    listSplits(host, splitting);
    return;
  }
  items = newList(host, "tiles", mostItems);
  scheduler_ = tile::SchedulerOp::create(host, sizes.batches, items, ValueRange(), /*front=*/false,
                                         /*factsCount=*/0);
  describe(host, scheduler_.getTileCount(),
           [&](Value batch) { return host.ceilDiv(lengthOf_(batch), host.i32(sizes.step)); });
  describe(host, scheduler_.getBlockCount(), [&](Value batch) {
    return splitting.blocksOf ? splitting.blocksOf(batch, lengthOf_(batch)) : lengthOf_(batch);
  });
}

void WorkList::listSplits(Builder& host, const Splitting& splitting) {
  const Value tiles = mostItems, most = host.i32(tile::kMostPartials), one = host.i32(1);
  const Value all = host.mul(host.min(tiles, most), splitting.mostSplits);
  mostPartials = host.mul(host.min(all, most), isBelow(host, one, splitting.mostSplits));
  Value added = mostPartials; // items beyond the tiles
  if (splitting.workers != 0) {
    const Value heads = host.max(sizes_.heads, one);
    const int64_t waves = splitting.folds ? kMostWavesOfChunks : kMostWaves;
    const Value wave = host.div(host.i32(splitting.workers), heads);
    const Value room = host.div(host.i32(waves * splitting.workers), heads);
    // A request with that many tiles is never split, so a long prefill launches no merge.
    const Value isShort =
        sizes_.ragged ? one : isBelow(host, ceilDiv(host, sizes_.rows, sizes_.step), room);
    // One wave does for few tiles. Further CTAs would find no work, and take time to see that.
    const Value isCrowded = splitting.folds ? one : isBelow(host, wave, host.mul(tiles, 2));
    mostPartials =
        host.min(host.mul(mostPartials, isShort), host.max(wave, host.mul(isCrowded, room)));
    added =
        host.min(mostPartials, host.max(host.sub(wave, tiles), host.mul(isCrowded, mostPartials)));
  }
  setName(mostPartials, "mostPartials");
  mostItems = host.add(tiles, added);
  const Value rowsInTile = host.min(sizes_.rows, host.i32(sizes_.step));
  const Value merges = host.mul(host.min(tiles, host.div(mostPartials, host.i32(2))),
                                ceilDiv(host, rowsInTile, tile::kMergedRows));
  items = newList(host, "items", mostItems);
  split_ = tile::SplitOp::create(host, sizes_.batches, host.i32(splitting.workers), sizes_.heads,
                                 mostPartials, items, newList(host, "merges", merges), sizes_.step,
                                 splitting.folds, /*many=*/false);
  describe(host, split_.getRowCount(), lengthOf_);
  describe(host, split_.getBlockCount(),
           [&](Value batch) { return splitting.blocksOf(batch, lengthOf_(batch)); });
  describe(host, split_.getFinest(),
           [&](Value batch) { return splitting.finestOf(batch, lengthOf_(batch)); });
}

void WorkList::describeRows(Builder& b, Region& first, Region& count) const {
  describe(b, first,
           [&](Value batch) { return placeIn(b, packer_, {batch, b.i32(0), b.i32(0)}).row; });
  describe(b, count, [&](Value batch) { return lengthIn(b, packer_, batch); });
}

bool WorkList::clearsAround(attn::ScatterOp scatter, Value buffer) {
  if (!sizes_.ragged || !attn::placeOf(scatter).getLength() || !packs(scatter, scatter.getType()) ||
      scatter.getType().getDim(attn::kHead) != scatter.getInput().getType().getDim(attn::kHead))
    return false;
  if (!packer_) {
    packer_ = scatter;
    if (scheduler_) {
      Builder b(scheduler_.getLoc(), scheduler_);
      describeRows(b, scheduler_.getFirstRow(), scheduler_.getRowCount());
    }
  }
  if (!areAlike(scatter.getBodyRegion(), packer_.getBodyRegion()) ||
      scatter.getType().getDim(attn::kRow) != packer_.getType().getDim(attn::kRow))
    return false;
  cleared_.push_back(buffer);
  if (scheduler_) scheduler_.getPackedMutable().append(buffer);
  return true;
}

WorkList::Entry WorkList::entry(Builder& b, Value index) const {
  if (scheduler_) {
    auto field = [&](StringRef name, int64_t column) -> Value {
      return b.make<attn::LookupOp>(name, items, Values{b.add(index, 1), b.i32(column)}, 1);
    };
    return {field("request", 0), field("tile", 1)};
  }
  auto words = b.make<tile::EntryOp>("entry", items, index);
  const Value radix = b.i32(1 << tile::kSplitBits);
  const Value splits = setName(b.max(b.rem(words.getSplits(), radix), b.i32(1)), "splitCount");
  // The last tile goes first, and its last split: neither is shorter than those before it.
  const Value place = b.max(b.sub(b.add(words.getCount(), -1), words.getBefore()), b.i32(0));
  const Value tile = setName(b.div(place, splits), "tile");
  return {words.getBatch(), tile, setName(b.sub(place, b.mul(tile, splits)), "split"), splits,
          setName(b.add(b.div(words.getSplits(), radix), place), "partial")};
}

tile::MergeOp WorkList::merge(Builder& host, ValueRange partials, ValueRange targets) const {
  tile::SplitOp split = split_;
  const Value rows = setName(host.min(sizes_.rows, host.i32(tile::kMergedRows)), "mergedRows");
  auto op = tile::MergeOp::create(host, partials[0], partials[1], partials[2], split.getMerges(),
                                  rows, sizes_.batches, targets, cleared_, split.getWhole());
  if (packer_) describeRows(host, op.getFirstRow(), op.getRowCount());
  return op;
}

} // namespace attnc
