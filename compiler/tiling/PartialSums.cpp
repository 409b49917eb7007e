#include "compiler/tiling/PartialSums.h"

#include "compiler/analysis/FusedPasses.h"
#include "compiler/choose/Spec.h"
#include "compiler/support/IntCode.h"
#include "compiler/support/PackedRows.h"

using namespace mlir;

namespace attnc {
namespace {

constexpr int64_t kMostColumns = 64; // that a thread has loads in flight for

/// Where a row of a tile.store's target lies in its buffer.
Place storedPlace(Builder& b, Value target, Place at) {
  auto gather = target.getDefiningOp<attn::GatherOp>();
  return gather ? placeIn(b, gather, at) : at;
}

} // namespace

PartialSums::PartialSums(ItemKernel& kernel, ArrayRef<attn::AttentionOp> ops,
                         const Problem& problem, const Schedule& schedule, const Gpu& gpu)
    : kernel_(kernel), b_(kernel.b), group_(problem.summedHeads) {
  if (group_ == 1 || problem.invariant ||
      llvm::any_of(attn::AttentionOp(ops.front()).getOperands(), isChosen) ||
      !llvm::all_of(ops, isLinear) || !llvm::all_of(ops, fillsOneBuffer))
    return;
  attn::AttentionOp op = ops.front();
  auto size = [&](Value tensor, int axis) {
    return IntCode{&b_, b_.size(typeOf(tensor).getDim(axis))};
  };
  const Value keys = op.getQuery();
  const SummedWork<IntCode> work{size(keys, attn::kBatch), size(keys, attn::kHead),
                                 size(keys, attn::kRow), size(op.getKey(), attn::kRow)};
  const HeadSplitRule rule = headSplitRule(problem, schedule, gpu);
  splits_ = setName(rule.splitsFor(work).value, "headSplits");
  if (rule.mayDrift) drifts_ = setName(rule.drifts(work).value, "drifts");
  isSplit_ = setName(b_.min(b_.add(splits_, -1), b_.i32(1)), "isSplit");
}

PartialSums::Heads PartialSums::ownHeads() {
  const Value all = b_.mul(kernel_.rows.head, group_);
  if (!splits_) return {all, b_.i32(group_)};
  auto before = [&](Value split) { return b_.div(b_.mul(split, group_), splits_); };
  const Value first = before(kernel_.headSplit);
  return {setName(b_.add(all, first), "firstHead"),
          setName(b_.sub(before(b_.add(kernel_.headSplit, 1)), first), "ownHeads")};
}

// Each split has a batch of partial sums for each of the buffer's. With one split there are none,
// and otherwise the buffer's own rows are passed over.
void PartialSums::store(Value result, ValueRange targets) {
  const RowRange& rows = kernel_.rows;
  const attn::TensorType spread = typeOf(targets.front());
  Value row = rows.first;
  if (splits_) {
    Builder host = kernel_.host();
    const attn::TensorType stored = typeOf(tile::storageOf(targets.front()));
    const Value partials = host.make<tile::BufferOp>(
        "partialSums", stored.withElementType(b_.getF32Type()), host.mul(splits_, isSplit_));
    const Value isWhole = b_.equal(isSplit_, b_.i32(0));
    const Value past = b_.size(spread.getDim(attn::kRow));
    if (const std::optional<PackedRows> packed = PackedRows::of(targets.front())) {
      // A gather can't see the item's values, so its batch brings the sequence's end, and its head
      // the split.
      attn::Dim heads = spread.getDim(attn::kHead);
      heads.factor *= HeadSplitRule::kMost;
      const auto type = resized(spread, attn::kHead, heads).withElementType(b_.getF32Type());
      const Value target = makeGather(host, "partialRows", partials, type, [&](Place at) {
        const Value most = host.i32(HeadSplitRule::kMost);
        return onlyIf(host, host.less(at.row, at.batch),
                      {host.rem(at.head, most), host.div(at.head, most), at.row});
      });
      const PackedRows::Span span = packed->spanOf(b_, {rows.batch, rows.head, row});
      tile::StoreOp::create(b_, result, target, span.end,
                            b_.add(b_.mul(rows.head, HeadSplitRule::kMost), kernel_.headSplit),
                            span.row, b_.i32(0), false);
    } else {
      const Value batches = b_.mul(kernel_.headSplit, b_.size(stored.getDim(attn::kBatch)));
      tile::StoreOp::create(b_, result, partials, b_.add(batches, rows.batch), rows.head,
                            b_.select(isWhole, past, row), b_.i32(0), false);
    }
    row = b_.select(isWhole, row, past);
    outputs_.push_back({partials, targets});
  }
  const Value rounded =
      b_.map(
            "result", result, [](ValueRange x) { return x[0]; }, spread.getElementType())
          .getResult();
  for (const Value target : targets)
    tile::StoreOp::create(b_, rounded, target, rows.batch, rows.head, row, b_.i32(0), false);
}

void PartialSums::addUp(StringRef gpu) {
  if (!splits_) return;
  kernel_.enterAgain(tile::ScheduleAttr::get(b_.getContext(), gpu, ""), isSplit_);
  for (const Output& output : outputs_) addUp(output);
}

void PartialSums::addUp(const Output& output) {
  const RowRange& rows = kernel_.rows;
  const attn::TensorType stored = typeOf(tile::storageOf(output.targets.front()));
  const int64_t width = widthOf(stored);
  auto floats = [&](int64_t columns) { return b_.tileType(rows.count, columns, b_.getF32Type()); };
  for (int64_t column = 0; column < width; column += kMostColumns) {
    const int64_t count = std::min<int64_t>(kMostColumns, llvm::alignTo(width - column, 32));
    auto addSplit = [&](Value split, ValueRange sums) {
      const Value columns = b_.make<tile::IotaOp>("columns", b_.tileType(1, count, b_.getI32Type()),
                                                  b_.i32(column), /*wide=*/true);
      const Value batches = b_.mul(split, b_.size(stored.getDim(attn::kBatch)));
      auto add = [&](ValueRange x) {
        const Place at = storedPlace(b_, output.targets.front(), {rows.batch, rows.head, x[1]});
        return b_.fold<arith::AddFOp>(
            x[0], attn::LookupOp::create(b_, output.partials,
                                         Values{b_.add(batches, at.batch), at.head, at.row, x[2]},
                                         width % 8 == 0 ? 8 : 1));
      };
      return Values{b_.map("sums", {sums[0], kernel_.rowIndices(), columns}, add).getResult()};
    };
    const Value zeros = b_.make<tile::FillOp>("sums", floats(count), b_.f32(0));
    const Value sums = b_.loop("split", b_.i32(0), splits_, zeros, addSplit)[0];
    const Value rounded =
        b_.map(
              "result", sums, [](ValueRange x) { return x[0]; }, stored.getElementType())
            .getResult();
    for (const Value target : output.targets)
      tile::StoreOp::create(b_, rounded, target, rows.batch, rows.head, rows.first, b_.i32(column),
                            /*wide=*/true);
  }
}

} // namespace attnc
