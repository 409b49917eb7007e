// What the recurrences share, and those that aren't a softmax.
#include "compiler/tiling/Recurrence.h"

using namespace mlir;

namespace attnc {
namespace {

class RunningSum : public Recurrence {
public:
  RunningSum(Builder& b, const Schedule& schedule, Type weightType)
      : Recurrence(b, schedule), weightType_(weightType) {}

  Values start() override { return {fill("total", 0, tile::kPartialSums)}; }

  Values advance(Values& state, Value&, Value scores, const Iteration&) override {
    Values weights = weigh(scores, {}, state[0], weightType_, [](ValueRange x) { return x[0]; });
    state[0] = weights.pop_back_val();
    return weights;
  }

  Ending finish(ValueRange state) override {
    return {Value(), b_.make<tile::RowSumOp>("rowTotal", state[0])};
  }

private:
  Type weightType_;
};

class RunningMax : public Recurrence {
public:
  using Recurrence::Recurrence;

  Values start() override { return {fill("maximum", -INFINITY, 1)}; }

  Values advance(Values& state, Value&, Value scores, const Iteration&) override {
    state[0] = combine<arith::MaximumFOp>(
        "maximum", state[0], b_.make<tile::RowMaxOp>("largest", scores, /*propagateNan=*/true));
    return {};
  }

  Ending finish(ValueRange state) override { return {Value(), state[0]}; }
};

class WithMaximum : public RunningMax {
public:
  WithMaximum(Builder& b, const Schedule& schedule, std::unique_ptr<Recurrence> softmax,
              Value scale)
      : RunningMax(b, schedule), softmax_(std::move(softmax)), scale_(scale) {}

  Values start() override {
    Values state = softmax_->start();
    state.append(RunningMax::start());
    return state;
  }

  Values advance(Values& state, Value& output, Value scores, const Iteration& iteration) override {
    Values own{state.pop_back_val()};
    RunningMax::advance(own, output, scores, iteration);
    Values weights = softmax_->advance(state, output, scores, iteration);
    state.append(own);
    return weights;
  }

  Ending finish(ValueRange state) override {
    Ending ending = softmax_->finish(state.drop_back());
    auto scaled = [&](ValueRange x) { return b_.fold<arith::MulFOp>(x[0], scale_); };
    ending.maximum = b_.map("maximum", state.back(), scaled).getResult();
    return ending;
  }

private:
  std::unique_ptr<Recurrence> softmax_;
  Value scale_;
};

/// Finds the k-th largest score a bit at a time, from the top, among integers that order as floats
/// do. A bit stays set if at least k scores reach the candidate that has it.
class RankSearch : public Recurrence {
public:
  RankSearch(Builder& b, const Schedule& schedule, Value rank)
      : Recurrence(b, schedule), rank_(rank) {}

  [[nodiscard]] int sweeps() const override { return 32; }

  Values start() override {
    const Value found =
        b_.map("found", fill("", 0, 1), [&](ValueRange) { return b_.i32(0); }).getResult();
    return {found, fill("counts", 0, tile::kPartialSums)};
  }

  Values advance(Values& state, Value&, Value scores, const Iteration& iteration) override {
    const Value bit = b_.fold<arith::ShRUIOp>(b_.i32(INT32_MIN), iteration.sweep);
    auto withBit = [&](Value found) { return b_.fold<arith::OrIOp>(found, bit); };
    const Value candidate = b_.map("candidate", state[0], [&](ValueRange x) {
                                return floatOf(withBit(x[0]));
                              }).getResult();
    state[1] = weigh(scores, candidate, state[1], b_.getF32Type(), [&](ValueRange x) {
                 return b_.select(atLeast(x[0], x[1]), b_.f32(1), b_.f32(0));
               }).back();
    state = b_.branch(iteration.endsSweep, state, [&] {
      auto decide = [&](ValueRange x) {
        const Value rank = b_.fold<arith::SIToFPOp>(b_.getF32Type(), b_.max(rank_, b_.i32(1)));
        return b_.select(atLeast(x[1], rank), withBit(x[0]), x[0]);
      };
      const Value count = b_.make<tile::RowSumOp>("count", state[1]);
      return Values{b_.map("found", {state[0], count}, decide).getResult(),
                    fill("counts", 0, tile::kPartialSums)};
    });
    return {};
  }

  Ending finish(ValueRange state) override {
    return {Value(),
            b_.map("kth", state[0], [&](ValueRange x) { return floatOf(x[0]); }).getResult()};
  }

private:
  Value atLeast(Value a, Value b) {
    return b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OGE, a, b);
  }

  /// The integers below that of minus infinity are NaNs, and count as minus infinity.
  Value floatOf(Value ordered) {
    auto flipped = [&](int64_t bits) {
      return b_.fold<arith::BitcastOp>(b_.getF32Type(),
                                       b_.fold<arith::XOrIOp>(ordered, b_.i32(bits)));
    };
    constexpr int64_t kMinusInfinity = 0x007fffff;
    const Value negative =
        b_.select(b_.less(ordered, b_.i32(kMinusInfinity)), b_.f32(-INFINITY), flipped(-1));
    return b_.select(b_.less(ordered, b_.i32(0)), flipped(INT32_MIN), negative);
  }

  Value rank_;
};

} // namespace

Value Recurrence::fill(StringRef name, float value, int64_t columns) {
  return b_.make<tile::FillOp>(name, b_.tileType(schedule_.blockM, columns, b_.getF32Type()),
                               b_.f32(value));
}

Values Recurrence::weigh(Value scores, ValueRange rowValues, Value sums, Type weightType,
                         Builder::ElementFunction weight) {
  const int64_t columns = schedule_.blockN / schedule_.parts;
  Values results;
  for (int64_t column = 0; column < schedule_.blockN; column += columns) {
    Values inputs{b_.columnsOf(scores, column, columns)};
    llvm::append_range(inputs, rowValues);
    tile::MapOp weights = b_.map("weights", inputs, weight, weightType, sums);
    results.push_back(weights.getResult());
    sums = weights.getSums();
  }
  results.push_back(sums);
  return results;
}

std::unique_ptr<Recurrence> runningSum(Builder& b, const Schedule& schedule, Type weightType) {
  return std::make_unique<RunningSum>(b, schedule, weightType);
}

std::unique_ptr<Recurrence> runningMax(Builder& b, const Schedule& schedule) {
  return std::make_unique<RunningMax>(b, schedule);
}

std::unique_ptr<Recurrence> withMaximum(Builder& b, const Schedule& schedule,
                                        std::unique_ptr<Recurrence> softmax, Value scale) {
  return std::make_unique<WithMaximum>(b, schedule, std::move(softmax), scale);
}

std::unique_ptr<Recurrence> rankSearch(Builder& b, const Schedule& schedule, Value rank) {
  return std::make_unique<RankSearch>(b, schedule, rank);
}

} // namespace attnc
