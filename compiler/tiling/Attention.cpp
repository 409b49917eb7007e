// attn.attention as a kernel: for each work item, a loop over blocks of keys.
#include "compiler/analysis/FiniteMasks.h"
#include "compiler/analysis/FusedPasses.h"
#include "compiler/choose/Narrowing.h"
#include "compiler/support/LseResidual.h"
#include "compiler/tiling/KeyCheck.h"
#include "compiler/tiling/Splitting.h"

#include <mlir/IR/Matchers.h>

#include <numbers>

using namespace mlir;

namespace attnc {
namespace {

using attn::Reduction;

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

/// Whether `value` comes from a table with an entry for each score, whose summary would cost as
/// much as it saves.
bool readsEachScore(Region& region, Value value) {
  const RegionIndices at = indicesOf(region);
  return llvm::any_of(region.getOps<attn::LookupOp>(), [&](attn::LookupOp lookup) {
    return dependsOn(value, lookup.getResult()) && dependsOn(lookup, at.row) &&
           dependsOn(lookup, at.column);
  });
}

class Tiler {
public:
  Tiler(attn::AttentionOp op, attn::AttentionOp maximum, const Problem& problem,
        const Schedule& schedule, Packing packing)
      : op_(op), problem_(problem), schedule_(schedule), packing_(packing), kernel_(op, packing),
        b_(kernel_.b),
        weightType_(op.getValue() ? typeOf(op.getValue()).getElementType() : b_.getF32Type()),
        score_(yielded(op.getScore())) {
    if (problem.folds) chunks_ = {int64_t{schedule.splitBlocks} * schedule.blockN};
    if (maximum) maximum_.emplace(b_, maximum, packing, /*asGathers=*/false);
  }

  void run(const Gpu& gpu) {
    if (!problem_.byteKeys) recurrence_ = makeRecurrence();
    const Value queries = loadable(b_, op_.getQuery(), packing_);
    keySource_ = loadable(b_, op_.getKey());
    if (op_.getValue()) valueSource_ = prepareValues();
    readsKeysOnce_ = readsKeysOnce(problem_, schedule_);
    const Value keys = b_.size(op_.getKey().getType().getDim(attn::kRow));
    kernel_.enter(cast<tile::ScheduleAttr>(op_.getScheduleAttr()), op_.getQuery().getType(),
                  schedule_.blockM, splittingOf(b_, op_, schedule_, gpu, chunks_));
    kernel_.markMask(problem_.triangular, problem_.sliding);
    if (problem_.byteKeys) recurrence_ = makeRecurrence(); // its scale may be the item's own
    KeyBlocks blocks(kernel_, op_, keys, schedule_.blockN, b_.i32(1), chunks_);
    // Which blocks are faint depends on the tile's other rows.
    if (!problem_.invariant) blocks.skipFaint(op_, problem_, packing_.group);
    if (isView(keySource_) || (valueSource_ && isView(valueSource_)))
      reach_ = blocks.boundsFor(isView(keySource_) ? keySource_ : valueSource_);
    query_ = load("query", queries, kernel_.rows.first, schedule_.blockM,
                  paddedKeySize(problem_, schedule_), {b_.i32(0), kernel_.length});
    if (!op_.getCheck().empty()) check_.emplace(kernel_, op_, blocks);
    // Ampere's warps wait for their first keys here, and a short item has no other time to spare.
    if (check_ && schedule_.family == Family::Ampere) check_->tryAtOnce();

    if (maximum_) recurrence_ = withMaximum(b_, schedule_, std::move(recurrence_), scale_);
    Values state = recurrence_->start();
    // Where blocks may be skipped, the loop remembers the chunk of the last that it visited.
    const bool remembers = chunks_ && !problem_.chosen && MaskBounds(op_.getMask()).hasRemainder();
    if (remembers) state.insert(state.begin(), b_.i32(0));
    if (op_.getValue())
      state.push_back(
          b_.make<tile::FillOp>("output", floats(paddedValueSize(problem_, schedule_)), b_.f32(0)));
    state =
        b_.loop("block", blocks.begin(), blocks.end(), state, [&](Value index, ValueRange carried) {
          const Value key = blocks.keyOf(index);
          Iteration iteration = blocks.iterationOf(index);
          const KeyBlocks::Verdict verdict = blocks.judge(key);
          return b_.branch(verdict.visited, carried, [&] {
            const Value chunk = chunks_ ? chunks_->chunkOf(b_, key) : Value();
            if (chunks_) {
              const Value goesOn = remembers ? b_.equal(chunk, carried.front())
                                             : b_.less(chunks_->startOf(b_, chunk), key);
              iteration.startsChunk =
                  setName(b_.negate(b_.either(iteration.isFirst, goesOn)), "startsChunk");
            }
            const Value products = multiplyKeys(key);
            const Value scores = applyOddFactor(applyScore(products, key));
            Values next = accumulate(carried.drop_front(remembers ? 1 : 0), products,
                                     blocks.applyMask({scores}, key, verdict)[0], key, iteration);
            if (remembers) next.insert(next.begin(), chunk);
            return next;
          });
        });
    if (remembers) state.erase(state.begin());
    Value output = op_.getValue() ? state.pop_back_val() : Value();
    recurrence_->flush(state, output);
    // After the loop, the check finds its tables in the L1 cache.
    if (check_) state[kSoftmaxTotal] = check_->poison(state[kSoftmaxTotal]);
    storeResults(state, output);
    if (maximum_) maximum_->replace();
    kernel_.finish();
  }

private:
  /// A softmax applies a positive factor for free, so that one is taken off the score.
  std::unique_ptr<Recurrence> makeRecurrence() {
    const Type weightType = problem_.weighted ? b_.getF32Type() : weightType_;
    if (op_.getReduction() == Reduction::Sum) return runningSum(b_, schedule_, weightType);
    if (op_.getReduction() == Reduction::Max) return runningMax(b_, schedule_);
    Value scale = b_.f32(1);
    if (auto product = score_.getDefiningOp<arith::MulFOp>();
        product && isPositive(product.getRhs())) {
      IRMapping none;
      scale = b_.cloneSlice(product.getRhs(), op_.getScore().front(), none);
      // Positive factors may still underflow, and a hidden score times zero would be NaN.
      if (isa_and_present<arith::MulFOp, arith::DivFOp>(scale.getDefiningOp()))
        scale = b_.fold<arith::MaxNumFOp>(scale, b_.f32(std::numeric_limits<float>::min()));
      score_ = product.getLhs();
    }
    if (problem_.byteKeys) scale = withDescales(scale);
    scale_ = scale;
    const Value log2Scale =
        b_.make<arith::MulFOp>("log2Scale", scale, b_.f32(std::numbers::log2e_v<float>));
    return onlineSoftmax(b_, schedule_,
                         {weightType, scale, log2Scale, problem_.invariant,
                          chunks_ ? paddedValueSize(problem_, schedule_) : 0});
  }

  /// Takes the factors that are the same for a whole item off the score too. They may be anything,
  /// so where their product isn't an ordinary positive number, it multiplies the scores after all.
  Value withDescales(Value scale) {
    Region& region = op_.getScore();
    Value factor;
    for (; isUniformlyScaled(score_); score_ = score_.getDefiningOp()->getOperand(0)) {
      IRMapping item;
      item.map(Values{indicesOf(region).batch, indicesOf(region).head},
               Values{kernel_.rows.batch, kernel_.rows.head});
      const Value own = b_.cloneSlice(score_.getDefiningOp()->getOperand(1), region.front(), item);
      factor = factor ? b_.fold<arith::MulFOp>(factor, own) : own;
    }
    if (!factor) return scale;
    const Value both = setName(b_.fold<arith::MulFOp>(factor, scale), "descale");
    auto isBelow = [&](Value x, Value y) {
      return b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OLT, x, y);
    };
    const Value isUsual = b_.both(isBelow(b_.f32(0x1p-60F), both), isBelow(both, b_.f32(0x1p60F)));
    oddFactor_ = factor;
    isOdd_ = setName(b_.negate(isUsual), "isOdd");
    return b_.select(isUsual, both, scale);
  }

  /// Beside whole sequences of 8-bit keys, values come from a pass that transposes their blocks, or
  /// widens them.
  Value prepareValues() {
    const Value values = op_.getValue();
    if (problem_.sharesValues) return keySource_;
    if (!problem_.byteKeys || problem_.cached || !(problem_.byteValues || isView(values)))
      return loadable(b_, values);
    if (!problem_.byteValues) {
      const Value wide = b_.make<tile::BufferOp>("wideValues", values.getType(), Value());
      tile::WidenOp::create(b_, values, wide);
      return wide;
    }
    const attn::TensorType type = typeOf(values);
    valueBlocks_ = setName(
        b_.fold<arith::CeilDivSIOp>(b_.size(type.getDim(attn::kRow)), b_.i32(schedule_.blockN)),
        "valueBlocks");
    valueBlocks_ = b_.max(valueBlocks_, b_.i32(1));
    const Value transposed =
        b_.make<tile::BufferOp>("transposedValues",
                                attn::TensorType::get(b_.getContext(),
                                                      {type.getDim(attn::kBatch),
                                                       type.getDim(attn::kHead),
                                                       type.getDim(attn::kColumn),
                                                       {schedule_.blockN}},
                                                      weightType_),
                                valueBlocks_);
    tile::TransposeOp::create(b_, values, transposed);
    return transposed;
  }

  tile::TileType floats(int64_t columns) {
    return b_.tileType(schedule_.blockM, columns, b_.getF32Type());
  }

  attn::Dim heads() { return packing_.packed(op_.getQuery().getType()).getDim(attn::kHead); }

  Value load(StringRef name, Value tensor, Value row, int64_t rows, int64_t columns,
             ValueRange bounds, Value batch = {}) {
    const int64_t group = heads().factor / typeOf(tensor).getDim(attn::kHead).factor;
    return b_.make<tile::LoadOp>(name, b_.tileType(rows, columns, typeOf(tensor).getElementType()),
                                 tensor, batch ? batch : kernel_.rows.batch,
                                 b_.div(kernel_.rows.head, b_.i32(group)), row,
                                 isView(tensor) ? bounds : ValueRange());
  }

  /// Past the last key, it reads past a block's last row, which gives zeros.
  Value loadTransposed(Value key, int64_t columns) {
    if (problem_.cached) {
      const Value values = load("values", valueSource_, key, columns, schedule_.blockN, reach_);
      values.getDefiningOp<tile::LoadOp>().setTransposed(true);
      return values;
    }
    const Value exists = b_.less(key, b_.size(typeOf(op_.getKey()).getDim(attn::kRow)));
    const Value block = b_.select(exists, b_.div(key, b_.i32(schedule_.blockN)), b_.i32(0));
    return load("values", valueSource_, b_.select(exists, b_.i32(0), b_.i32(columns)), columns,
                schedule_.blockN, {}, b_.add(b_.mul(kernel_.rows.batch, valueBlocks_), block));
  }

  Value multiplyKeys(Value key) {
    keys_ =
        load("keys", keySource_, key, schedule_.blockN, paddedKeySize(problem_, schedule_), reach_);
    return b_.make<tile::MatmulOp>("scores", floats(schedule_.blockN), query_, keys_,
                                   /*transposeB=*/true, Value());
  }

  /// Where a look-up's indices are each one number over the whole tile, it is made just once.
  /// Nor does a tile test an `attn.nan_if` that can't hold in it.
  Value applyScore(Value products, Value key) {
    Region& region = op_.getScore();
    if (score_ == region.getArgument(0)) return products;
    RegionMap general{score_, indicesOf(region), {}, key, schedule_.blockN, b_.getF32Type()};
    // A score that ignores its product still takes it in, so that the loop keeps its shape.
    if (!dependsOn(score_, region.getArgument(0))) {
      const Value scores = kernel_.map("scores", general);
      return b_.map("scores", {scores, products}, [](ValueRange x) { return x[0]; }).getResult();
    }
    general.tiles.emplace_back(region.getArgument(0), products);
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
    for (attn::NanIfOp check : region.getOps<attn::NanIfOp>()) {
      if (readsEachScore(region, check.getCondition())) continue;
      const Value mayFail = intervals.of(check.getCondition()).high;
      if (matchPattern(mayFail, m_One())) continue;
      isSteady = b_.both(b_.negate(mayFail), isSteady);
      steady.scalars.emplace_back(check.getCondition(), b_.boolean(false));
    }
    if (maskedExponentOf(op_)) isSteady = b_.both(settleFiniteMask(intervals, steady), isSteady);
    auto withTables = [&](RegionMap what) {
      IRMapping settled;
      for (const auto& [value, scalar] : what.scalars) settled.map(value, scalar);
      what.tiles.append(kernel_.lookUpTiles(region, score_, key, schedule_.blockN));
      llvm::erase_if(what.tiles, [&](auto tile) { return settled.contains(tile.first); });
      return Values{kernel_.map("scores", what)};
    };
    if (steady.scalars.empty()) return withTables(general)[0];
    return b_.choose(
        setName(b_.both(isSteady, intervals.isSound()), "isSteady"),
        [&] { return withTables(steady); }, [&] { return withTables(general); })[0];
  }

  /// Whether a finite mask is the same all over a tile, as it mostly is; `steady` then has its
  /// value.
  Value settleFiniteMask(Intervals& intervals, RegionMap& steady) {
    Value isSteady = b_.boolean(true);
    for (Operation& op : op_.getScore().front()) {
      auto choice = dyn_cast<arith::SelectOp>(op);
      if (choice && mayBeFill(choice.getTrueValue()) != mayBeFill(choice.getFalseValue())) {
        const bool spares = mayBeFill(choice.getFalseValue());
        const Interval holds = intervals.of(choice.getCondition());
        isSteady = b_.both(spares ? holds.low : b_.negate(holds.high), isSteady);
        steady.scalars.emplace_back(choice.getCondition(), b_.boolean(spares));
      }
      auto lookup = dyn_cast<attn::LookupOp>(op);
      if (!lookup || !readsFloatMask(lookup)) continue;
      if (const Interval x = intervals.of(lookup)) {
        auto bits = [&](Value y) { return b_.fold<arith::BitcastOp>(b_.getI32Type(), y); };
        isSteady =
            b_.both(b_.both(b_.equal(bits(x.low), bits(x.high)),
                            b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OEQ, x.low, x.high)),
                    isSteady);
        steady.scalars.emplace_back(lookup, x.low);
      }
    }
    return isSteady;
  }

  Value applyOddFactor(Value scores) {
    if (!isOdd_) return scores;
    auto product = [&](ValueRange x) { return b_.fold<arith::MulFOp>(x[0], oddFactor_); };
    return b_.branch(isOdd_, scores,
                     [&] { return Values{b_.map("scores", scores, product).getResult()}; })[0];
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
    return b_.map("weights", {part, factors}, product, weightType_).getResult();
  }

  Values accumulate(Values state, Value products, Value scores, Value key,
                    const Iteration& iteration) {
    Value output = op_.getValue() ? state.pop_back_val() : Value();
    Values weights = recurrence_->advance(state, output, scores, iteration);
    if (!output) return state;
    const int64_t rows = schedule_.blockN / schedule_.parts,
                  columns = tile::matrixOf(output).columns;
    if (problem_.weighted)
      for (auto [n, part] : llvm::enumerate(weights))
        part = applyWeight(part, products, key, static_cast<int64_t>(n) * rows);
    const bool transposed = problem_.byteValues;
    const Value values = readsKeysOnce_ ? keys_
                         : transposed
                             ? loadTransposed(key, columns)
                             : load("values", valueSource_, key, schedule_.blockN, columns, reach_);
    for (auto [n, part] : llvm::enumerate(weights)) {
      const Value first = b_.i32(static_cast<int64_t>(n) * rows), zero = b_.i32(0);
      const Value own =
          transposed ? b_.make<tile::SliceOp>("values", b_.tileType(columns, rows, weightType_),
                                              values, zero, first)
                     : b_.make<tile::SliceOp>("values", b_.tileType(rows, columns, weightType_),
                                              values, first, zero);
      output = b_.make<tile::MatmulOp>("output", output.getType(), part, own, transposed, output);
    }
    state.push_back(output);
    return state;
  }

  void storeResults(ValueRange state, Value output) {
    const Recurrence::Ending ending = recurrence_->finish(state);
    if (output) {
      const Value sums = output = recurrence_->complete(state, output);
      auto product = [&](ValueRange x) { return b_.fold<arith::MulFOp>(x[0], x[1]); };
      if (ending.factor) output = b_.map("output", {output, ending.factor}, product).getResult();
      Region& region = op_.getEpilogue();
      const auto type = cast<attn::TensorType>(op_.getOut().getType());
      const Type element = type.getElementType();
      RegionMap::Pairs given{{region.getArgument(0), output},
                             {region.getArgument(1), ending.statistic}};
      if (const Value residual = ending.shift ? takeResidual(region) : Value();
          residual && !residual.use_empty()) {
        auto lost = [&](ValueRange x) { return residualOf(b_, x[0], x[1], x[2]); };
        given.emplace_back(
            residual,
            b_.map("residual", {ending.statistic, ending.shift, ending.total}, lost).getResult());
      }
      if (schedule_.splits > 1)
        kernel_.storeSplit(chunks_ ? sums : output, ending.shift, ending.total,
                           type.getDim(attn::kColumn).factor, region);
      kernel_.store(kernel_.map("result", {yielded(region), indicesOf(region), given, b_.i32(0),
                                           tile::matrixOf(output).columns, element}),
                    0, b_.i32(0));
    }
    if (op_.getStatistic()) kernel_.store(ending.statistic, op_.getNumResults() - 1, b_.i32(0));
    if (maximum_)
      tile::StoreOp::create(b_, ending.maximum, maximum_->targetsOf(0).front(), kernel_.rows.batch,
                            kernel_.rows.head, kernel_.rows.first, b_.i32(0), false);
  }

  attn::AttentionOp op_;
  Problem problem_;
  Schedule schedule_;
  Packing packing_;
  ItemKernel kernel_;
  Builder& b_;
  Type weightType_;
  Value score_; ///< the value of the score region that goes to the recurrence
  Value scale_; ///< what a softmax multiplies that by
  std::unique_ptr<Recurrence> recurrence_;
  std::optional<Destinations> maximum_; ///< of a pass that shares this kernel
  std::optional<KeyChunks> chunks_;
  std::optional<KeyCheck> check_;
  Value isOdd_, oddFactor_; ///< see withDescales
  Value keySource_, valueSource_, valueBlocks_;
  bool readsKeysOnce_ = false;
  Values reach_; ///< the keys that may be read
  Value query_, keys_;
};

} // namespace

void tileAttentionOp(attn::AttentionOp op, const Problem& problem, const Schedule& schedule,
                     const Gpu& gpu) {
  const Packing packing{schedule.packedHeads != 0 ? problem.group : 1};
  const attn::AttentionOp maximum = FusedPasses(op).maximum;
  for (Region& region : op->getRegions())
    if (!region.empty()) packing.apply(region);
  Tiler(op, maximum, problem, schedule, packing).run(gpu);
}

} // namespace attnc
