#include "compiler/tiling/OuterAccumulator.h"

using namespace mlir;

namespace attnc {
namespace {

/// Where all products have one sign, the output then comes out at most 0.6% too small.
constexpr int kKeysAtOnce = 768;

} // namespace

Value OuterAccumulator::fill(Builder& b, const Schedule& schedule, Value output, Value total,
                             Value blocks) {
  const Value period = b.i32(kKeysAtOnce / schedule.blockN);
  // Ahead by half of what the last period added, the accumulator starts as far below zero as it
  // will end above. A period that a dominant key cut short says nothing of the next.
  const Value half = b.select(b.equal(b.sub(blocks, last), period), b.f32(0.5F), b.f32(0));
  auto gainOf = [&](ValueRange x) {
    const Value inverse = b.fold<arith::DivFOp>(b.f32(1), x[0], arith::FastMathFlags::arcp);
    const Value added = b.fold<math::FmaOp>(b.fold<arith::NegFOp>(x[1]), inverse, b.f32(1));
    const Value lead = b.fold<math::FmaOp>(added, half, b.f32(1));
    const Value none = b.fold<arith::CmpFOp>(arith::CmpFPredicate::OLT, x[0], b.f32(0x1p-100F));
    return b.select(none, b.f32(0), b.fold<arith::MulFOp>(lead, inverse));
  };
  const Value gain = b.map("gain", {total, worth}, gainOf).getResult();
  output = b.make<tile::PromoteOp>("output", output.getType(), output, worth, gain, total,
                                   b.less(b.i32(0), last), ValueRange());
  *this = {total, blocks, setName(b.add(blocks, period), "due")};
  return output;
}

Value OuterAccumulator::restore(Builder& b, Value output) const {
  return b.branch(b.less(b.i32(0), last), output, [&] {
    return Values{
        b.make<tile::AddOuterOp>("output", output.getType(), output, worth, ValueRange())};
  })[0];
}

} // namespace attnc
