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

} // namespace attnc
