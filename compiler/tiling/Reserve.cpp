#include "compiler/tiling/Reserve.h"

using namespace mlir;

namespace attnc {
namespace {

/// Where all products have one sign, the output then comes out at most 0.6% too small.
constexpr int kKeysAtOnce = 768;

Value periodOf(Builder& b, const Schedule& schedule) {
  return b.i32(kKeysAtOnce / schedule.blockN);
}

} // namespace

Value Reserve::prepare(Builder& b, const Schedule& schedule, Value output, Value total) {
  const Value period = periodOf(b, schedule), zero = b.i32(0);
  const Value isDue = b.both(b.less(zero, blocks), b.equal(b.rem(blocks, period), zero));
  const Values results = b.branch(setName(isDue, "isDue"), {output, worth}, [&] {
    const Value whole = b.make<tile::RowSumOp>("rowTotal", total);
    // Ahead by half of what the last blocks added, the accumulator starts as far below zero as it
    // will end above.
    auto gainOf = [&](ValueRange x) {
      const Value inverse = b.fold<arith::DivFOp>(b.f32(1), x[0], arith::FastMathFlags::arcp);
      const Value lead =
          b.fold<math::FmaOp>(b.fold<arith::MulFOp>(x[1], inverse), b.f32(-0.5F), b.f32(1.5F));
      const Value none = b.fold<arith::CmpFOp>(arith::CmpFPredicate::OLT, x[0], b.f32(0x1p-100F));
      return b.select(none, b.f32(0), b.fold<arith::MulFOp>(lead, inverse));
    };
    const Value gain = b.map("gain", {whole, worth}, gainOf).getResult();
    return Values{b.make<tile::SetAsideOp>("output", output.getType(), output, worth, gain, whole,
                                           b.less(period, blocks), ValueRange()),
                  whole};
  });
  worth = results[1];
  blocks = setName(b.add(blocks, 1), "blocks");
  return results[0];
}

Value Reserve::restore(Builder& b, const Schedule& schedule, Value output) const {
  return b.branch(b.less(periodOf(b, schedule), blocks), output, [&] {
    return Values{
        b.make<tile::TakeBackOp>("output", output.getType(), output, worth, ValueRange())};
  })[0];
}

} // namespace attnc
