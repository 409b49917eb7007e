#include "compiler/tiling/KeyCheck.h"

#include <mlir/Dialect/Utils/StaticValueUtils.h>

using namespace mlir;

namespace attnc {
namespace {

constexpr int64_t kLanes = 32;
/// The keys that are taken at a time where one has failed: few, to spare registers.
constexpr int64_t kFewKeys = 16;

/// The keys that pass or fail together, where the key counts only as `(key + offset) // length`.
struct Run {
  int64_t length = 1;
  bool hasOffset = false;
};

Run runOf(Value key) {
  const bool hasOffset = key.hasOneUse() && isa<arith::AddIOp>(*key.user_begin());
  if (hasOffset) key = (*key.user_begin())->getResult(0);
  auto quotient = key.hasOneUse() ? dyn_cast<arith::FloorDivSIOp>(*key.user_begin()) : nullptr;
  const int64_t divisor = quotient ? getConstantIntValue(quotient.getRhs()).value_or(1) : 1;
  return {std::clamp<int64_t>(divisor, 1, 1 << 20), hasOffset};
}

} // namespace

KeyCheck::KeyCheck(ItemKernel& kernel, attn::AttentionOp op, KeyBlocks& blocks)
    : kernel_(kernel), b_(kernel.b), op_(op), blocks_(blocks) {
  for (const Value term : termsOf(op.getCheck()))
    (dependsOn(term, indicesOf(op.getCheck()).column) ? byKey_ : byRequest_).push_back(term);
  isSound_ = setName(holdsAt(byRequest_, b_.i32(0)), "isSound");
}

Value KeyCheck::holdsAt(ValueRange terms, Value key) {
  Region& region = op_.getCheck();
  IRMapping mapping;
  mapping.map(indicesOf(region).batch, kernel_.rows.batch);
  mapping.map(indicesOf(region).column, key);
  Value all = b_.boolean(true);
  for (const Value term : terms) all = b_.both(b_.cloneSlice(term, region.front(), mapping), all);
  return all;
}

Value KeyCheck::runCount() {
  const KeyRange reach = blocks_.reach();
  const auto [length, hasOffset] = runOf(indicesOf(op_.getCheck()).column);
  // The first run may begin before the reach.
  const Value before = hasOffset ? b_.i32(length - 1) : b_.rem(reach.begin, b_.i32(length));
  return b_.ceilDiv(b_.add(b_.max(b_.sub(reach.end, reach.begin), b_.i32(0)), before),
                    b_.i32(length));
}

Value KeyCheck::firstFailure(Value groups, int64_t runs) {
  const KeyRange reach = blocks_.reach();
  const int64_t length = runOf(indicesOf(op_.getCheck()).column).length;
  const Value last = b_.add(reach.end, -1);
  auto seek = b_.make<tile::SeekOp>("failed", b_.getI32Type(), b_.i32(0), groups);
  const Builder::Guard guard(b_);
  const Value group = b_.enter(seek.getBodyRegion(), {"group"})->getArgument(0);
  const Value first = b_.add(reach.begin, b_.mul(group, runs * length));
  Value all = b_.boolean(true);
  for (int64_t n = 0; n < runs; ++n)
    all = b_.both(holdsAt(byKey_, b_.min(b_.add(first, n * length), last)), all);
  tile::YieldOp::create(b_, b_.negate(all));
  return seek;
}

Value KeyCheck::isPlainlySound() {
  if (byKey_.empty()) return isSound_;
  const Value runs = runCount(), few = b_.select(b_.less(b_.i32(kLanes), runs), b_.i32(0), runs);
  return b_.both(isSound_, b_.equal(firstFailure(few, 1), runs));
}

Value KeyCheck::firstSuspect(int64_t runsAtOnce) {
  const KeyRange reach = blocks_.reach();
  if (byKey_.empty()) return reach.begin;
  const int64_t length = runOf(indicesOf(op_.getCheck()).column).length;
  const Value groups = b_.ceilDiv(runCount(), b_.i32(runsAtOnce));
  const Value failed = firstFailure(groups, runsAtOnce);
  // The key that stood for a run may have been its last.
  const Value first = b_.add(b_.add(reach.begin, b_.mul(failed, runsAtOnce * length)), -length);
  const Value found = b_.select(b_.less(failed, groups), first, reach.end);
  return setName(b_.max(b_.select(isSound_, found, b_.i32(0)), reach.begin), "firstSuspect");
}

Value KeyCheck::failuresAmong(Value key, int64_t count) {
  Region& score = op_.getScore();
  const Value keys = b_.make<tile::IotaOp>("keys", b_.tileType(1, count, b_.getI32Type()), key);
  auto mark = [&](ValueRange x) {
    // A score hides its key, too, if it is minus infinity. A row that doesn't exist reads as zeros.
    IRMapping at;
    at.map(score.getArguments(),
           Values{b_.f32(0), kernel_.rows.batch, kernel_.rows.head, x[0], x[1]});
    const Value hidden = b_.f32(-INFINITY);
    const Value isHidden = b_.fold<arith::CmpFOp>(
        arith::CmpFPredicate::OEQ, b_.cloneSlice(yielded(score), score.front(), at), hidden);
    return b_.select(b_.either(isHidden, b_.both(isSound_, holdsAt(byKey_, x[1]))), hidden,
                     b_.f32(0));
  };
  return b_.make<tile::RowMaxOp>(
      "failures", blocks_.applyWholeMask(
                      b_.map("failures", {kernel_.rowIndices(), keys}, mark).getResult(), key));
}

Value KeyCheck::poison(Value tile, int64_t runsAtOnce) {
  auto spoil = [&](ValueRange x) {
    const Value fails = b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OEQ, x[1], b_.f32(0));
    return b_.select(fails, b_.f32(NAN), x[0]);
  };
  auto step = [&](Value index, ValueRange carried) {
    const Value key = b_.mul(index, kFewKeys);
    return b_.branch(blocks_.mayShow(key), carried, [&] {
      return Values{
          b_.map(nameOf(tile), {carried[0], failuresAmong(key, kFewKeys)}, spoil).getResult()};
    });
  };
  return b_.branch(setName(b_.negate(isPlainlySound()), "needsSearch"), tile, [&] {
    const Value first = firstSuspect(runsAtOnce), end = blocks_.reach().end, few = b_.i32(kFewKeys);
    return b_.branch(setName(b_.less(first, end), "isSuspect"), tile, [&] {
      return b_.loop("part", b_.div(first, few), b_.ceilDiv(end, few), tile, step);
    });
  })[0];
}

} // namespace attnc
