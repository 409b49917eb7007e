// attn.rows as a kernel. It is bound by memory, so it takes its columns in wide runs, and a few at
// a time so that they stay in registers.
#include "compiler/tiling/ItemKernel.h"

using namespace mlir;

namespace attnc {
namespace {

constexpr int64_t kRows = 64, kChunk = 128, kWideStep = 32;

} // namespace

void tileRowsOp(attn::RowsOp op, StringRef gpu) {
  const attn::TensorType type = op.getType();
  ItemKernel kernel(op);
  Builder& b = kernel.b;
  kernel.enter(tile::ScheduleAttr::get(op.getContext(), gpu, ""), type, kRows);

  Values reduced;
  auto chunk = [&](Region& region, int64_t column, int64_t width, Type element) {
    RegionMap what{
        .value = region.front().back().getOperand(0),
        .indices = RegionIndices::of(region.getArguments()),
        .firstColumn = b.i32(column),
        .columns =
            width == 0 ? 1 : std::min<int64_t>(kChunk, llvm::alignTo(width - column, kWideStep)),
        .element = element,
        .wide = true};
    for (auto [formal, tile] : llvm::zip(region.getArguments().drop_front(4), reduced))
      what.tiles.emplace_back(formal, tile);
    return kernel.map("part", what);
  };

  for (auto [region, extent] : llvm::zip(op.getBodies(), op.getExtents())) {
    const bool sums = extent > 0;
    const int64_t width = std::abs(extent);
    Value result;
    for (int64_t column = 0; column < width; column += kChunk) {
      Value part = chunk(region, column, width, b.getF32Type());
      const int64_t columns = tile::matrixOf(part).columns;
      if (column + columns > width) {
        const Value indices = b.make<tile::IotaOp>(
            "columns", b.tileType(1, columns, b.getI32Type()), b.i32(column), true);
        part = b.map("part", {part, indices}, [&](ValueRange x) {
                  return b.select(b.less(x[1], b.i32(width)), x[0], b.f32(sums ? 0 : -INFINITY));
                }).getResult();
      }
      const Value own = sums ? Value(b.make<tile::RowSumOp>("sum", part))
                             : b.make<tile::RowMaxOp>("largest", part);
      auto merge = [&](ValueRange x) {
        return sums ? b.fold<arith::AddFOp>(x[0], x[1]) : b.fold<arith::MaxNumFOp>(x[0], x[1]);
      };
      result = result ? b.map(nameOf(own), {result, own}, merge).getResult() : own;
    }
    reduced.push_back(result);
  }

  const int64_t width = type.getRank() == 4 ? type.getDim(attn::kColumn).factor : 0;
  for (int64_t column = 0; column < std::max<int64_t>(width, 1); column += kChunk)
    kernel.store(chunk(op.getBodies().back(), column, width, type.getElementType()), 0, column,
                 width != 0);
  kernel.finish();
}

} // namespace attnc
