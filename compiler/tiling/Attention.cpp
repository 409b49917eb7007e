// attn.attention as a kernel: for each work item, a loop over blocks of keys.
#include "compiler/tiling/KeyBlocks.h"

#include <mlir/IR/Matchers.h>

#include <numbers>

using namespace mlir;

namespace attnc {
namespace {

using attn::Reduction;

Value yielded(Region& region) { return region.front().back().getOperand(0); }
RegionIndices indicesOf(Region& region) {
  return RegionIndices::of(region.getArguments().take_back(4));
}

bool isPositive(Value value, int depth = 0) {
  if (APFloat constant(0.0F); matchPattern(value, m_ConstantFloat(&constant)))
    return constant.isNormal() && !constant.isNegative();
  Operation* op = value.getDefiningOp();
  if (!isa_and_present<arith::MulFOp, arith::DivFOp>(op)) return isPromisedPositive(value);
  return depth < 8 &&
         llvm::all_of(op->getOperands(), [&](Value x) { return isPositive(x, depth + 1); });
}

/// Whether an index can stay put over a whole tile: it is clamped, or divided.
bool maySaturate(attn::LookupOp lookup) {
  return llvm::any_of(*lookup->getBlock(), [&](Operation& op) {
    return isa<arith::MinSIOp, arith::MaxSIOp, arith::FloorDivSIOp, arith::DivSIOp>(op) &&
           dependsOn(lookup, op.getResult(0)) &&
           dependsOn(op.getResult(0), lookup->getBlock()->getArguments().back());
  });
}

class Tiler {
public:
  Tiler(attn::AttentionOp op, const Problem& problem, const Schedule& schedule)
      : op_(op), problem_(problem), schedule_(schedule), kernel_(op), b_(kernel_.b),
        half_(op.getQuery().getType().getElementType()), score_(yielded(op.getScore())),
        recurrence_(makeRecurrence()) {}

  void run() {
    const Value keys = b_.size(op_.getKey().getType().getDim(attn::kRow));
    kernel_.enter(cast<tile::ScheduleAttr>(op_.getScheduleAttr()), op_.getQuery().getType(),
                  schedule_.blockM);
    KeyBlocks blocks(kernel_, op_, keys, schedule_.blockN, recurrence_->sweeps());
    query_ = load("query", op_.getQuery(), kernel_.rows.first, schedule_.blockM,
                  paddedKeySize(problem_));

    Values state = recurrence_->start();
    if (op_.getValue())
      state.push_back(
          b_.make<tile::FillOp>("output", floats(paddedValueSize(problem_, schedule_)), b_.f32(0)));
    state =
        b_.loop("block", blocks.begin(), blocks.end(), state, [&](Value index, ValueRange carried) {
          const Value key = blocks.keyOf(index);
          const Round round = blocks.roundOf(index);
          const KeyBlocks::Verdict verdict = blocks.judge(key);
          return b_.branch(verdict.visited, carried, [&] {
            const Value products = multiplyKeys(key);
            return accumulate(carried, products,
                              blocks.applyMask(applyScore(products, key), key, verdict), key,
                              round);
          });
        });
    storeResults(state);
    kernel_.finish();
  }

private:
  /// A softmax applies a positive factor for free, so that one is taken off the score.
  std::unique_ptr<Recurrence> makeRecurrence() {
    const Type weightType = op_.getValue() && !problem_.weighted ? half_ : b_.getF32Type();
    if (op_.getReduction() == Reduction::Sum) return runningSum(b_, schedule_, weightType);
    if (op_.getReduction() == Reduction::Max) return runningMax(b_, schedule_);
    if (op_.getReduction() == Reduction::Kth) return rankSearch(b_, schedule_, op_.getRank());
    Value scale = b_.f32(1);
    if (auto product = score_.getDefiningOp<arith::MulFOp>();
        product && isPositive(product.getRhs())) {
      IRMapping none;
      scale = b_.cloneSlice(product.getRhs(), op_.getScore().front(), none);
      score_ = product.getLhs();
    }
    const Value log2Scale =
        b_.make<arith::MulFOp>("log2Scale", scale, b_.f32(std::numbers::log2e_v<float>));
    return onlineSoftmax(b_, schedule_, weightType, scale, log2Scale);
  }

  tile::TileType floats(int64_t columns) {
    return b_.tileType(schedule_.blockM, columns, b_.getF32Type());
  }

  Value load(StringRef name, TypedValue<attn::TensorType> tensor, Value row, int64_t rows,
             int64_t columns) {
    const int64_t group = op_.getQuery().getType().getDim(attn::kHead).factor /
                          tensor.getType().getDim(attn::kHead).factor;
    return b_.make<tile::LoadOp>(name, b_.tileType(rows, columns, half_), tensor,
                                 kernel_.rows.batch, b_.div(kernel_.rows.head, b_.i32(group)), row,
                                 ValueRange());
  }

  Value multiplyKeys(Value key) {
    const Value keys = load("keys", op_.getKey(), key, schedule_.blockN, paddedKeySize(problem_));
    return b_.make<tile::MatmulOp>("scores", floats(schedule_.blockN), query_, keys,
                                   /*transposeB=*/true, Value());
  }

  /// Where a look-up's indices are each one number over the whole tile, it is made just once.
  Value applyScore(Value products, Value key) {
    Region& region = op_.getScore();
    if (score_ == region.getArgument(0)) return products;
    // A score that ignores its product still takes it in, so that the loop keeps its shape.
    if (!dependsOn(score_, region.getArgument(0))) {
      const Value scores = kernel_.map(
          "scores", {score_, indicesOf(region), {}, key, schedule_.blockN, b_.getF32Type()});
      return b_.map("scores", {scores, products}, [](ValueRange x) { return x[0]; }).getResult();
    }
    const RegionMap general{score_, indicesOf(region), {{region.getArgument(0), products}},
                            key,    schedule_.blockN,  b_.getF32Type()};
    RegionMap steady = general;
    Value isSteady = b_.boolean(true);
    Intervals intervals = intervalsOver(b_, region.front(), kernel_.rows,
                                        {key, b_.add(key, schedule_.blockN - 1), schedule_.blockN});
    intervals.setUnknown(region.getArgument(0));
    for (attn::LookupOp lookup : region.getOps<attn::LookupOp>()) {
      if (!maySaturate(lookup)) continue;
      const auto bounds =
          llvm::map_to_vector(lookup.getIndices(), [&](Value x) { return intervals.of(x); });
      if (!llvm::all_of(bounds, [](Interval x) { return static_cast<bool>(x); })) continue;
      Values place;
      for (const Interval index : bounds) {
        isSteady = b_.both(b_.equal(index.low, index.high), isSteady);
        place.push_back(b_.convert(index.low, b_.getI32Type()));
      }
      steady.scalars.emplace_back(lookup,
                                  b_.make<attn::LookupOp>("steady", lookup.getTable(), place, 1));
    }
    if (steady.scalars.empty()) return kernel_.map("scores", general);
    return b_.choose(
        setName(b_.both(isSteady, intervals.isSound()), "isSteady"),
        [&] { return kernel_.map("scores", steady); },
        [&] { return kernel_.map("scores", general); });
  }

  Value applyWeight(Value part, Value products, Value key, int64_t column) {
    Region& region = op_.getWeight();
    const int64_t columns = tile::matrixOf(part).columns;
    const Value factors =
        kernel_.map("factors", {yielded(region),
                                indicesOf(region),
                                {{region.getArgument(0), b_.columnsOf(products, column, columns)}},
                                b_.add(key, column),
                                columns,
                                b_.getF32Type()});
    // A hidden key has no weight, whatever its factor is.
    auto product = [&](ValueRange x) {
      const Value none = b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OEQ, x[0], b_.f32(0));
      return b_.select(none, b_.f32(0), b_.fold<arith::MulFOp>(x[0], x[1]));
    };
    return b_.map("weights", {part, factors}, product, half_).getResult();
  }

  Values accumulate(Values state, Value products, Value scores, Value key, const Round& round) {
    Value output = op_.getValue() ? state.pop_back_val() : Value();
    Values weights = recurrence_->advance(state, output, scores, round);
    if (!output) return state;
    const int64_t rows = schedule_.blockN / schedule_.parts,
                  columns = tile::matrixOf(output).columns;
    if (problem_.weighted)
      for (auto [n, part] : llvm::enumerate(weights))
        part = applyWeight(part, products, key, static_cast<int64_t>(n) * rows);
    const Value values = load("values", op_.getValue(), key, schedule_.blockN, columns);
    for (auto [n, part] : llvm::enumerate(weights)) {
      const Value own = b_.make<tile::SliceOp>("values", b_.tileType(rows, columns, half_), values,
                                               b_.i32(static_cast<int64_t>(n) * rows), b_.i32(0));
      output = b_.make<tile::MatmulOp>("output", output.getType(), part, own, /*transposeB=*/false,
                                       output);
    }
    state.push_back(output);
    return state;
  }

  void storeResults(Values state) {
    Value output = op_.getValue() ? state.pop_back_val() : Value();
    const Recurrence::Ending ending = recurrence_->finish(state);
    if (output) {
      auto product = [&](ValueRange x) { return b_.fold<arith::MulFOp>(x[0], x[1]); };
      if (ending.factor) output = b_.map("output", {output, ending.factor}, product).getResult();
      Region& region = op_.getEpilogue();
      const Type element = cast<attn::TensorType>(op_.getOut().getType()).getElementType();
      kernel_.store(kernel_.map("result", {yielded(region),
                                           indicesOf(region),
                                           {{region.getArgument(0), output},
                                            {region.getArgument(1), ending.statistic}},
                                           b_.i32(0),
                                           tile::matrixOf(output).columns,
                                           element}),
                    0, b_.i32(0));
    }
    if (op_.getStatistic()) kernel_.store(ending.statistic, op_.getNumResults() - 1, b_.i32(0));
  }

  attn::AttentionOp op_;
  Problem problem_;
  Schedule schedule_;
  ItemKernel kernel_;
  Builder& b_;
  Type half_;
  Value score_; ///< the value of the score region that goes to the recurrence
  std::unique_ptr<Recurrence> recurrence_;
  Value query_;
};

} // namespace

void tileAttentionOp(attn::AttentionOp op, const Problem& problem, const Schedule& schedule) {
  Tiler(op, problem, schedule).run();
}

} // namespace attnc
