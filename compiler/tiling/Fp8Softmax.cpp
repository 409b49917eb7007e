// A softmax whose weights are e4m3, which spans 18 powers of two. Behind one dominant key,
// thousands of weights that round to zero would be much of a row. So m also comes down, to a
// block's own largest score.
#include "compiler/tiling/OuterAccumulator.h"
#include "compiler/tiling/Softmax.h"

#include <cfloat>

using namespace mlir;

namespace attnc {
namespace {

class Fp8Softmax : public Softmax {
public:
  Fp8Softmax(Builder& b, const Schedule& schedule, const SoftmaxOptions& options)
      : Softmax(b, schedule, options, /*lift=*/8) {}

  Values start() override {
    Values state = Softmax::start();
    state.append(
        {fill("peak", -FLT_MAX, 1), fill("worth", 0, 1), b_.i32(0), b_.i32(-1), b_.i32(0)});
    return state;
  }

  Values advance(Values& state, Value& output, Value scores, const Iteration& iteration) override {
    const Value largest = b_.make<tile::RowMaxOp>("largest", scores), earlier = state[0];
    const Value shift = shiftOf(earlier);
    const Value moves = anyRow("moves", {earlier, largest, shift}, [&](ValueRange x) {
      return b_.either(b_.negate(suits(x[0], x[1])), isHuge(x[2]));
    });
    const Values scaled{state[kSoftmaxTotal], output, state[kWorth]};
    Values now{scores, shift, earlier, state[kPeak], b_.boolean(false)};
    now.append(scaled);
    now = b_.branch(b_.either(iteration.isFirst, moves), now, [&] {
      const Value peak = combine<arith::MaxNumFOp>("peak", state[kPeak], largest);
      const Value maximum = maximumFor(earlier, largest, peak);
      Values results = scoresAndShift(scores, maximum);
      results.append({maximum, peak, anyRow("leaps", {peak, state[kPeak]}, [&](ValueRange x) {
                        return exceeds(gap(x[0], x[1]), b_.f32(kLeap));
                      })});
      results.append(b_.branch(b_.negate(iteration.isFirst), scaled,
                               [&] { return moved(scaled, earlier, maximum); }));
      return results;
    });
    state[0] = now[2], state[kPeak] = now[3];
    const Value leaps = now[4];
    Values weights = weighShifted(now[0], now[1], now[5]), others{now[6], now[7]};
    state[kSoftmaxTotal] = weights.pop_back_val();

    const Value blocks = state[kBlocks];
    const Value isDue = b_.both(b_.equal(blocks, state[kDue]), b_.negate(iteration.isFirst));
    others.append({state[kLast], state[kDue]});
    others = b_.branch(setName(isDue, "isDue"), others, [&] {
      OuterAccumulator outer{others[1], others[2], others[3]};
      const Value total = b_.make<tile::RowSumOp>("rowTotal", state[kSoftmaxTotal]);
      const Value rest = outer.fill(b_, schedule_, others[0], total, blocks);
      return Values{rest, outer.worth, outer.last, outer.due};
    });
    output = others[0];
    state[kWorth] = others[1], state[kLast] = others[2];
    state[kBlocks] = setName(b_.add(blocks, 1), "blocks");
    state[kDue] = b_.select(leaps, state[kBlocks], others[3]);
    return weights;
  }

  Value complete(ValueRange state, Value output) override {
    return OuterAccumulator{state[kWorth], state[kLast], state[kDue]}.restore(b_, output);
  }

private:
  /// The rest of the state: the true maximum, an OuterAccumulator, and the blocks so far.
  enum : std::uint8_t { kPeak = 2, kWorth, kLast, kDue, kBlocks };

  // In powers of two: how far a block's largest weight may lie under that of m; how far m may come
  // down, which leaves a million keys that round to zero a thousandth of the row; and a rise in the
  // maximum after which the accumulator would cut off the products that follow.
  static constexpr float kSlack = 5, kDepth = 12, kLeap = 3;

  /// Whether m can stay for a block with this `largest` score, which may hide it wholly.
  Value suits(Value maximum, Value largest) {
    const Value fall = gap(maximum, largest);
    return b_.both(b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OGE, maximum, largest),
                   b_.either(exceeds(b_.f32(kSlack), fall), exceeds(fall, b_.f32(kDepth + 18))));
  }

  Value maximumFor(Value earlier, Value largest, Value peak) {
    const Value depth =
        b_.fold<arith::MinNumFOp>(over(b_.f32(kDepth), options_.log2Scale), b_.f32(0x1p100F));
    return rows("maximum", {earlier, largest, peak}, [&](ValueRange x) {
      return b_.select(suits(x[0], x[1]), x[0],
                       b_.fold<arith::MaxNumFOp>(x[1], b_.fold<arith::SubFOp>(x[2], depth)));
    });
  }
};

} // namespace

std::unique_ptr<Recurrence> fp8Softmax(Builder& b, const Schedule& schedule,
                                       const SoftmaxOptions& options) {
  return std::make_unique<Fp8Softmax>(b, schedule, options);
}

} // namespace attnc
