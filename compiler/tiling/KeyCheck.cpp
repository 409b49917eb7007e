#include "compiler/tiling/KeyCheck.h"

#include <mlir/Dialect/Utils/StaticValueUtils.h>

using namespace mlir;

namespace attnc {
namespace {

constexpr int64_t kLanes = 32, kRunsAtOnce = 4;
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

// Each lane has a stretch of the runs, and its first look-ups are spread over that. They bring what
// the L1 cache has lost of the table back for the rest, so that only one step waits for memory.
Value KeyCheck::allKeysPass() {
  const KeyRange reach = blocks_.reach();
  const auto [length, hasOffset] = runOf(indicesOf(op_.getCheck()).column);
  // The first run may begin before the reach.
  const Value before = hasOffset ? b_.i32(length - 1) : b_.rem(reach.begin, b_.i32(length));
  const Value keys = b_.add(b_.max(b_.sub(reach.end, reach.begin), b_.i32(0)), before);
  const Value steps = setName(b_.ceilDiv(keys, b_.i32(kLanes * kRunsAtOnce * length)), "steps");
  const Value tests = b_.mul(steps, kLanes), stride = b_.mul(steps, length);
  const Value last = b_.add(reach.end, -1);
  auto failed = b_.make<tile::SeekOp>("failed", b_.getI32Type(), b_.i32(0), tests);
  {
    const Builder::Guard guard(b_);
    const Value test = b_.enter(failed.getBodyRegion(), {"test"})->getArgument(0);
    const Value lane = b_.rem(test, b_.i32(kLanes)), step = b_.div(test, b_.i32(kLanes));
    const Value first = b_.add(
        reach.begin, b_.add(b_.mul(lane, b_.mul(stride, kRunsAtOnce)), b_.mul(step, length)));
    Value all = b_.boolean(true);
    for (int64_t n = 0; n < kRunsAtOnce; ++n)
      all = b_.both(holdsAt(byKey_, b_.min(b_.add(first, b_.mul(stride, n)), last)), all);
    tile::YieldOp::create(b_, b_.negate(all));
  }
  return b_.equal(failed, tests);
}

void KeyCheck::tryAtOnce() {
  if (byKey_.empty()) return;
  const KeyRange reach = blocks_.reach();
  const int64_t length = runOf(indicesOf(op_.getCheck()).column).length;
  const Value lanes = b_.i32(kLanes), last = b_.add(reach.end, -1);
  auto failed = b_.make<tile::SeekOp>("failed", b_.getI32Type(), b_.i32(0), lanes);
  {
    const Builder::Guard guard(b_);
    const Value lane = b_.enter(failed.getBodyRegion(), {"lane"})->getArgument(0);
    const Value key = b_.min(b_.add(reach.begin, b_.mul(lane, length)), last);
    tile::YieldOp::create(b_, b_.negate(holdsAt(byKey_, key)));
  }
  const Value isShort = b_.less(b_.sub(last, reach.begin), b_.i32((kLanes - 1) * length + 1));
  isOpen_ = setName(b_.negate(b_.both(isShort, b_.equal(failed, lanes))), "isOpen");
}

Value KeyCheck::failuresAmong(Value key) {
  Region& score = op_.getScore();
  const Value keys = b_.make<tile::IotaOp>("keys", b_.tileType(1, kFewKeys, b_.getI32Type()), key);
  auto mark = [&](ValueRange x) {
    // A score hides its key, too, if it is minus infinity. A row that doesn't exist reads as zeros.
    IRMapping at;
    at.map(score.getArguments(),
           Values{b_.f32(0), kernel_.rows.batch, kernel_.rows.head, x[0], x[1]});
    const Value hidden = b_.f32(-INFINITY);
    const Value isHidden = b_.fold<arith::CmpFOp>(
        arith::CmpFPredicate::OEQ, b_.cloneSlice(yielded(score), score.front(), at), hidden);
    return b_.select(b_.either(isHidden, holdsAt(byKey_, x[1])), hidden, b_.f32(0));
  };
  return b_.make<tile::RowMaxOp>(
      "failures", blocks_.applyWholeMask(
                      b_.map("failures", {kernel_.rowIndices(), keys}, mark).getResult(), key));
}

Value KeyCheck::poisonForRequest(Value total) {
  auto spoil = [&](ValueRange x) {
    const Value sawNothing = b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OEQ, x[0], b_.f32(0));
    return b_.select(b_.either(isSound_, sawNothing), x[0], b_.f32(NAN));
  };
  return byRequest_.empty() ? total : b_.map(nameOf(total), total, spoil).getResult();
}

Value KeyCheck::poisonForKeys(Value total) {
  if (byKey_.empty()) return total;
  auto spoil = [&](ValueRange x) {
    const Value fails = b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OEQ, x[1], b_.f32(0));
    return b_.select(fails, b_.f32(NAN), x[0]);
  };
  auto step = [&](Value index, ValueRange carried) {
    const Value key = b_.mul(index, kFewKeys);
    return b_.branch(blocks_.mayShow(key), carried, [&] {
      return Values{b_.map(nameOf(total), {carried[0], failuresAmong(key)}, spoil).getResult()};
    });
  };
  return b_.branch(isOpen_ ? isOpen_ : b_.boolean(true), total, [&] {
    return b_.branch(setName(b_.negate(allKeysPass()), "isSuspect"), total, [&] {
      const KeyRange reach = blocks_.reach();
      const Value few = b_.i32(kFewKeys), end = b_.max(reach.end, b_.i32(0));
      return b_.loop("part", b_.div(reach.begin, few), b_.ceilDiv(end, few), total, step);
    });
  })[0];
}

} // namespace attnc
