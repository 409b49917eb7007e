// Gradients as a kernel: plain sums over blocks of keys, several of which may share their scores.
// The loop goes over the keys once for each head that is summed.
#include "compiler/analysis/FusedPasses.h"
#include "compiler/choose/HopperSpec.h"
#include "compiler/support/PackedRows.h"
#include "compiler/tiling/Hoisting.h"
#include "compiler/tiling/KeyBlocks.h"
#include "compiler/tiling/PartialSums.h"

using namespace mlir;

namespace attnc {
namespace {

constexpr int64_t kTiledRows = 64;

Value applyEpilogue(ItemKernel& kernel, attn::AttentionOp op, Value sums, Type element) {
  Region& region = op.getEpilogue();
  return kernel.map("result", {yielded(region),
                               indicesOf(region),
                               {{region.getArgument(0), sums}},
                               kernel.b.i32(0),
                               tile::matrixOf(sums).columns,
                               element});
}

/// Replaces the op for dQ by a kernel that finishes its `sums`.
void collect(attn::AttentionOp op, Value sums, int64_t columns, StringRef gpu) {
  // Packed sums are finished where they lie, with the spare rows, which are zeros.
  if (auto scatter = dyn_cast<attn::ScatterOp>(*op->user_begin())) {
    op.getOut().setType(scatter.getType());
    scatter.replaceAllUsesWith(op.getOut());
    scatter.erase();
  }
  ItemKernel kernel(op, {}, /*asGathers=*/true);
  Builder& b = kernel.b;
  kernel.enter(tile::ScheduleAttr::get(op.getContext(), gpu, ""), typeOf(sums), kTiledRows);
  const Value tile =
      b.make<tile::CollectOp>("sums", b.tileType(kTiledRows, columns, b.getF32Type()), sums,
                              kernel.rows.batch, kernel.rows.head, kernel.rows.first);
  kernel.store(applyEpilogue(kernel, op, tile, typeOf(op.getOut()).getElementType()), 0, b.i32(0));
  kernel.finish();
}

class GradientTiler {
public:
  GradientTiler(const FusedPasses& fused, const Problem& problem, const Schedule& schedule,
                const Sinks& sinks)
      : fused_(fused), op_(fused.leader), problem_(problem), schedule_(schedule), sinks_(sinks),
        sink_(sinks.lookup(op_.getValue() ? fused.terms : op_)),
        kernel_(op_, {}, /*asGathers=*/schedule.storeColumns == 0), b_(kernel_.b),
        score_(op_.getScore()), indices_(indicesOf(score_)),
        operandType_(op_.getQuery().getType().getElementType()),
        partColumns_(schedule.blockN / schedule.parts) {
    if (fused_.dv) {
      dv_.emplace(b_, fused_.dv, Packing(), /*asGathers=*/schedule.storeColumns == 0);
      roots_.push_back(mergeInto(score_, fused_.dv.getScore()));
    }
    roots_.push_back(yielded(score_));
    wanted_ = roots_;
    if (fused_.terms) wanted_.push_back(mergeInto(score_, fused_.terms.getScore()));
  }

  void run(const Gpu& gpu) {
    const auto attribute = cast<tile::ScheduleAttr>(op_.getScheduleAttr());
    std::optional<PackedRows> packedDq;
    if (fused_.dq) {
      for (const attn::ScatterOp scatter : raggedUsers(fused_.dq))
        packedDq = PackedRows::of(scatter->getResult(0));
      const attn::TensorType type = typeOf(packedDq ? packedDq->stored() : fused_.dq.getOut());
      sums_ = b_.make<tile::BufferOp>("sums", type.withElementType(b_.getF32Type()), Value(),
                                      /*tiled=*/true);
      tile::ClearOp::create(b_, sums_);
    }
    Values stationary{loadable(b_, op_.getQuery())};
    streams_.push_back({"keys", loadable(b_, op_.getKey()), paddedKeySize(problem_, schedule_)});
    if (!op_.getDp().empty()) {
      stationary.push_back(loadable(b_, op_.getDp()[0]));
      streams_.push_back(
          {"dpKeys", loadable(b_, op_.getDp()[1]), paddedDpSize(problem_, schedule_)});
    } else if (op_.getValue() && op_.getValue() != op_.getKey()) {
      streams_.push_back(
          {"values", loadable(b_, op_.getValue()), paddedValueSize(problem_, schedule_)});
    }
    const Value keys = b_.size(op_.getKey().getType().getDim(attn::kRow));
    PartialSums partials(kernel_, ArrayRef(fused_.members()).take_front(dv_ ? 2 : 1), problem_,
                         schedule_, gpu);
    kernel_.enter(attribute, op_.getQuery().getType(), schedule_.blockM, {}, partials.splits());
    if (dv_) kernel_.clear(*dv_);
    const PartialSums::Heads heads = partials.ownHeads();
    KeyBlocks blocks(kernel_, op_, keys, schedule_.blockN, heads.count);
    blocks.skipFaint(op_, problem_);
    if (!problem_.invariant)
      blocks.alternate(int64_t{gpu.processors} * schedule_.resident, partials.drifts());
    if (sums_) blocks.stagger();
    dqRows_ = {kernel_.rows.batch, b_.i32(0), keys};
    if (packedDq) {
      const PackedRows::Span span =
          packedDq->spanOf(b_, {kernel_.rows.batch, heads.first, b_.i32(0)});
      dqRows_ = {b_.i32(0), span.row, span.end};
    }
    const bool overQueries = problem_.fusable > 0 || (op_.getValue() && op_.getDp().empty());
    // A window's items then follow each other through the L2 too. From the last keys, grouped heads
    // take up to a quarter longer.
    if (blocks.favoursFront(overQueries)) kernel_.markFront();
    if (sums_ || llvm::any_of(fused_.members(), [&](Operation* op) { return sinks_.contains(op); }))
      blocks.hideSpareRows();
    for (Stream& stream : streams_)
      if (isView(stream.source)) stream.bounds = blocks.boundsFor(stream.source);
    for (auto [tensor, stream] : llvm::zip(stationary, streams_))
      stationary_.push_back(load(
          {stationary_.empty() ? "query" : "dpQuery", tensor, stream.columns}, kernel_.rows.head,
          op_.getQuery(), kernel_.rows.first, schedule_.blockM, {b_.i32(0), kernel_.length}));
    hoistLookups();

    const Values state = b_.loop(
        "block", blocks.begin(), blocks.end(), start(), [&](Value index, ValueRange carried) {
          const Value key = blocks.keyOf(index);
          if (problem_.summedHeads > 1) {
            Value sweep = blocks.iterationOf(index).sweep;
            if (problem_.sparse) sweep = b_.min(sweep, b_.add(heads.count, -1)); // past the last
            head_ = setName(b_.add(heads.first, sweep), "keyHead");
          }
          const KeyBlocks::Verdict verdict = blocks.judge(key, head_);
          return b_.branch(verdict.visited, carried,
                           [&] { return iteration(blocks, key, verdict, carried); });
        });
    finish(state, partials);
    Operation* const main = &*kernel_.host().getInsertionPoint();
    partials.addUp(attribute.getGpu());
    if (dv_) dv_->replace();
    kernel_.finish();
    if (!sums_) return;
    fused_.dq->moveAfter(main); // ahead of the partial sums' kernel, which is mostly skipped
    collect(fused_.dq, sums_, roundUp(problem_.keySize, 16), attribute.getGpu());
  }

private:
  struct Stream {
    StringRef name;
    Value source;
    int64_t columns = 0;
    Values bounds;
  };

  tile::TileType floats(int64_t columns) {
    return b_.tileType(schedule_.blockM, columns, b_.getF32Type());
  }

  /// `head` is one of those of `like`.
  Value load(const Stream& stream, Value head, Value like, Value row, int64_t rows,
             ValueRange bounds) {
    const int64_t group =
        typeOf(like).getDim(attn::kHead).factor / typeOf(stream.source).getDim(attn::kHead).factor;
    return b_.make<tile::LoadOp>(stream.name, b_.tileType(rows, stream.columns, operandType_),
                                 stream.source, kernel_.rows.batch, b_.div(head, b_.i32(group)),
                                 row, isView(stream.source) ? bounds : ValueRange());
  }

  Value loadBlock(size_t stream, Value key) {
    return load(streams_[stream], head_ ? head_ : kernel_.rows.head,
                head_ ? op_.getKey() : op_.getQuery(), key, schedule_.blockN,
                streams_[stream].bounds);
  }

  /// The stream that the `n`-th root weighs.
  size_t streamOf(size_t n) {
    return n + 1 == roots_.size() && op_.getValue() == op_.getKey() ? 0 : 1;
  }

  /// An accumulator for each root. With no values, partial sums, which also give a pass that only
  /// adds to a table something to carry.
  Values start() {
    Values state;
    for (size_t n = 0; n < roots_.size(); ++n)
      state.push_back(b_.make<tile::FillOp>(
          "output", floats(op_.getValue() ? streams_[streamOf(n)].columns : tile::kPartialSums),
          b_.f32(0)));
    return state;
  }

  void hoistLookups() {
    Values others(score_.getArguments().drop_back(4));
    others.push_back(indices_.row);
    rowStatistics_ = sharedAlong(score_, wanted_, indices_.column, others);
    rowStatistics_.truncate(std::min<size_t>(rowStatistics_.size(), kMostRowStatistics));
    if (schedule_.loop == Loop::DkDvDqWarpgroup) addends_ = takeAddends(score_, rowStatistics_);
    if (!addends_.empty()) rowStatistics_.clear();
    // While the other consumer's GEMMs take all of shared memory's time, this part can still run.
    if (schedule_.family == Family::Hopper && schedule_.parts == 1 && !sums_ &&
        schedule_.loop != Loop::DkDvSplit && !rowStatistics_.empty() &&
        dependsOn(roots_.back(), score_.getArgument(0)))
      early_ = narrowestPoint(score_, wanted_);
    others.back() = indices_.column;
    if (problem_.summedHeads > 1) others.push_back(indices_.head);
    for (const Value value : sharedAlong(score_, wanted_, indices_.row, others))
      byRow_.emplace_back(
          value, kernel_.map("byRow", {value, indices_, {}, b_.i32(0), 1, value.getType()}));
  }

  /// For one part of a block, with the values by row, and those by column that `roots` need.
  RegionMap partAt(Value key, ValueRange roots) {
    RegionMap what{.indices = indices_,
                   .firstColumn = key,
                   .columns = partColumns_,
                   .head = head_,
                   .oneRow = true};
    auto tiles = byRow_;
    for (const Value value : rowStatistics_) {
      what.value = value;
      if (llvm::any_of(roots, [&](Value root) { return dependsOn(root, value); }))
        tiles.emplace_back(value, kernel_.map("rowStatistic", what));
    }
    what.tiles = tiles;
    what.oneRow = false;
    return what;
  }

  Value rounded(Value tile) {
    return b_.map("weights", tile, [](ValueRange x) { return x[0]; }, operandType_).getResult();
  }

  /// Each of `roots` for one part, as `element`, or what `finish` makes of it. That is done on both
  /// sides of the branch on the mask, or ptxas would put it off until the next GEMMs have begun.
  Values weigh(KeyBlocks& blocks, ValueRange roots, ValueRange products, Value key,
               const KeyBlocks::Verdict& verdict, Type element,
               function_ref<Values(Value)> finish = nullptr) {
    RegionMap what = partAt(key, roots);
    for (auto [formal, tile] : llvm::zip(score_.getArguments(), products))
      what.tiles.emplace_back(formal, tile);
    what.tiles.append(kernel_.lookUpTiles(score_, roots, key, partColumns_, head_));
    if (early_) {
      what.value = early_;
      what.tiles.emplace_back(early_, kernel_.map("early", what));
    }
    auto first = [](ValueRange x) { return x[0]; };
    auto evaluate = [&](Type type) {
      return llvm::map_to_vector(roots, [&](Value root) -> Value {
        what.value = root;
        what.element = type;
        const Value weights = kernel_.map("weights", what);
        // A score that ignores its product still takes it in, so that the loop keeps its shape.
        return dependsOn(root, score_.getArgument(0))
                   ? weights
                   : b_.map("weights", {weights, products[0]}, first, type).getResult();
      });
    };
    auto finished = [&](const Values& tiles) { return finish ? finish(tiles[0]) : tiles; };
    auto masked = [&] {
      Values tiles = blocks.applyMask(evaluate(b_.getF32Type()), key, verdict);
      for (Value& tile : tiles) tile = element.isF32() ? tile : rounded(tile);
      return finished(tiles);
    };
    return b_.choose(blocks.mayHide(key, partColumns_, verdict), masked,
                     [&] { return finished(evaluate(element)); });
  }

  /// The `n`-th stationary operand times its stream's block.
  Value multiply(size_t n, Value key) {
    const Value addend = addends_.empty() ? Value()
                                          : kernel_.map("addend", {.value = addends_[n],
                                                                   .indices = indices_,
                                                                   .firstColumn = key,
                                                                   .columns = schedule_.blockN,
                                                                   .head = head_,
                                                                   .oneRow = true});
    loaded_.push_back(loadBlock(n, key));
    return b_.make<tile::MatmulOp>(n == 0 ? "scores" : "dp", floats(schedule_.blockN),
                                   stationary_[n], loaded_.back(), /*transposeB=*/true, addend);
  }

  /// Adds the parts of the `n`-th root's weights to its accumulator.
  void accumulate(Values& state, size_t n, ValueRange parts, Value key) {
    for (auto [part, weights] : llvm::enumerate(parts)) {
      const Value values = b_.make<tile::SliceOp>(
          "values", b_.tileType(partColumns_, streams_[streamOf(n)].columns, operandType_),
          loaded_[streamOf(n)], b_.i32(static_cast<int64_t>(part) * partColumns_), b_.i32(0));
      state[n] = b_.make<tile::MatmulOp>("output", state[n].getType(), weights, values,
                                         /*transposeB=*/false, state[n]);
    }
    for (auto [part, weights] : llvm::enumerate(parts))
      if (sums_ && n + 1 == roots_.size())
        tile::AddProductOp::create(
            b_, weights, stationary_[0], sums_, dqRows_.batch, head_ ? head_ : kernel_.rows.head,
            b_.add(b_.add(dqRows_.first, key), static_cast<int64_t>(part) * partColumns_),
            dqRows_.end);
  }

  Values iteration(KeyBlocks& blocks, Value key, const KeyBlocks::Verdict& verdict, Values state) {
    if (schedule_.loop == Loop::DkDvDqWarpgroup || schedule_.loop == Loop::DkDvSplit)
      return factoredIteration(blocks, key, verdict, std::move(state));
    Values products;
    for (size_t n = 0; n < stationary_.size(); ++n) products.push_back(multiply(n, key));
    SmallVector<Values> weights(wanted_.size());
    for (int64_t column = 0; column < schedule_.blockN; column += partColumns_) {
      const Values own = llvm::map_to_vector(
          products, [&](Value whole) { return b_.columnsOf(whole, column, partColumns_); });
      const Value first = b_.add(key, column);
      const Type element = op_.getValue() && !fused_.terms ? operandType_ : b_.getF32Type();
      for (auto [parts, part] :
           llvm::zip(weights, weigh(blocks, wanted_, own, first, verdict, element)))
        parts.push_back(part);
      const Value last = weights.back().back();
      if (sink_.place != nullptr) kernel_.scatterAdd(last, sink_, first);
      if (!op_.getValue())
        state[0] =
            b_.map("weights", last, [](ValueRange x) { return x[0]; }, {}, state[0]).getSums();
    }
    if (!op_.getValue()) return state;
    if (fused_.terms) {
      weights.pop_back();
      for (Value& part : weights.front()) part = rounded(part);
    }

    if (loaded_.size() < streams_.size()) loaded_.push_back(loadBlock(1, key));
    for (auto [n, parts] : llvm::enumerate(weights)) accumulate(state, n, parts, key);
    return state;
  }

  /// The leader's weights are dV's times a factor from the second product, so the two
  /// products never take registers at once. They can't be made from dV's as those are
  /// rounded, which would add a quarter to the error of dQ and dK. Beside a dQ warpgroup, ptxas has
  /// no room for them in f32, but it has for what the rounding took off.
  Values factoredIteration(KeyBlocks& blocks, Value key, const KeyBlocks::Verdict& verdict,
                           Values state) {
    const Value scores = multiply(0, key), factor = cofactorOf(roots_[1], roots_[0]);
    auto roundAndKeep = [&](Value exact) {
      const Value part = rounded(exact);
      if (schedule_.loop != Loop::DkDvDqWarpgroup) return Values{part, exact};
      const Type type = b_.tileType(schedule_.blockM, partColumns_, b_.getBF16Type());
      return Values{part, b_.make<tile::ResidueOp>("residue", type, exact, part)};
    };
    Values parts, kept;
    for (int64_t column = 0; column < schedule_.blockN; column += partColumns_) {
      const Values both = weigh(blocks, roots_[0], b_.columnsOf(scores, column, partColumns_),
                                b_.add(key, column), verdict, b_.getF32Type(), roundAndKeep);
      parts.push_back(both[0]);
      kept.push_back(both[1]);
    }
    const Value dp = multiply(1, key);
    accumulate(state, 0, parts, key);
    for (auto [n, part] : llvm::enumerate(parts)) {
      const int64_t column = static_cast<int64_t>(n) * partColumns_;
      RegionMap what = partAt(b_.add(key, column), factor);
      if (schedule_.loop == Loop::DkDvDqWarpgroup)
        kept[n] = b_.make<tile::RestoreOp>("weights", floats(partColumns_), part, kept[n]);
      what.tiles.append(
          {{roots_[0], kept[n]}, {score_.getArgument(1), b_.columnsOf(dp, column, partColumns_)}});
      what.value = roots_[1];
      what.element = operandType_;
      part = kernel_.map("weights", what);
    }
    accumulate(state, 1, parts, key);
    return state;
  }

  /// The columns that pad a row are NaN if its weights are.
  Value withZerosPast(Value tile, int64_t width) {
    const int64_t count = tile::matrixOf(tile).columns;
    if (count == width) return tile;
    const Value columns =
        b_.make<tile::IotaOp>("columns", b_.tileType(1, count, b_.getI32Type()), b_.i32(0));
    auto keep = [&](ValueRange x) {
      return b_.select(b_.less(x[1], b_.i32(width)), x[0], b_.f32(0));
    };
    return b_.map("result", {tile, columns}, keep).getResult();
  }

  void finish(ValueRange state, PartialSums& partials) {
    auto store = [&](attn::AttentionOp op, Value sums, ValueRange targets) {
      const Value result = applyEpilogue(kernel_, op, sums, b_.getF32Type());
      if (!sinks_.contains(op)) return partials.store(result, targets);
      kernel_.scatterAdd(withZerosPast(result, widthOf(op.getOut())), sinks_.at(op), b_.i32(0));
    };
    if (dv_) store(fused_.dv, state.front(), dv_->targetsOf(0));
    if (op_.getValue()) store(op_, state.back(), kernel_.targetsOf(0));
    if (op_.getStatistic())
      kernel_.store(b_.make<tile::RowSumOp>("rowTotal", state[0]), 0, b_.i32(0));
  }

  FusedPasses fused_;
  attn::AttentionOp op_;
  Problem problem_;
  Schedule schedule_;
  const Sinks& sinks_;
  Sink sink_; ///< of the scores' terms
  ItemKernel kernel_;
  Builder& b_;
  Region& score_;
  RegionIndices indices_;
  Type operandType_;
  int64_t partColumns_;
  std::optional<Destinations> dv_;
  Values roots_;  ///< dV's score, and the leader's
  Values wanted_; ///< those, and any terms of a table
  SmallVector<Stream, 2> streams_;
  Values stationary_, loaded_, rowStatistics_;
  Values addends_; ///< of the score region: what the matmuls add to its products, by column
  SmallVector<std::pair<Value, Value>> byRow_;
  Value early_; ///< of the score region, and worked out before any branch on the mask
  Value sums_;  ///< of dQ
  /// Where the item's queries lie in those.
  struct {
    Value batch, first, end;
  } dqRows_;
  Value head_; ///< of the keys in this iteration, where heads are summed
};

} // namespace

void tileGradientOp(attn::AttentionOp op, const Problem& problem, const Schedule& schedule,
                    const Gpu& gpu, const Sinks& sinks) {
  const FusedPasses fused(op, fusedGradients(schedule.loop));
  if (Operation* last = fused.last(); last != op) op->moveAfter(last);
  if (fused.dq) fused.dq->moveAfter(op);
  GradientTiler(fused, problem, schedule, sinks).run(gpu);
  if (fused.terms) fused.terms->erase();
}

} // namespace attnc
