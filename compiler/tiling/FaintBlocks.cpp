#include "compiler/tiling/FaintBlocks.h"

using namespace mlir;

namespace attnc {
namespace {

/// exp is zero below -104. The rest is room for the rounding of the bounds.
constexpr float kUnderflow = -200;
/// Where Q and K have no summaries, products are taken to be short of overflowing. That is enough
/// for a mask of the least bf16 or f32.
constexpr float kAnyProduct = 1e37;
/// With fewer queries, reading the keys for their summary would take much of the time.
constexpr int64_t kFewQueries = 64;

} // namespace

FaintBlocks::FaintBlocks(ItemKernel& kernel, attn::AttentionOp op, Value exponent,
                         const Problem& problem, int64_t blockSize, int64_t group)
    : kernel_(kernel), b_(kernel.b), op_(op), blockSize_(blockSize), group_(group),
      summarizesOperands_(isa<BlockArgument>(op.getQuery()) && isa<BlockArgument>(op.getKey()) &&
                          group == 1 && !problem.byteKeys && problem.queries > kFewQueries),
      limit_(b_.f32(kUnderflow)) {
  IRMapping mapping;
  op.getScore().cloneInto(&score_, mapping);
  exponent_ = mapping.lookupOrDefault(exponent);
  if (op.getGradient()) return;
  auto floor = b_.make<tile::LeastOp>("floor", b_.getF32Type(), kernel.rows.first,
                                      b_.add(kernel.rows.last, 1));
  {
    const Builder::Guard guard(b_);
    const Value row = b_.enter(floor.getBodyRegion(), {"i"})->getArgument(0);
    tile::YieldOp::create(b_, floorOf(row));
  }
  limit_ =
      setName(b_.fold<math::FmaOp>(b_.fold<arith::MinimumFOp>(floor, b_.f32(0)), b_.f32(2), limit_),
              "limit");
}

// |q . k| is at most the width times the greatest elements. `key` is the first of its block.
Interval FaintBlocks::productsOver(RowRange rows, Value key) {
  if (!summarizesOperands_) return {b_.f32(-kAnyProduct), b_.f32(kAnyProduct)};
  const int64_t heads = op_.getSummedHeads() * op_.getQuery().getType().getDim(attn::kHead).factor;
  auto greatest = [&](Value tensor, Value first, int64_t count) {
    const Value head = b_.div(rows.head, b_.i32(heads / typeOf(tensor).getDim(attn::kHead).factor));
    const Values corner{rows.batch, head, first, b_.i32(0)};
    const Interval bounds = rangeIn(b_, tensor, {1, 1, count, widthOf(tensor)}, corner, corner);
    return b_.fold<arith::MaximumFOp>(b_.fold<arith::NegFOp>(bounds.low), bounds.high);
  };
  const Value most = b_.fold<arith::MulFOp>(
      b_.fold<arith::MulFOp>(greatest(op_.getQuery(), rows.first, kernel_.rows.count),
                             greatest(op_.getKey(), key, blockSize_)),
      b_.f32(static_cast<float>(widthOf(op_.getQuery()))));
  return {b_.fold<arith::NegFOp>(most), most};
}

Interval FaintBlocks::exponentOver(RowRange rows, IndexRange keys) {
  const RegionIndices at = indicesOf(score_);
  Intervals intervals(b_, score_.front());
  intervals.assumeModest();
  intervals.allowRounding();
  intervals.setPoint(at.batch, rows.batch);
  intervals.setPoint(at.head, rows.head);
  if (keys.count == 1) {
    intervals.setPoint(at.row, rows.first);
    intervals.setPoint(at.column, keys.first);
  } else {
    intervals.setRange(at.row, {rows.first, rows.last, rows.count});
    intervals.setRange(at.column, keys);
  }
  for (const Value product : score_.getArguments().drop_back(4)) intervals.setUnknown(product);
  intervals.setReals(score_.getArgument(0), productsOver(rows, keys.first));
  const Interval bounds = intervals.of(exponent_);
  auto orNan = [&](Value x) {
    return x ? b_.select(intervals.isSound(), x, b_.f32(NAN)) : b_.f32(NAN);
  };
  return {orNan(bounds.low), orNan(bounds.high)};
}

// A row nearly always sees its first key, its last, or its own.
Value FaintBlocks::floorOf(Value row) {
  const RowRange& rows = kernel_.rows;
  const Value keys = b_.size(op_.getKey().getType().getDim(attn::kRow));
  const Value queries = b_.size(op_.getQuery().getType().getDim(attn::kRow));
  const KeyRange seen = MaskBounds(op_.getMask()).ofRow(b_, rows.batch, rows.head, row, keys);
  const Value first = seen.begin ? seen.begin : b_.i32(0), last = b_.add(seen.end, -1);
  const Value own = b_.add(b_.div(row, b_.i32(group_)), b_.sub(keys, queries));
  Value floor = b_.f32(-INFINITY);
  for (const Value key : {first, b_.max(b_.min(own, last), first), last}) {
    IRMapping at;
    at.map(op_.getMask().getArguments(), Values{rows.batch, rows.head, row, key});
    const Value isVisible = b_.both(
        b_.cloneSlice(yielded(op_.getMask()), op_.getMask().front(), at), b_.less(first, seen.end));
    const Value low = exponentOver({rows.batch, rows.head, row, row, 1}, {key, key, 1}).low;
    floor = b_.fold<arith::MaxNumFOp>(floor, b_.select(isVisible, low, b_.f32(-INFINITY)));
  }
  return floor;
}

Value FaintBlocks::mayWeigh(Value key, Value head) {
  RowRange rows = kernel_.rows;
  rows.head = head;
  const Value high = exponentOver(rows, {key, b_.add(key, blockSize_ - 1), blockSize_}).high;
  auto is = [&](arith::CmpFPredicate how, Value x) { return b_.fold<arith::CmpFOp>(how, high, x); };
  return setName(b_.both(is(arith::CmpFPredicate::UGE, limit_),
                         is(arith::CmpFPredicate::UNE, b_.f32(-INFINITY))),
                 "mayWeigh");
}

} // namespace attnc
