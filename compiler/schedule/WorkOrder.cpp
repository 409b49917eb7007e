#include "compiler/schedule/WorkOrder.h"

using namespace mlir;

namespace attnc {
namespace {

Value ceilDiv(Builder& host, Value a, Value b) { return host.fold<arith::CeilDivSIOp>(a, b); }

/// A block that was transposed has its keys as columns.
int64_t bytesOfKey(tile::LoadOp load) {
  const attn::TensorType type = load.getSource().getType();
  const bool isTransposed =
      llvm::any_of(load.getSource().getUsers(), llvm::IsaPred<tile::TransposeOp>);
  return type.getDim(isTransposed ? attn::kRow : attn::kColumn).factor *
         type.getElementType().getIntOrFloatBitWidth() / 8;
}

/// How many of the items' heads, in all batches, go in one group.
Value headsInGroup(Builder& host, const KernelParts& parts, const Gpu& gpu, Value allHeads) {
  // The L2 has two halves that each keep a copy, and the other operands pass through it too.
  const int64_t budget = (int64_t{gpu.l2MiB} << 20) / 3;
  int64_t rowBytes = 0;
  for (tile::LoadOp load : parts.streamed) rowBytes += bytesOfKey(load);
  const attn::TensorType streamed = tile::LoadOp(parts.streamed.front()).getSource().getType();
  const attn::TensorType stationary = tile::LoadOp(parts.stationary.front()).getSource().getType();
  const Value one = host.i32(1);
  const Value sharing = host.i32(std::max<int64_t>(1, stationary.getDim(attn::kHead).factor /
                                                          streamed.getDim(attn::kHead).factor));

  const Value length = host.max(host.size(streamed.getDim(attn::kRow)), one);
  Value fitting = host.max(host.div(host.i32(budget / rowBytes), length), one);
  if (tile::ItemsOp items = parts.items; items.getFront()) {
    // A gradient's items are so long that a group needs two for each SM, or its longest ends last.
    const auto rows = static_cast<int64_t>(items.getStep()) * 2 * gpu.processors;
    fitting = host.max(fitting, ceilDiv(host, host.i32(rows), host.max(items.getRows(), one)));
  }
  // Groups of equal size, since a small last group couldn't balance itself.
  const Value streams = host.max(ceilDiv(host, allHeads, sharing), one);
  return host.mul(ceilDiv(host, streams, ceilDiv(host, streams, fitting)), sharing);
}

} // namespace

WorkOrder::WorkOrder(Builder& host, const KernelParts& parts, const Gpu& gpu) {
  tile::ItemsOp items = parts.items;
  scf::ForOp loop = parts.loop;
  step_ = static_cast<int64_t>(items.getStep());
  front_ = items.getFront();
  heads_ = items.getHeads();
  rows_ = items.getRows();
  allHeads_ = setName(host.mul(items.getBatches(), heads_), "allHeads");
  tiles_ = setName(ceilDiv(host, rows_, host.i32(step_)), "itemsPerHead");
  total_ = setName(host.mul(allHeads_, tiles_), "items");
  const ValueRange arguments = items.getBody()->getArguments();
  list_ = items.getListed();
  if (list_ || !loop ||
      !(parts.filter || dependsOn(loop.getLowerBound(), arguments) ||
        dependsOn(loop.getUpperBound(), arguments)))
    return;
  groupHeads_ = setName(headsInGroup(host, parts, gpu, allHeads_), "headsPerGroup");
  groupItems_ = setName(host.mul(groupHeads_, tiles_), "itemsPerGroup");
}

Value WorkOrder::count(Builder& b) const {
  if (!list_) return total_;
  const Value listed = attn::LookupOp::create(b, list_, Values{b.i32(0), b.i32(0)}, 1);
  const Value items = setName(b.mul(b.mul(listed, heads_), tiles_), "listedItems");
  const Value rows = list_.getDefiningOp<tile::BufferOp>().getTimes();
  return rows ? b.select(b.less(b.i32(0), rows), items, total_) : items;
}

void WorkOrder::whenBusy(Builder& b, function_ref<void()> body) const {
  b.when(list_ ? b.less(b.make<tile::CtaOp>("workIndex"), count(b)) : b.boolean(true), body);
}

Item WorkOrder::item(Builder& b, Value workIndex) const {
  Value head, tile;
  if (groupHeads_) {
    const Value firstHead = setName(b.mul(b.div(workIndex, groupItems_), groupHeads_), "firstHead");
    const Value heads = b.min(groupHeads_, b.sub(allHeads_, firstHead));
    const Value rank = setName(b.sub(workIndex, b.mul(firstHead, tiles_)), "rank");
    head = b.add(firstHead, b.rem(rank, heads));
    tile = front_ ? b.div(rank, heads) : b.sub(b.add(tiles_, -1), b.div(rank, heads));
  } else {
    head = b.div(workIndex, tiles_);
    tile = b.rem(workIndex, tiles_);
  }
  return rowsFrom(b, setName(b.div(head, heads_), "batch"), setName(b.rem(head, heads_), "head"),
                  setName(b.mul(tile, step_), "row"), step_);
}

Item WorkOrder::rowsFrom(Builder& b, Value batch, Value head, Value row, int64_t rows) const {
  return {batch, head, row, setName(b.min(b.add(row, rows), rows_), "rowEnd")};
}

} // namespace attnc
