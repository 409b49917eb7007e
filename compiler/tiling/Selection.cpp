// A fixed number of workers share out tiles of a few queries. A worker scores all the keys for a
// tile, into rows of the workspace that are its own, and then selects among them. So memory is
// linear in the keys.
//
// Where few tiles would leave workers idle, as in decoding, each tile has rows of its own instead.
// Its keys are then split among workers, and a second kernel selects. The launch decides that.
#include "compiler/tiling/Selection.h"

#include "compiler/Signature.h"
#include "compiler/analysis/Separation.h"
#include "compiler/choose/Attribute.h"
#include "compiler/choose/Selections.h"
#include "compiler/tiling/ItemKernel.h"

using namespace mlir;

namespace attnc {
namespace {

constexpr int64_t kMostSplitQueries = 1024; // whose rows of scores are all held at once
constexpr int64_t kSplitsPerWorker = 4;     // so that unequal ones even out
constexpr int64_t kLeastSplitBlocks = 4;

using Pairs = RegionMap::Pairs;

/// Makes the score minus infinity wherever the mask fails, and past the last key.
void hideInScore(attn::SelectionOp op, Value keys) {
  Region& score = op.getScore();
  Operation& end = score.front().back();
  Builder b(named("", op.getLoc()), &end);
  IRMapping mapping;
  mapping.map(op.getMask().getArguments(), score.getArguments().drop_front());
  const Value visible = b.both(b.cloneSlice(yielded(op.getMask()), op.getMask().front(), mapping),
                               b.less(indicesOf(score).column, keys));
  end.setOperand(0, b.select(visible, end.getOperand(0), b.f32(-INFINITY)));
}

/// A region whose parts are each worked out as seldom as they can be.
class Stages {
public:
  Stages(Builder& b, Region& region, Value batch) : b_(b), region_(region), parts_(region) {
    known_.map(indicesOf(region).batch, batch);
    for (const Value lookup : parts_.uniform) b.cloneSlice(lookup, region.front(), known_);
  }

  /// For a row of numbers, or for one. `find` gives a number's head and query.
  Pairs byQuery(Value numbers, function_ref<Values(Value)> find) {
    const RegionIndices at = indicesOf(region_);
    return compute(parts_.byQuery, "held", numbers, {at.head, at.row}, find);
  }

  /// Before each `map` on other keys.
  void setKeys(Value keys) {
    byKey_ = compute(parts_.byKey, "ofKeys", keys, indicesOf(region_).column,
                     [](Value key) { return Values{key}; });
  }

  /// With `counts`, columns for which that is false give zeros. For `addend`, see Builder::map.
  tile::MapOp map(StringRef name, Value products, Pairs byQuery, Value counts = {},
                  Value addend = {}) {
    byQuery.append(byKey_);
    IRMapping mapping = known_;
    Values formals{region_.getArgument(0)}, inputs{products};
    for (const auto& [formal, actual] : byQuery) {
      mapping.map(formal, actual);
      if (isa<tile::TileType>(actual.getType()))
        formals.push_back(formal), inputs.push_back(actual);
    }
    if (counts) inputs.push_back(counts);
    auto body = [&](ValueRange x) {
      mapping.map(formals, x);
      const Value result = b_.cloneSlice(yielded(region_), region_.front(), mapping);
      return counts ? b_.select(x.back(), result, b_.f32(0)) : result;
    };
    return b_.map(name, inputs, body, {}, addend);
  }

private:
  Pairs compute(ValueRange values, StringRef name, Value numbers, ValueRange indices,
                function_ref<Values(Value)> find) {
    Pairs results;
    for (const Value value : values) {
      auto body = [&](ValueRange x) {
        IRMapping mapping = known_;
        mapping.map(indices, find(x[0]));
        return b_.cloneSlice(value, region_.front(), mapping);
      };
      results.emplace_back(value, isa<tile::TileType>(numbers.getType())
                                      ? b_.map(name, numbers, body).getResult()
                                      : body(numbers));
    }
    return results;
  }

  Builder& b_;
  Region& region_;
  Separation parts_;
  IRMapping known_;
  Pairs byKey_;
};

class SelectionTiler {
public:
  SelectionTiler(attn::SelectionOp op, const SelectionProblem& problem, const Schedule& schedule,
                 const Gpu& gpu)
      : op_(op), problem_(problem), schedule_(schedule), columns_(problem.heads, schedule.blockN),
        mask_(op.getMask()), b_(named("", op.getLoc()), op),
        mostWorkers_(int64_t{gpu.processors} * schedule.resident) {}

  void run() {
    plan();
    hideInScore(op_, keys_);
    queries_ = packedQueries();
    keySource_ = loadable(b_, op_.getKey());
    kernel(workers_, [&](Value worker, Value firstKey) { runWorker(worker, firstKey); });
    kernel(b_.mul(b_.mul(allHeads_, rows_), isSplit_), [&](Value number, Value) {
      const Value query = setName(b_.rem(number, rows_), "query");
      const Value all = b_.div(number, rows_), own = b_.i32(columns_.queries());
      const Tile tile = tileAt(all, b_.div(query, own));
      const Value first = b_.mul(b_.add(b_.mul(all, tiles_), tile.number), own);
      choose(tile, setName(b_.add(first, b_.rem(query, own)), "scoreRow"), query, 1);
    });
    op_->replaceAllUsesWith(targets_);
    op_.erase();
  }

private:
  /// Some queries of one batch and one head of the results, and the blocks of keys that they see.
  struct Tile {
    Value batch, head, number, firstQuery;
    Value firstBlock, endBlock;
  };
  /// Columns of one matmul that belong to one group of queries.
  struct Run {
    int64_t first = 0, count = 0;
    Pairs held;
    Value isHead; ///< null where no column is padding
  };

  /// What the host works out, and the buffers.
  void plan() {
    const attn::TensorType type = op_.getResultType();
    const Value one = b_.i32(1);
    auto ceilDiv = [&](Value a, Value c) { return b_.fold<arith::CeilDivSIOp>(a, c); };
    keys_ = b_.size(op_.getKey().getType().getDim(attn::kRow));
    rows_ = b_.size(type.getDim(attn::kRow));
    heads_ = b_.size(type.getDim(attn::kHead));
    allHeads_ = b_.mul(b_.size(type.getDim(attn::kBatch)), heads_);
    tiles_ = setName(ceilDiv(rows_, b_.i32(columns_.queries())), "tiles");
    const Value all = b_.mul(allHeads_, tiles_), some = b_.max(all, one);
    const Value fits = b_.min(b_.div(b_.i32(kMostSplitQueries / columns_.queries()), some), one);
    const Value wanted = b_.min(ceilDiv(b_.i32(kSplitsPerWorker * mostWorkers_), some),
                                b_.div(keys_, b_.i32(kLeastSplitBlocks * schedule_.blockM)));
    splits_ = setName(b_.max(b_.mul(fits, wanted), one), "splits");
    isSplit_ = b_.min(b_.sub(splits_, one), one);
    units_ = setName(b_.mul(all, splits_), "units");
    workers_ = setName(b_.min(units_, b_.i32(mostWorkers_)), "workers");
    rounds_ = setName(ceilDiv(units_, b_.max(workers_, one)), "rounds");

    const Value held = b_.mul(b_.max(b_.min(all, b_.i32(mostWorkers_)), b_.mul(all, isSplit_)),
                              columns_.queries());
    auto rowsOf = [&](StringRef name, attn::Dim width, Type element) -> Value {
      return b_.make<tile::BufferOp>(
          name, attn::TensorType::get(b_.getContext(), {{1}, width}, element), held);
    };
    scores_ = rowsOf("scores", op_.getKey().getType().getDim(attn::kRow), b_.getF32Type());
    if (!op_.getRank()) chosen_ = rowsOf("chosen", type.getDim(attn::kColumn), b_.getI32Type());
    if (op_.getSorted()) spare_ = rowsOf("spare", type.getDim(attn::kColumn), b_.getI32Type());
    for (const Value result : op_.getResults()) targets_.push_back(newBuffer(b_, result));
  }

  /// Which of its group's heads a column has.
  Value memberAt(Value column) {
    const Value own = b_.rem(column, b_.i32(columns_.width)), two = b_.i32(2);
    return columns_.together == 1 ? own
                                  : b_.add(b_.mul(b_.div(own, b_.i32(8)), two), b_.rem(own, two));
  }

  /// Its query, where each tile has the next `blockN` columns.
  Value queryAt(Value column) {
    const Value group = b_.div(column, b_.i32(columns_.width));
    if (columns_.together == 1) return group;
    return b_.add(b_.mul(group, 4), b_.div(b_.rem(column, b_.i32(8)), b_.i32(2)));
  }

  /// A gather with a row for each column.
  Value packedQueries() {
    const Value rows = loadable(b_, op_.getQuery());
    auto inner = rows.getDefiningOp<attn::GatherOp>();
    SmallVector<attn::Dim> shape(typeOf(rows).getShape());
    shape[attn::kHead].factor /= problem_.heads;
    shape[attn::kRow].factor = std::min(shape[attn::kRow].factor * schedule_.blockN, kMaxSize);
    const auto type = attn::TensorType::get(b_.getContext(), shape, typeOf(rows).getElementType());
    return makeGather(b_, "pairs", inner ? inner.getSource() : rows, type, [&](Place at) {
      const Value member = memberAt(at.row);
      const Place own{at.batch, b_.add(b_.mul(at.head, problem_.heads), member), queryAt(at.row)};
      const Value isHead = b_.less(member, b_.i32(problem_.heads));
      if (!inner) return onlyIf(b_, isHead, own);
      return onlyIf(b_, b_.both(isHead, b_.less(own.row, rows_)), placeIn(b_, inner, own));
    });
  }

  /// Each work item has the rows of a block of keys. `body` gets its number, and its first row.
  void kernel(Value items, function_ref<void(Value, Value)> body) {
    const Builder::Guard guard(b_);
    const Value one = b_.i32(1), rows = b_.i32(schedule_.blockM);
    auto kernel = tile::KernelOp::create(b_, cast<tile::ScheduleAttr>(op_.getScheduleAttr()),
                                         Value(), 1, IntegerAttr());
    b_.enter(kernel.getBodyRegion());
    auto loop =
        tile::ItemsOp::create(b_, items, one, rows, schedule_.blockM, Value(), Value(), Value());
    Block* item = b_.enter(loop.getBodyRegion(), {"worker", "head", "row", "rowEnd"});
    body(item->getArgument(0), item->getArgument(2));
  }

  /// `all` counts the heads of every batch.
  Tile tileAt(Value all, Value number) {
    Tile tile{setName(b_.div(all, heads_), "batch"), setName(b_.rem(all, heads_), "head"), number,
              setName(b_.mul(number, columns_.queries()), "firstQuery")};
    const Value last = b_.add(b_.min(b_.add(tile.firstQuery, columns_.queries()), rows_), -1);
    seen_ =
        mask_.reach(b_, {tile.batch, tile.head, tile.firstQuery, last, columns_.queries()}, keys_)
            .some;
    if (!seen_.begin) seen_.begin = b_.i32(0);
    const Value size = b_.i32(schedule_.blockM);
    tile.firstBlock = setName(b_.div(seen_.begin, size), "firstBlock");
    tile.endBlock = setName(b_.max(b_.ceilDiv(seen_.end, size), tile.firstBlock), "endBlock");
    return tile;
  }

  // A head's last tiles go first, and the workers take turns up and then down. So under a causal
  // mask they all have about as many keys.
  void runWorker(Value worker, Value firstKey) {
    b_.loop("round", b_.i32(0), rounds_, {}, [&](Value round, ValueRange) {
      const Value isEven = b_.equal(b_.rem(round, b_.i32(2)), b_.i32(0));
      const Value turn = b_.select(isEven, worker, b_.sub(b_.add(workers_, -1), worker));
      const Value unit = setName(b_.add(b_.mul(round, workers_), turn), "unit");
      b_.when(b_.less(unit, units_), [&] { runUnit(unit, worker, firstKey); });
      return Values();
    });
  }

  void runUnit(Value unit, Value worker, Value firstKey) {
    const Value index = b_.div(unit, splits_), all = b_.div(index, tiles_);
    const Tile tile =
        tileAt(all, setName(b_.sub(b_.add(tiles_, -1), b_.rem(index, tiles_)), "tile"));
    const Value isWhole = setName(b_.equal(splits_, b_.i32(1)), "isWhole");
    const Value slot = b_.select(isWhole, worker, b_.add(b_.mul(all, tiles_), tile.number));
    const Value row = setName(b_.mul(slot, columns_.queries()), "scoreRow");
    const Value each = b_.ceilDiv(b_.sub(tile.endBlock, tile.firstBlock), splits_);
    const Value begin = b_.add(tile.firstBlock, b_.mul(b_.rem(unit, splits_), each));
    scoreKeys(tile, setName(begin, "splitBegin"),
              setName(b_.min(b_.add(begin, each), tile.endBlock), "splitEnd"), row, firstKey);
    b_.when(isWhole, [&] { choose(tile, row, tile.firstQuery, columns_.queries()); });
  }

  Value load(StringRef name, Value tensor, const Tile& tile, Value row, int64_t rows,
             ValueRange bounds) {
    const int64_t group =
        op_.getResultType().getDim(attn::kHead).factor / typeOf(tensor).getDim(attn::kHead).factor;
    return b_.make<tile::LoadOp>(
        name, b_.tileType(rows, paddedKeySize(problem_), typeOf(tensor).getElementType()), tensor,
        tile.batch, b_.div(tile.head, b_.i32(group)), row, isView(tensor) ? bounds : ValueRange());
  }

  Value iota(StringRef name, int64_t rows, int64_t columns, Value first) {
    return b_.make<tile::IotaOp>(name, b_.tileType(rows, columns, b_.getI32Type()), first);
  }

  SmallVector<Run> runsOf(Stages& terms, const Tile& tile) {
    SmallVector<Run> runs;
    const int64_t part = partColumns(schedule_), width = columns_.width;
    for (int64_t first = 0; first < schedule_.blockN; first += runs.back().count) {
      Run run{first, std::min(width - first % width, part - first % part)};
      const Value numbers = iota("columns", 1, run.count, b_.i32(first));
      run.held = terms.byQuery(numbers, [&](Value column) {
        return Values{b_.add(b_.mul(tile.head, problem_.heads), memberAt(column)),
                      b_.add(tile.firstQuery, queryAt(column))};
      });
      if (first % width + run.count > columns_.together * (problem_.heads / 2 * 2))
        run.isHead = b_.map("isHead", numbers, [&](ValueRange x) {
                         return b_.less(memberAt(x[0]), b_.i32(problem_.heads));
                       }).getResult();
      runs.push_back(std::move(run));
    }
    return runs;
  }

  void scoreKeys(const Tile& tile, Value begin, Value end, Value row, Value firstKey) {
    const int64_t keys = schedule_.blockM, together = columns_.together;
    const Value firstPair = b_.mul(tile.number, schedule_.blockN);
    const Value pairs = load("queries", queries_, tile, firstPair, schedule_.blockN,
                             {firstPair, b_.add(firstPair, schedule_.blockN)});
    Stages terms(b_, op_.getTerm(), tile.batch), scores(b_, op_.getScore(), tile.batch);
    const SmallVector<Run> runs = runsOf(terms, tile);
    SmallVector<Pairs> groups;
    for (int64_t first = 0; first < columns_.queries(); first += together) {
      const Value query = b_.add(tile.firstQuery, first);
      groups.push_back(scores.byQuery(together == 1 ? query : iota("queries", 1, together, query),
                                      [&](Value own) { return Values{tile.head, own}; }));
    }

    b_.loop("block", begin, end, {}, [&](Value index, ValueRange) {
      const Value key = setName(b_.mul(index, keys), "key");
      const Value ownKey = setName(b_.add(key, firstKey), "ownKey");
      for (Stages* stages : {&terms, &scores}) stages->setKeys(iota("keys", keys, 1, ownKey));
      const Value block = load("keys", keySource_, tile, key, keys, {seen_.begin, seen_.end});
      Value products, sums;
      for (const Run& run : runs) {
        const int64_t within = run.first % partColumns(schedule_);
        if (within == 0) products = multiply(block, pairs, run.first);
        if (run.first % columns_.width == 0)
          sums = b_.make<tile::FillOp>(
              "zeros", b_.tileType(keys, tile::kPartialSums, b_.getF32Type()), b_.f32(0));
        sums =
            terms
                .map("terms", b_.columnsOf(products, within, run.count), run.held, run.isHead, sums)
                .getSums();
        if ((run.first + run.count) % columns_.width != 0) continue;
        const int64_t group = run.first / columns_.width;
        const Value totals = together == 1 ? b_.make<tile::RowSumOp>("totals", sums) : sums;
        tile::StoreScoresOp::create(b_, scores.map("scored", totals, groups[group]).getResult(),
                                    scores_, b_.add(row, group * together), ownKey);
      }
      return Values();
    });
  }

  Value multiply(Value keys, Value pairs, int64_t first) {
    const tile::Matrix whole = tile::matrixOf(pairs);
    const int64_t count = std::min<int64_t>(partColumns(schedule_), whole.rows - first);
    const Value part =
        b_.make<tile::SliceOp>("part", b_.tileType(count, whole.columns, whole.elementType), pairs,
                               b_.i32(first), b_.i32(0));
    return b_.make<tile::MatmulOp>("products",
                                   b_.tileType(schedule_.blockM, count, b_.getF32Type()), keys,
                                   part, /*transposeB=*/true, Value(),
                                   /*mirrored=*/whole.elementType.isF32());
  }

  /// For `count` queries from `query` on, whose scores begin at `row`.
  void choose(const Tile& tile, Value row, Value query, int64_t count) {
    const Value begin = b_.mul(tile.firstBlock, schedule_.blockM);
    const Value end = b_.mul(tile.endBlock, schedule_.blockM);
    if (op_.getRank()) {
      tile::StoreKthOp::create(b_, scores_, row, begin, end, count, op_.getRank(), targets_.front(),
                               tile.batch, tile.head, query, Value());
      return;
    }
    tile::SelectOp::create(b_, scores_, chosen_, row, begin, end, count, spare_, Value());
    for (auto [target, epilogue] : llvm::zip(targets_, op_.getEpilogues())) {
      auto store = tile::StoreSelectedOp::create(b_, scores_, chosen_, row, begin, end, count,
                                                 target, tile.batch, tile.head, query);
      const Builder::Guard guard(b_);
      Block* body = b_.enter(store.getBodyRegion(), {"index", "i", "c"});
      const Value score = body->insertArgument(0U, b_.getF32Type(), named("score", b_.getLoc()));
      const ValueRange x = body->getArguments();
      IRMapping mapping;
      mapping.map(epilogue.getArguments(), Values{score, x[1], tile.batch, tile.head, x[2], x[3]});
      tile::YieldOp::create(b_, b_.cloneSlice(yielded(epilogue), epilogue.front(), mapping));
    }
  }

  attn::SelectionOp op_;
  SelectionProblem problem_;
  Schedule schedule_;
  QueryColumns columns_;
  MaskBounds mask_;
  Builder b_;
  int64_t mostWorkers_;
  Value keys_, rows_, heads_, allHeads_, tiles_; ///< the last of each head
  Value splits_, isSplit_;                       ///< of each tile; and 1 or 0
  Value units_, workers_, rounds_;               ///< a unit is one split of a tile
  Value queries_, keySource_, scores_, chosen_, spare_;
  Values targets_;
  KeyRange seen_; ///< by the latest tile
};

} // namespace

const Gpu* tileSelectionOp(attn::SelectionOp op) {
  const std::optional<SelectionProblem> problem = problemOf(op);
  const std::optional<ChosenSchedule> chosen =
      problem ? readSchedule(op, op.getScheduleAttr(), 0) : std::nullopt;
  if (!problem || !chosen) return nullptr;
  if (const std::optional<std::string> fault = faultOf(*problem, chosen->schedule, *chosen->gpu)) {
    op.emitError(*fault);
    return nullptr;
  }
  SelectionTiler(op, *problem, chosen->schedule, *chosen->gpu).run();
  return chosen->gpu;
}

} // namespace attnc
