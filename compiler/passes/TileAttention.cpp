// TileAttention. Needs: every attention has a schedule. Gives: a kernel for each, which loops over
// work items and, in each, over the blocks of keys that the mask's bounds leave. That loop runs at
// least once.
#include "compiler/analysis/MaskBounds.h"
#include "compiler/passes/OnlineSoftmax.h"
#include "compiler/passes/Passes.h"
#include "compiler/schedule/Attribute.h"

#include <mlir/IR/Matchers.h>

#include <numbers>

using namespace mlir;

namespace attnc {
namespace {

bool isPositive(Value value) {
  APFloat constant(0.0F);
  if (matchPattern(value, m_ConstantFloat(&constant)))
    return constant.isNormal() && !constant.isNegative();
  const auto input = dyn_cast<BlockArgument>(value);
  auto graph = input ? dyn_cast<attn::GraphOp>(input.getOwner()->getParentOp()) : nullptr;
  return graph && graph.isPositive(input.getArgNumber());
}

/// A score, as `rest` times positive factors, which the softmax applies for free.
struct ScaledScore {
  Value rest;
  Values factors;
};

ScaledScore peelScale(Region& score) {
  ScaledScore result{score.front().back().getOperand(0), {}};
  while (auto product = result.rest.getDefiningOp<arith::MulFOp>()) {
    Value rest = product.getLhs(), factor = product.getRhs();
    if (!isPositive(factor)) std::swap(rest, factor);
    if (!isPositive(factor)) break;
    result.rest = rest;
    result.factors.push_back(factor);
  }
  return result;
}

class Tiler {
public:
  Tiler(attn::AttentionOp op, const Problem& problem, const Schedule& schedule)
      : op_(op), problem_(problem), schedule_(schedule), b_(named("", op.getLoc()), op),
        mask_(op.getMask()), score_(peelScale(op.getScore())),
        elementType_(op.getQuery().getType().getElementType()) {}

  void run() {
    Values buffers;
    for (const OpResult result : op_->getResults())
      buffers.push_back(b_.make<tile::BufferOp>(outputName(result), result.getType()));
    const attn::TensorType query = op_.getQuery().getType();
    const Value batches = b_.size(query.getDim(attn::kBatch));
    const Value heads = setName(b_.size(query.getDim(attn::kHead)), "heads");
    const Value queries = b_.size(query.getDim(attn::kRow));
    keys_ = b_.size(op_.getKey().getType().getDim(attn::kRow));
    Value scale = b_.f32(1);
    for (const Value factor : score_.factors)
      scale = b_.fold<arith::MulFOp>(
          factor.getDefiningOp() ? b_.clone(*factor.getDefiningOp())->getResult(0) : factor, scale);
    const Value log2Scale =
        b_.make<arith::MulFOp>("log2Scale", scale, b_.f32(std::numbers::log2e_v<float>));
    OnlineSoftmax softmax(b_, schedule_, elementType_, scale, log2Scale);

    auto kernel = tile::KernelOp::create(b_, cast<tile::ScheduleAttr>(op_.getScheduleAttr()),
                                         Value(), 1, IntegerAttr());
    b_.enter(kernel.getBodyRegion());
    auto items = tile::ItemsOp::create(b_, batches, heads, queries, schedule_.blockM);
    Block* item = b_.enter(items.getBodyRegion(), {"batch", "head", "row", "rowEnd"});
    rows_ = {item->getArgument(0), item->getArgument(1), item->getArgument(2),
             b_.make<arith::SubIOp>("lastRow", item->getArgument(3), b_.i32(1))};
    storeResults(softmax, loopOverKeys(softmax), buffers);
    op_->replaceAllUsesWith(buffers);
    op_.erase();
  }

private:
  StringRef outputName(OpResult result) {
    auto graph = op_->getParentOfType<attn::GraphOp>();
    for (OpOperand& use : result.getUses())
      if (isa<attn::ReturnOp>(use.getOwner()))
        return cast<StringAttr>(graph.getOutputNames()[use.getOperandNumber()]).getValue();
    return {};
  }

  tile::TileType tileType(int64_t rows, int64_t columns, Type element) {
    return tile::TileType::get(b_.getContext(), rows, columns, element);
  }

  Value load(StringRef name, TypedValue<attn::TensorType> tensor, Value row, int64_t rows,
             int64_t columns) {
    const int64_t group = op_.getQuery().getType().getDim(attn::kHead).factor /
                          tensor.getType().getDim(attn::kHead).factor;
    return b_.make<tile::LoadOp>(name, tileType(rows, columns, elementType_), tensor, rows_.batch,
                                 b_.div(rows_.head, b_.i32(group)), row);
  }

  Value rowIndices() {
    return b_.make<tile::IotaOp>("rows", tileType(schedule_.blockM, 1, b_.getI32Type()),
                                 rows_.first);
  }

  /// Maps `value`, a function of a region's five arguments, over a tile whose first column is
  /// `column`. `first` makes the region's first argument from one element of each input.
  Value applyRegion(StringRef name, Region& region, Value value, Values inputs, Value column,
                    Builder::ElementFunction first, Type element) {
    const size_t given = inputs.size();
    const Value i = region.getArgument(3), j = region.getArgument(4);
    const bool usesRows = dependsOn(value, i), usesColumns = dependsOn(value, j);
    const auto columns = tileType(1, tile::matrixOf(inputs[0]).columns, b_.getI32Type());
    if (usesRows) inputs.push_back(rowIndices());
    if (usesColumns) inputs.push_back(b_.make<tile::IotaOp>("columns", columns, column));
    auto body = [&](ValueRange x) {
      IRMapping mapping;
      mapping.map(region.getArguments().take_front(3), Values{first(x), rows_.batch, rows_.head});
      if (usesRows) mapping.map(i, x[given]);
      if (usesColumns) mapping.map(j, x.back());
      return b_.cloneSlice(value, region.front(), mapping);
    };
    return b_.map(name, inputs, body, element).getResult();
  }

  /// Hides what lies outside each row's bounds, or past the last key.
  Value applyBounds(Value scores, Value key) {
    const Value rows = rowIndices();
    auto bound = [&](StringRef name, Value KeyRange::* side) -> Value {
      auto relative = [&](ValueRange x) {
        return b_.sub(mask_.ofRow(b_, rows_.batch, rows_.head, x[0], keys_).*side, key);
      };
      return b_.map(name, rows, relative).getResult();
    };
    const Value begins = mask_.hasBegin() ? bound("begins", &KeyRange::begin) : Value();
    return b_.make<tile::KeepColumnsOp>("scores", scores, begins, bound("ends", &KeyRange::end));
  }

  Value applyRemainder(Value scores, Value key) {
    const Value columns =
        b_.make<tile::IotaOp>("columns", tileType(1, schedule_.blockN, b_.getI32Type()), key);
    auto hide = [&](ValueRange x) {
      const Value visible = mask_.remainderAt(b_, {rows_.batch, rows_.head, x[1], x[2]});
      return b_.select(visible, x[0], b_.f32(-INFINITY));
    };
    return b_.map("scores", {scores, rowIndices(), columns}, hide).getResult();
  }

  /// Only a block that reaches outside `visible` pays for the bounds.
  Value applyMask(Value scores, Value key, KeyRange visible) {
    const Value lastKey = b_.add(key, schedule_.blockN - 1);
    Value cut = b_.compare(Builder::Predicate::sge, lastKey, visible.end);
    if (visible.begin) cut = b_.either(cut, b_.less(key, visible.begin));
    scores = b_.branch(setName(cut, "isCut"), scores,
                       [&] { return Values{applyBounds(scores, key)}; })[0];
    if (!mask_.hasRemainder()) return scores;
    const Value mixed = b_.negate(mask_.remainderOver(b_, rows_, key, lastKey).low);
    return b_.branch(mixed, scores, [&] { return Values{applyRemainder(scores, key)}; })[0];
  }

  /// The blocks that hold `keys`. If there is none, one past the tensor's end: it loads as zeros
  /// and is hidden.
  KeyRange blocksOf(KeyRange keys) {
    const Value size = b_.i32(schedule_.blockN), begin = keys.begin ? keys.begin : b_.i32(0);
    const Value any = b_.less(begin, keys.end);
    const Value outside = b_.add(b_.div(keys_, size), 1);
    return {setName(b_.select(any, b_.div(begin, size), outside), "firstBlock"),
            setName(b_.select(any, b_.ceilDiv(keys.end, size), b_.add(outside, 1)), "endBlock")};
  }

  SoftmaxState loopOverKeys(OnlineSoftmax& softmax) {
    const int64_t keySize = paddedKeySize(problem_),
                  valueSize = paddedValueSize(problem_, schedule_);
    const MaskBounds::Reach reach = mask_.reach(b_, rows_, keys_);
    const KeyRange blocks = blocksOf(reach.some);
    const Value query = load("query", op_.getQuery(), rows_.first, schedule_.blockM, keySize);

    auto body = [&](Value block, ValueRange carried) {
      const Value key = b_.make<arith::MulIOp>("key", block, b_.i32(schedule_.blockN));
      const Value keys = load("keys", op_.getKey(), key, schedule_.blockN, keySize);
      Value scores = b_.make<tile::MatmulOp>(
          "scores", tileType(schedule_.blockM, schedule_.blockN, b_.getF32Type()), query, keys,
          /*transposeB=*/true, Value());
      if (score_.rest != op_.getScore().getArgument(0))
        scores = applyRegion(
            "scores", op_.getScore(), score_.rest, {scores}, key, [](ValueRange x) { return x[0]; },
            b_.getF32Type());
      scores = applyMask(scores, key, reach.all);

      SoftmaxState state = SoftmaxState::from(carried);
      const Value isFirst = setName(b_.equal(block, blocks.begin), "isFirst");
      const Values weights = softmax.advance(state, scores, isFirst);
      const Value values = load("values", op_.getValue(), key, schedule_.blockN, valueSize);
      const int64_t partRows = schedule_.blockN / schedule_.parts;
      for (auto [n, part] : llvm::enumerate(weights)) {
        const Value rows =
            b_.make<tile::SliceOp>("values", tileType(partRows, valueSize, elementType_), values,
                                   b_.i32(static_cast<int64_t>(n) * partRows), b_.i32(0));
        state.output = b_.make<tile::MatmulOp>("output", state.output.getType(), part, rows,
                                               /*transposeB=*/false, state.output);
      }
      return state.values();
    };
    return SoftmaxState::from(
        b_.loop("block", blocks.begin, blocks.end, softmax.start(valueSize).values(), body));
  }

  void storeResults(OnlineSoftmax& softmax, const SoftmaxState& state, ValueRange buffers) {
    const OnlineSoftmax::Ending ending = softmax.finish(state);
    Region& epilogue = op_.getEpilogue();
    const Value result = applyRegion(
        "result", epilogue, epilogue.front().back().getOperand(0), {state.output, ending.inverse},
        b_.i32(0), [&](ValueRange x) { return b_.fold<arith::MulFOp>(x[0], x[1]); },
        op_.getOut().getType().getElementType());
    for (auto [tile, buffer] : llvm::zip(Values{result, ending.lse}, buffers))
      tile::StoreOp::create(b_, tile, buffer, rows_.batch, rows_.head, rows_.first, b_.i32(0));
  }

  attn::AttentionOp op_;
  Problem problem_;
  Schedule schedule_;
  Builder b_;
  MaskBounds mask_;
  ScaledScore score_;
  Type elementType_;
  Value keys_;
  RowRange rows_;
};

} // namespace

LogicalResult tileAttention(attn::GraphOp graph, const LoweringOptions&) {
  for (attn::AttentionOp op : llvm::make_early_inc_range(graph.getOps<attn::AttentionOp>())) {
    const std::optional<Problem> problem = problemOf(op);
    const std::optional<ChosenSchedule> chosen =
        problem ? readSchedule(op, op.getScheduleAttr()) : std::nullopt;
    if (!problem || !chosen) return failure();
    if (const std::optional<Misfit> misfit = misfitOf(*problem, chosen->schedule, *chosen->gpu))
      return op.emitError(misfit->reason);
    Tiler(op, *problem, chosen->schedule).run();
  }
  simplify(graph);
  return success();
}

} // namespace attnc
