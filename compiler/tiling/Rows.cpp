// attn.rows as a kernel. It is bound by memory, so each thread takes its columns in wide runs, one
// run at a time, which keeps the kernel small and many of its CTAs on an SM.
//
// Work on Q is one too, and doesn't join the attention: a consumer takes in its next Q while it
// holds the output, the weights and a product in flight, which leaves no registers for more.
#include "compiler/tiling/ItemKernel.h"

using namespace mlir;

namespace attnc {
namespace {

constexpr int64_t kRows = 64, kColumns = 32;
/// A reduction stores nothing meanwhile, so it needs more loads in flight.
constexpr int64_t kMostReduced = 128;

class RowsTiler {
public:
  RowsTiler(attn::RowsOp op, Sink sink, Packing packing)
      : op_(op), sink_(sink), kernel_(op, packing), b_(kernel_.b) {}

  void run(StringRef gpu) {
    const attn::TensorType type = op_.getType();
    kernel_.enter(tile::ScheduleAttr::get(op_.getContext(), gpu, ""), type, kRows);
    for (auto [region, extent] : llvm::zip(op_.getBodies(), op_.getExtents()))
      reduced_.push_back(reduce(region, std::abs(extent), /*sums=*/extent > 0));

    Region& result = op_.getBodies().back();
    if (type.getRank() == 3) {
      put(evaluate(result, b_.i32(0), 1, type.getElementType()), b_.i32(0));
    } else {
      overColumns(type.getDim(attn::kColumn).factor, kColumns, {}, [&](Value column, ValueRange) {
        put(evaluate(result, column, kColumns, type.getElementType()), column);
        return Values();
      });
    }
    kernel_.finish();
  }

private:
  void put(Value elements, Value column) {
    const bool wide = op_.getType().getRank() == 4;
    if (sink_.place == nullptr) return kernel_.store(elements, 0, column, wide);
    Values inputs{elements, kernel_.rowIndices()};
    if (wide)
      inputs.push_back(b_.make<tile::IotaOp>("columns", b_.tileType(1, kColumns, b_.getI32Type()),
                                             column, true));
    auto onlyInside = [&](ValueRange x) {
      const Value inRow = wide ? b_.less(x[2], b_.i32(widthOf(op_))) : b_.boolean(true);
      return b_.select(b_.both(b_.less(x[1], kernel_.length), inRow), x[0], b_.f32(0));
    };
    kernel_.scatterAdd(b_.map("terms", inputs, onlyInside).getResult(), sink_, column, wide);
  }

  Values overColumns(int64_t width, int64_t step, ValueRange initial,
                     function_ref<Values(Value, ValueRange)> body) {
    return b_.loop("part", b_.i32(0), b_.i32((width + step - 1) / step), initial,
                   [&](Value part, ValueRange carried) {
                     return body(setName(b_.mul(part, step), "column"), carried);
                   });
  }

  Value evaluate(Region& region, Value column, int64_t columns, Type element) {
    RegionMap what{region.front().back().getOperand(0),
                   RegionIndices::of(region.getArguments()),
                   {},
                   column,
                   columns,
                   element,
                   /*wide=*/true};
    for (auto [formal, tile] : llvm::zip(region.getArguments().drop_front(4), reduced_))
      what.tiles.emplace_back(formal, tile);
    return kernel_.map("elements", what);
  }

  /// Folds the parts of a row into one, element by element, and then reduces that.
  Value reduce(Region& region, int64_t width, bool sums) {
    const int64_t parts = std::max<int64_t>(llvm::divideCeilSigned(width, kMostReduced), 1);
    const int64_t step =
        std::max<int64_t>(llvm::divideCeilSigned(width, parts * kColumns), 1) * kColumns;
    const Value neutral = b_.f32(sums ? 0 : -INFINITY);
    const Value start =
        b_.make<tile::FillOp>("folded", b_.tileType(kRows, step, b_.getF32Type()), neutral);
    const Value folded = overColumns(width, step, start, [&](Value column, ValueRange carried) {
      const Value columns = b_.make<tile::IotaOp>("columns", b_.tileType(1, step, b_.getI32Type()),
                                                  column, /*wide=*/true);
      auto merge = [&](ValueRange x) {
        const Value inside = width % step == 0 ? b_.boolean(true) : b_.less(x[2], b_.i32(width));
        const Value own = b_.select(inside, x[1], neutral);
        return sums ? b_.fold<arith::AddFOp>(x[0], own) : b_.fold<arith::MaximumFOp>(x[0], own);
      };
      return Values{b_.map("folded",
                           {carried[0], evaluate(region, column, step, b_.getF32Type()), columns},
                           merge)
                        .getResult()};
    })[0];
    return sums ? Value(b_.make<tile::RowSumOp>("sum", folded))
                : b_.make<tile::RowMaxOp>("largest", folded, /*propagateNan=*/true);
  }

  attn::RowsOp op_;
  Sink sink_;
  ItemKernel kernel_;
  Builder& b_;
  Values reduced_;
};

/// A number for each of a few queries, as in decoding, would leave a CTA for each head idle.
Packing packingOf(attn::RowsOp op, const Sink& sink) {
  constexpr int64_t kFewRows = 8;
  const attn::TensorType type = op.getType();
  if (type.getRank() != 3 || op.getBodies().size() != 1 || sink.place != nullptr ||
      llvm::any_of(op->getUsers(), llvm::IsaPred<attn::ScatterOp>))
    return {};
  const attn::Dim rows = type.getDim(attn::kRow);
  auto graph = op->getParentOfType<attn::GraphOp>();
  const int64_t likely =
      rows.factor * (rows.isStatic() ? 1 : graph.getHint(rows.symbol).value_or(kRows));
  return {likely <= kFewRows ? type.getDim(attn::kHead).factor : 1};
}

} // namespace

void tileRowsOp(attn::RowsOp op, StringRef gpu, const Sink& sink) {
  const Packing packing = packingOf(op, sink);
  packing.apply(op.getBodies().back());
  RowsTiler(op, sink, packing).run(gpu);
}

} // namespace attnc
