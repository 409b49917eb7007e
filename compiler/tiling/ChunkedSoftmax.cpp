// The softmax of KeyChunks.h. At a chunk's first block, the chunk before it is folded into an outer
// state, whose output lies in local memory:
//
//     top' = max(top, m scale)     earlier = exp(top - top')     own = exp(m scale - top')
//     outer = outer earlier + output own, and likewise for the totals
//
// A chunk in which a row sees nothing changes no bit of that, nor does a block.
#include "compiler/tiling/Softmax.h"

#include <cfloat>

using namespace mlir;

namespace attnc {
namespace {

class ChunkedSoftmax : public Softmax {
public:
  using Softmax::Softmax;

  Values start() override {
    outer_ = b_.make<tile::SpillOp>(
        "outer", b_.tileType(schedule_.blockM, options_.foldedColumns, b_.getF32Type()));
    Values state = Softmax::start();
    state.append({fill("top", -FLT_MAX, 1), fill("outerTotal", 0, 1)});
    return state;
  }

  Values advance(Values& state, Value& output, Value scores, const Iteration& iteration) override {
    state.append({state[kTop], state[kTop]}); // factors that go unused
    state = b_.branch(iteration.startsChunk, state, [&] {
      Values next = Softmax::start();
      next.append(fold(state));
      return next;
    });
    const Value own = state.pop_back_val(), earlier = state.pop_back_val();
    const Value before = state[0], maximum = state[0] = raised(before, scores);
    const Value shrink = shrinkage(before, maximum);
    const Values shifted = scoresAndShift(scores, maximum);
    Values weights = weighShifted(shifted[0], shifted[1],
                                  combine<arith::MulFOp>("total", state[kSoftmaxTotal], shrink));
    state[kSoftmaxTotal] = weights.pop_back_val();
    const Value factor = rows("factor", {own, shrink}, [&](ValueRange x) {
      return b_.select(iteration.startsChunk, x[0], x[1]);
    });
    output =
        b_.make<tile::FoldOp>("output", outer_, output, earlier, factor, iteration.startsChunk);
    return weights;
  }

  void flush(Values& state, Value& output) override {
    const Values last = fold(state);
    state = {last[0], last[1]};
    output = b_.make<tile::FoldOp>("output", outer_, output, last[2], last[3], Value());
  }

  Ending finish(ValueRange state) override {
    const Value top = state[0], total = state[kSoftmaxTotal];
    auto lse = [&](ValueRange x) {
      return b_.fold<arith::AddFOp>(x[0], b_.fold<math::LogOp>(x[1]));
    };
    return {inverseOf(total), rows("logSum", {top, total}, lse), top, total};
  }

private:
  enum : std::uint8_t { kTop = 2, kOuterTotal };

  /// The new top and outer total, `earlier` and `own`.
  Values fold(ValueRange state) {
    const Value shift =
        rows("shift", state[0], [&](ValueRange x) { return product(x[0], options_.scale); });
    const Value top = combine<arith::MaxNumFOp>("top", state[kTop], shift);
    auto decay = [&](ValueRange x) {
      return b_.fold<math::ExpOp>(b_.fold<arith::SubFOp>(x[0], x[1]));
    };
    const Value own = rows("own", {shift, top}, decay);
    const Value earlier =
        rows("earlier", {state[kTop], top, state[kOuterTotal]}, [&](ValueRange x) {
          const Value none = b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OEQ, x[2], b_.f32(0));
          return b_.select(none, b_.f32(0), decay(x));
        });
    const Value added = b_.make<tile::RowSumOp>("chunkTotal", state[kSoftmaxTotal]);
    const Value total =
        rows("outerTotal", {state[kOuterTotal], earlier, added, own},
             [&](ValueRange x) { return b_.fold<math::FmaOp>(x[0], x[1], product(x[2], x[3])); });
    return {top, total, earlier, own};
  }

  Value outer_;
};

} // namespace

std::unique_ptr<Recurrence> chunkedSoftmax(Builder& b, const Schedule& schedule,
                                           const SoftmaxOptions& options) {
  return std::make_unique<ChunkedSoftmax>(b, schedule, options);
}

} // namespace attnc
