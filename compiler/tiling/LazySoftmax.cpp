// A softmax that seeks the maximum only while that buys accuracy: as long as most rows are peaked.
// In a flat row, no single weight's rounding matters. So from a flat block on, m is used as it
// stands, and the partial sums, which are needed anyway, are tested against a limit that follows
// the largest block so far.
//
// A block above the limit may have a weight that dominates its row, and that weight is rounded. So
// the output is divided by the block's weights as P V takes them, which cancels the error; the LSE
// keeps the exact ones. The next block seeks again. Rarely, a weight is too large for its type, and
// its block is redone.
#include "compiler/tiling/Softmax.h"

#include <cfloat>
#include <cmath>

using namespace mlir;

namespace attnc {
namespace {

class LazySoftmax : public Softmax {
public:
  using Softmax::Softmax;

  Values start() override {
    Values state = Softmax::start();
    state.append({fill("excess", 0, tile::kPartialSums), fill("limit", -1, 1), b_.i32(0)});
    return state;
  }

  Values advance(Values& state, Value& output, Value scores, const Iteration& iteration) override {
    const Value earlier = state[0];
    const Value seeks =
        setName(b_.either(iteration.isFirst, b_.less(b_.i32(0), state[kRun])), "seeks");
    const Values begun = b_.branch(seeks, {scores, shiftOf(earlier), earlier, earlier}, [&] {
      const Value largest = b_.make<tile::RowMaxOp>("largest", scores);
      const Value maximum = combine<arith::MaxNumFOp>("maximum", earlier, largest);
      Values results = scoresAndShift(scores, maximum);
      results.append({maximum, largest});
      return results;
    });
    state[0] = begun[2];
    Block block{weighShifted(begun[0], begun[1], noSums()), state, output};
    const Value isHigh = anyRow("anyHigh", {block.sums(), state[kLimit]}, [&](ValueRange x) {
      return b_.fold<arith::CmpFOp>(arith::CmpFPredicate::UGT, x[0], x[1]);
    });

    // The output changes only here, so the weights above needn't wait for the last block's P V.
    when(b_.either(seeks, isHigh), block, [&](Block& own) {
      when(b_.negate(seeks), own, [&](Block& high) {
        const Value redo = setName(isUnsafe(high.sums(), begun[1]), "redo");
        when(redo, high, [&](Block& x) { weighAnew(x, begun[0]); });
        when(b_.negate(redo), high, [&](Block& x) { noteRounding(x); });
      });
      const Value rose = anyRose(earlier, own.state[0]);
      when(b_.both(rose, b_.negate(iteration.isFirst)), own, [&](Block& x) { shrink(x, earlier); });
      own.state[kRun] = setName(b_.add(own.state[kRun], 1), "run");
      when(isTested(own.state[kRun]), own, [&](Block& x) {
        const Value total = b_.make<tile::RowSumOp>("blockTotal", x.sums());
        x.state[kLimit] = raisedLimit(x.state, total);
        const Value goesOn =
            b_.either(b_.negate(seeks), isPeaked(total, begun[3], x.state[0], earlier));
        x.state[kRun] = b_.select(goesOn, x.state[kRun], b_.i32(0));
      });
    });
    state = block.state, output = block.output;
    state[kSoftmaxTotal] =
        combine<arith::AddFOp>("total", state[kSoftmaxTotal], block.weights.pop_back_val());
    return block.weights;
  }

protected:
  Value divisor(ValueRange state, Value total) override {
    return combine<arith::AddFOp>("roundedTotal", total,
                                  b_.make<tile::RowSumOp>("excess", state[kExcess]));
  }

private:
  /// The rest of the state. The excess is what rounding has added to the total.
  enum : std::uint8_t { kExcess = 2, kLimit, kRun };

  /// The limit, over the sum of the largest block.
  static constexpr float kMargin = 1.4F;
  /// A block is peaked if its n weights add up to less than this times sqrt(n) of their largest.
  /// With normal scores, most blocks do from a deviation of 1.4 on.
  static constexpr float kPeaked = 0.8F;
  /// A block whose weights add up to less than this adds nothing to a row's error.
  static constexpr float kNegligible = 0x1p-10F;
  /// Where the maximum gains this power of two in each block, the limit wouldn't hold for long.
  static constexpr float kRising = 0.25F;
  /// A run of seeking blocks that is this long is likely to go on, and is tested only this often.
  static constexpr int kLongRun = 4;

  /// What a block's branches may change.
  struct Block {
    Values weights; ///< the parts, and their sums
    Values state;
    Value output; ///< may be null

    [[nodiscard]] Value sums() const { return weights.back(); }
    [[nodiscard]] Values values() const {
      Values all = weights;
      all.append(state);
      if (output) all.push_back(output);
      return all;
    }
  };

  void when(Value condition, Block& block, function_ref<void(Block&)> change) {
    const Values all = b_.branch(condition, block.values(), [&] {
      Block changed = block;
      change(changed);
      return changed.values();
    });
    block.weights = ValueRange(all).take_front(block.weights.size());
    block.state = ValueRange(all).slice(block.weights.size(), block.state.size());
    if (block.output) block.output = all.back();
  }

  Value isTested(Value run) {
    const Value isDue = b_.less(b_.fold<arith::AndIOp>(run, b_.i32(kLongRun - 1)), b_.i32(1));
    return setName(b_.either(b_.less(run, b_.i32(kLongRun)), isDue), "isTested");
  }

  /// Up to this partial sum, every weight fits its type, and the output has room in f32.
  Value mostSum() { return b_.f32(options_.weightType.isF16() ? 0x1p15F : 0x1p32F); }

  Value isUnsafe(Value sums, Value shift) {
    return anyRow("anyUnsafe", {sums, shift},
                  [&](ValueRange x) { return b_.either(exceeds(x[0], mostSum()), isHuge(x[1])); });
  }

  void weighAnew(Block& block, Value scores) {
    block.state[0] = raised(block.state[0], scores);
    block.weights = weigh(scores, block.state[0], noSums(), options_.weightType,
                          [&](ValueRange x) { return b_.fold<math::Exp2Op>(gap(x[0], x[1])); });
  }

  /// Brings what came before the block from the `earlier` maximum to the block's.
  void shrink(Block& block, Value earlier) {
    Values tiles{block.state[kSoftmaxTotal], block.state[kExcess], block.state[kLimit]};
    if (block.output) tiles.push_back(block.output);
    tiles = moved(tiles, earlier, block.state[0]);
    if (block.output) block.output = tiles.pop_back_val();
    llvm::copy(tiles, &block.state[kSoftmaxTotal]);
  }

  /// For a block above the limit, whose largest weight isn't exact.
  void noteRounding(Block& block) {
    if (!block.output) return;
    Value rounded = noSums();
    for (const Value part : ValueRange(block.weights).drop_back())
      rounded = b_.map("rounded", part, [](ValueRange x) { return x[0]; }, {}, rounded).getSums();
    block.state[kExcess] = combine<arith::AddFOp>(
        "excess", block.state[kExcess], combine<arith::SubFOp>("added", rounded, block.sums()));
  }

  /// Nothing passes the limit at a huge shift, such as that of a row that has seen no key.
  Value raisedLimit(ValueRange state, Value total) {
    return rows("limit", {state[kLimit], total, shiftOf(state[0])}, [&](ValueRange x) {
      const Value wanted = b_.fold<arith::MaxNumFOp>(x[0], product(x[1], b_.f32(kMargin)));
      return b_.select(isHuge(x[2]), b_.f32(-1), b_.fold<arith::MinNumFOp>(wanted, mostSum()));
    });
  }

  /// For a block with this `total` and this `largest` score. Rising rows count too.
  Value isPeaked(Value total, Value largest, Value maximum, Value earlier) {
    const Value flat = b_.f32(kPeaked * std::sqrt(static_cast<float>(schedule_.blockN)));
    auto test = [&](ValueRange x) {
      const Value rises =
          b_.both(exceeds(gap(x[2], x[3]), b_.f32(kRising)), exceeds(x[3], b_.f32(-FLT_MAX)));
      return b_.either(rises,
                       b_.both(exceeds(product(b_.fold<math::Exp2Op>(gap(x[1], x[2])), flat), x[0]),
                               exceeds(x[0], b_.f32(kNegligible))));
    };
    return b_.make<tile::MostOp>("isPeaked",
                                 rows("flags", {total, largest, maximum, earlier}, test));
  }
};

} // namespace

std::unique_ptr<Recurrence> lazySoftmax(Builder& b, const Schedule& schedule,
                                        const SoftmaxOptions& options) {
  return std::make_unique<LazySoftmax>(b, schedule, options);
}

} // namespace attnc
