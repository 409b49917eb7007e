#include "compiler/schedule/WorkOrder.h"

using namespace mlir;

namespace attnc {
namespace {

Value ceilDiv(Builder& host, Value a, Value b) { return host.fold<arith::CeilDivSIOp>(a, b); }

Value product(Builder& b, Value x, Value y, StringRef name) {
  const Value both = b.mul(x, y);
  return both == x ? x : setName(both, name);
}

/// Of the items' heads, how many stream the same operands.
int64_t sharersOf(const KernelParts& parts) {
  auto headsOf = [](tile::LoadOp load) {
    return load.getSource().getType().getDim(attn::kHead).factor;
  };
  return std::max<int64_t>(1, headsOf(parts.stationary.front()) / headsOf(parts.streamed.front()));
}

/// Whether it reads a table with an element for each score of a head, which the batches share.
bool readsTableOfHead(const KernelParts& parts) {
  const ValueRange at = parts.loop->getBlock()->getArguments();
  return parts.loop
      ->walk([&](tile::LookupOp lookup) {
        return WalkResult(
            failure(dependsOn(lookup, at[attn::kHead]) && !dependsOn(lookup, at[attn::kBatch])));
      })
      .wasInterrupted();
}

bool mayIdleBands(const KernelParts& parts, const Schedule& s) {
  return s.family == Family::Hopper && s.loop == Loop::Forward && s.bands() > 1 && s.splits == 1 &&
         !parts.filter;
}

} // namespace

WorkOrder::WorkOrder(Builder& host, const KernelParts& parts, const Schedule& schedule,
                     const Gpu& gpu) {
  tile::ItemsOp items = parts.items;
  scf::ForOp loop = parts.loop;
  step_ = static_cast<int64_t>(items.getStep());
  blockN_ = schedule.blockN;
  front_ = items.getFront();
  sliding_ = items.getSliding();
  heads_ = items.getHeads();
  rows_ = items.getRows();
  height_ = host.i32(step_);
  allHeads_ = product(host, items.getBatches(), heads_, "allHeads");
  list_ = items.getListed();
  together_ = list_ ? Value() : items.getTogether();
  if (loop && !together_) {
    if (!list_ && readsTableOfHead(parts)) batches_ = items.getBatches();
    sharers_ = batches_ ? 1 : sharersOf(parts);
    lastItems_ = schedule.lastItems(gpu);
    hasSplits_ = list_ && llvm::any_of(list_.getUsers(), llvm::IsaPred<tile::SplitOp>);
    const ValueRange arguments = items.getBody()->getArguments();
    varies_ = !list_ && (parts.filter || dependsOn(loop.getLowerBound(), arguments) ||
                         dependsOn(loop.getUpperBound(), arguments));
    triangular_ = items.getTriangular();
    if (mayIdleBands(parts, schedule)) {
      heightRule_ = {schedule.bands(), schedule.bandRows, gpu.processors};
      keys_ =
          host.size(tile::LoadOp(parts.streamed.front()).getSource().getType().getDim(attn::kRow));
    }
  }
  if (heightRule_ && !list_) height_ = chosenHeight(host);
  countItems(host);
}

void WorkOrder::countItems(Builder& b) {
  tiles_ = setName(ceilDiv(b, rows_, height_), "itemsPerHead");
  total_ = product(b, allHeads_, tiles_, "items");
  if (varies_) leadingHeads_ = setName(leadingHeads(b, allHeads_, tiles_), "leadingHeads");
}

Value WorkOrder::gridFor(Builder& host, Value processors) const {
  const Value ctas = host.min(total_, processors);
  return heightRule_ && list_ ? host.min(host.mul(ctas, heightRule_->bands), processors) : ctas;
}

// A triangle takes half of its rows from the mean of their keys.
TiledWork<IntCode> WorkOrder::workIn(Builder& b) const {
  const IntCode zero{&b, b.i32(0)}, most = zero + TileHeightRule::kMostKeys;
  auto less = [&](IntCode keys, IntCode rows) {
    return triangular_ ? keys - min(rows, keys) / 2 : keys;
  };
  if (!list_) {
    constexpr int kUsualWindow = 512;
    const IntCode keys = min(zero.with(keys_), sliding_ ? zero + kUsualWindow : most);
    return {zero.with(allHeads_), zero.with(rows_), keys, less(keys, zero.with(rows_))};
  }
  auto header = [&](int64_t column) {
    return max(zero.with(attn::LookupOp::create(b, list_, Values{b.i32(0), b.i32(column)}, 1)),
               zero);
  };
  auto mean = [&](int64_t column, int64_t unit) {
    return min(header(column) / max(header(0), zero + 1), most) * static_cast<int>(unit);
  };
  return {header(0) * zero.with(heads_), zero.with(rows_), header(1) * static_cast<int>(blockN_),
          less(mean(2, blockN_), mean(3, step_))};
}

Value WorkOrder::chosenHeight(Builder& b) const {
  const TileHeightRule rule = heightRule_.value_or(TileHeightRule());
  return setName((rule.bandsFor(workIn(b)) * rule.bandRows).value, "height");
}

WorkOrder WorkOrder::inRole(Builder& b) const {
  WorkOrder order = *this;
  if (!heightRule_ || !list_) return order;
  order.height_ = chosenHeight(b);
  order.countItems(b);
  return order;
}

Value WorkOrder::leadingHeads(Builder& b, Value heads, Value tiles) const {
  const Value last = ceilDiv(b, b.i32(lastItems_), b.max(tiles, b.i32(1)));
  return b.mul(b.div(b.max(b.sub(heads, last), b.i32(0)), b.i32(sharers_)), sharers_);
}

WorkOrder::Turn WorkOrder::turnOf(Builder& b, Value index, Value heads, Value tiles,
                                  Value leading) const {
  const Value leads = b.less(index, b.mul(leading, tiles));
  const Value firstHead = setName(
      b.select(leads, b.mul(b.div(index, b.mul(tiles, sharers_)), sharers_), leading), "firstHead");
  const Value together = b.select(leads, b.i32(sharers_), b.sub(heads, leading));
  const Value rank = setName(b.sub(index, b.mul(firstHead, tiles)), "rank");
  return {b.add(firstHead, b.rem(rank, together)), b.div(rank, together)};
}

WorkOrder::Turn WorkOrder::turnInGroups(Builder& b, Value index) const {
  const Value first = b.add(together_, b.rem(allHeads_, together_));
  const Value later = b.sub(index, b.mul(first, tiles_)), isFirst = b.less(later, b.i32(0));
  const Value groups = b.div(later, b.mul(tiles_, together_));
  const Value firstHead =
      setName(b.select(isFirst, b.i32(0), b.add(first, b.mul(groups, together_))), "firstHead");
  const Value size = b.select(isFirst, first, together_);
  const Value rank = setName(b.sub(index, b.mul(firstHead, tiles_)), "rank");
  return {b.add(firstHead, b.rem(rank, size)), b.div(rank, size)};
}

Item WorkOrder::listedItem(Builder& b, Value workIndex) const {
  const Value whole = b.div(workIndex, tiles_), row = b.mul(b.rem(workIndex, tiles_), height_);
  const Value entry = b.div(whole, heads_), head = b.rem(whole, heads_);
  auto field = [&](StringRef name, int64_t column) -> Value {
    return b.make<attn::LookupOp>(name, list_, Values{b.add(entry, 1), b.i32(column)}, 1);
  };
  tile::EntryOp words = hasSplits_ ? b.make<tile::EntryOp>("entry", list_, entry) : nullptr;
  const Value before = words ? words.getBefore() : field("tilesBefore", 2);
  const Value tiles = words ? words.getCount() : field("tiles", 3);
  const Values own = b.branch(b.less(b.i32(lastItems_), b.mul(tiles, heads_)), {entry, head}, [&] {
    const Turn turn = turnOf(b, b.add(b.mul(before, heads_), head), heads_, tiles,
                             leadingHeads(b, heads_, tiles));
    return Values{b.add(b.sub(entry, before), turn.rank), turn.head};
  });
  return rowsFrom(b, setName(own[0], "batch"), setName(own[1], "head"), row, height_);
}

Value WorkOrder::inOrder(Builder& host) const {
  return leadingHeads_ ? host.mul(leadingHeads_, tiles_) : total_;
}

Value WorkOrder::span(Builder& host) const {
  if (!together_) return host.mul(tiles_, leadingHeads_ ? sharers_ - 1 : 0);
  const Value later = host.mul(host.add(host.div(allHeads_, together_), -1), together_);
  return host.mul(host.sub(allHeads_, later), tiles_); // the first group is the largest
}

Value WorkOrder::count(Builder& b) const {
  if (!list_) return total_;
  const Value listed = attn::LookupOp::create(b, list_, Values{b.i32(0), b.i32(0)}, 1);
  return setName(b.mul(b.mul(listed, heads_), tiles_), "listedItems");
}

void WorkOrder::whenBusy(Builder& b, function_ref<void()> body) const {
  b.when(list_ ? b.less(b.make<tile::CtaOp>("workIndex"), count(b)) : b.boolean(true), body);
}

Item WorkOrder::item(Builder& b, Value workIndex) const {
  if (list_ && lastItems_ != 0) return listedItem(b, workIndex);
  Value head, tile;
  if (leadingHeads_ || together_) {
    const Turn turn = together_ ? turnInGroups(b, workIndex)
                                : turnOf(b, workIndex, allHeads_, tiles_, leadingHeads_);
    head = turn.head;
    tile = front_ ? turn.rank : b.sub(b.add(tiles_, -1), turn.rank);
  } else {
    head = b.div(workIndex, tiles_);
    tile = b.rem(workIndex, tiles_);
  }
  const Value inner = batches_ ? batches_ : heads_;
  const Value slow = b.div(head, inner), fast = b.rem(head, inner);
  return rowsFrom(b, setName(batches_ ? fast : slow, "batch"),
                  setName(batches_ ? slow : fast, "head"), setName(b.mul(tile, height_), "row"),
                  height_);
}

Item WorkOrder::rowsFrom(Builder& b, Value batch, Value head, Value row, int64_t rows) const {
  return rowsFrom(b, batch, head, row, b.i32(rows));
}

Item WorkOrder::rowsFrom(Builder& b, Value batch, Value head, Value row, Value rows) const {
  return {batch, head, row, setName(b.min(b.add(row, rows), rows_), "rowEnd")};
}

} // namespace attnc
