#include "compiler/tiling/WorkList.h"

using namespace mlir;

namespace attnc {

WorkList::WorkList(Builder& host, Value batches, Value rows, bool ragged, int64_t step,
                   function_ref<Value(Value)> lengthOf, const Splitting& splitting) {
  auto ceilDiv = [&](Value a, int64_t c) { return host.fold<arith::CeilDivSIOp>(a, host.i32(c)); };
  const Value each = ceilDiv(rows, step);
  const Value mostTiles = ragged ? host.add(each, batches) : host.mul(each, batches);
  Value mostSplit = host.i32(0);
  mostPieces = mostTiles;
  if (splitting.most > 1) {
    const Value cuts =
        host.max(host.div(splitting.mostBlocks, host.i32(splitting.least)), host.i32(1));
    mostPieces = host.mul(mostTiles, host.min(cuts, host.i32(splitting.most)));
    mostSplit = mostTiles;
  }
  if (splitting.most > 1 && splitting.target) {
    // One wave is sure to do where there are few tiles.
    const Value half = host.add(host.div(splitting.target, host.i32(2)), 1);
    const Value isCrowded = host.min(host.div(mostTiles, half), host.i32(1));
    const Value waves = host.mul(host.mul(isCrowded, splitting.target), 5);
    mostPieces = host.min(mostPieces, host.max(splitting.target, host.add(mostTiles, waves)));
    mostSplit = host.min(mostSplit, mostPieces);
  }
  const auto type =
      attn::TensorType::get(host.getContext(), {{1}, {tile::kListColumns}}, host.getI32Type());
  tiles = host.make<tile::BufferOp>("tiles", type, host.add(mostSplit, 1));
  pieces = host.make<tile::BufferOp>("pieces", type, host.add(mostPieces, 1));
  auto deal = tile::DealOp::create(host, batches, tiles, pieces,
                                   splitting.target ? splitting.target : host.i32(0),
                                   splitting.least, splitting.most);

  const Builder::Guard guard(host);
  Value batch = host.enter(deal.getTileCount(), {"batch"})->getArgument(0);
  tile::YieldOp::create(host, host.ceilDiv(lengthOf(batch), host.i32(step)));
  batch = host.enter(deal.getBlockCount(), {"batch"})->getArgument(0);
  tile::YieldOp::create(host, splitting.most > 1 ? splitting.blocksOf(batch, lengthOf(batch))
                                                 : host.i32(1));
}

WorkList::Entry WorkList::entry(Builder& b, Value index) const {
  auto field = [&](StringRef name, int64_t column) -> Value {
    return b.make<attn::LookupOp>(name, pieces, Values{b.add(index, 1), b.i32(column)}, 1);
  };
  return {field("request", 0), field("tile", 1), field("piece", 2), field("pieceCount", 3)};
}

} // namespace attnc
