#include "compiler/gradient/Sink.h"

#include "compiler/analysis/FiniteMasks.h"
#include "compiler/analysis/FusedPasses.h"
#include "compiler/gradient/Slopes.h"
#include "compiler/support/Places.h"

#include <mlir/Dialect/Utils/StaticValueUtils.h>
#include <mlir/IR/Matchers.h>

using namespace mlir;

namespace attnc::gradient {
namespace {

using attn::kColumn;

/// Whether values of two regions are computed alike from their batch, head and row.
bool isSame(Value a, Value b) {
  if (a == b) return true;
  const auto first = dyn_cast<BlockArgument>(a), second = dyn_cast<BlockArgument>(b);
  auto axisOf = [](BlockArgument x) {
    const auto indices = llvm::make_filter_range(x.getOwner()->getArguments(),
                                                 [](Value y) { return y.getType().isInteger(32); });
    return std::distance(indices.begin(), llvm::find(indices, x));
  };
  auto isIndex = [](BlockArgument x) {
    return x && x.getType().isInteger(32) && !isa<attn::GraphOp>(x.getOwner()->getParentOp());
  };
  if (first || second)
    return isIndex(first) && isIndex(second) && axisOf(first) == axisOf(second) &&
           axisOf(first) < kColumn;
  return a.getType().isIntOrFloat() && OperationEquivalence::isEquivalentTo(
                                           a.getDefiningOp(), b.getDefiningOp(),
                                           [](Value x, Value y) { return success(isSame(x, y)); },
                                           nullptr, OperationEquivalence::IgnoreLocations);
}

/// `x`, if `power` is exp(x - shift).
Value exponentOf(Value power, Value& shift) {
  auto exp = power.getDefiningOp<math::ExpOp>();
  auto gap = exp ? exp.getOperand().getDefiningOp<arith::SubFOp>() : nullptr;
  if (!gap || (shift && gap.getRhs() != shift)) return {};
  shift = gap.getRhs();
  return gap.getLhs();
}

/// exp(lse - shift) + exp(sink - shift).
struct Total {
  Value lsePower, sink, shift;
};

std::optional<Total> totalIn(Value sum, function_ref<bool(Value)> isLse) {
  auto add = sum ? sum.getDefiningOp<arith::AddFOp>() : nullptr;
  if (!add) return std::nullopt;
  Value shift;
  const Value x = exponentOf(add.getLhs(), shift), y = exponentOf(add.getRhs(), shift);
  if (!x || !y || isLse(x) == isLse(y)) return std::nullopt;
  return isLse(x) ? Total{add.getLhs(), y, shift} : Total{add.getRhs(), x, shift};
}

/// The sink, if an epilogue is o * exp(lse - shift) * (1 / total), as fusion writes any spelling.
Value sinkIn(Region& epilogue) {
  const Value lse = epilogue.getArgument(1);
  Value share = cofactorOf(yielded(epilogue), epilogue.getArgument(0));
  auto guard = share ? share.getDefiningOp<arith::SelectOp>() : nullptr;
  auto isEmpty = guard ? guard.getCondition().getDefiningOp<arith::CmpFOp>() : nullptr;
  if (!isEmpty || isEmpty.getPredicate() != arith::CmpFPredicate::OEQ || isEmpty.getLhs() != lse ||
      !matchPattern(isEmpty.getRhs(), m_NegInfFloat()) ||
      !matchPattern(guard.getTrueValue(), m_AnyZeroFloat()))
    return {};
  share = guard.getFalseValue();
  for (arith::DivFOp inverse : epilogue.getOps<arith::DivFOp>())
    if (const auto total = totalIn(inverse.getRhs(), [&](Value x) { return x == lse; });
        total && matchPattern(inverse.getLhs(), m_OneFloat()) &&
        cofactorOf(share, inverse) == total->lsePower)
      return total->sink;
  return {};
}

bool isSizeOf(Value size, attn::Dim dim) {
  auto product = size.getDefiningOp<arith::MulIOp>();
  auto symbol = (product ? product.getLhs() : size).getDefiningOp<attn::DimOp>();
  if (dim.isStatic()) return getConstantIntValue(size) == dim.factor;
  return symbol && symbol.getSymbolAttr() == dim.symbol &&
         (product ? getConstantIntValue(product.getRhs()) : 1) == dim.factor;
}

/// Whether `x`, in a row kernel, is the element of `stored` for the kernel's own row.
bool readsOwnRow(Value x, Value stored) {
  auto inside = x.getDefiningOp<arith::SelectOp>(); // a gather's test of its place
  auto lookup = (inside ? inside.getTrueValue() : x).getDefiningOp<attn::LookupOp>();
  if (!lookup || lookup.getTable() != stored) return false;
  const ValueRange indices = lookup.getIndices();
  for (Values terms = inside ? Values{inside.getCondition()} : Values(); !terms.empty();) {
    Operation* term = terms.pop_back_val().getDefiningOp();
    auto less = dyn_cast_if_present<arith::CmpIOp>(term);
    auto isBound = [&](auto axis) {
      return less.getLhs() == std::get<0>(axis) && isSizeOf(less.getRhs(), std::get<1>(axis));
    };
    if (isa_and_present<arith::AndIOp>(term))
      llvm::append_range(terms, term->getOperands());
    else if (!less || less.getPredicate() != arith::CmpIPredicate::ult ||
             llvm::none_of(llvm::zip(indices, typeOf(stored).getShape()), isBound))
      return false;
  }
  auto scatter = stored.getDefiningOp<attn::ScatterOp>();
  const ValueRange own = scatter ? ValueRange(attn::placeOf(scatter)->getOperands())
                                 : ValueRange(lookup->getBlock()->getArguments());
  return llvm::equal(indices, own.take_front(3), isSame);
}

/// Whether the op gives shift + log(total) for the rows of `stored`, and stores it as that is.
bool isTotal(attn::RowsOp op, Value stored, Value sink) {
  auto scatter = stored.getDefiningOp<attn::ScatterOp>();
  auto own = Sequences::stored(op).getDefiningOp<attn::ScatterOp>();
  if (op.getBodies().size() != 1 || Sequences::stored(op).getType() != stored.getType() ||
      !own != !scatter ||
      (scatter && (op.getType() != scatter.getInput().getType() || !op->hasOneUse() ||
                   !areAlike(own.getBodyRegion(), scatter.getBodyRegion()))))
    return false;
  auto sum = yielded(op.getBodies()[0]).getDefiningOp<arith::AddFOp>();
  if (!sum) return false;
  return llvm::any_of(std::array{0, 1}, [&](int side) {
    auto log = sum->getOperand(side).getDefiningOp<math::LogOp>();
    const auto total =
        totalIn(log ? log.getOperand() : Value(), [&](Value x) { return readsOwnRow(x, stored); });
    return total && total->shift == sum->getOperand(1 - side) && isSame(total->sink, sink);
  });
}

Value shareOf(Builder& b, Value score, Value shift) {
  return b.fold<math::ExpOp>(b.fold<arith::SubFOp>(score, shift));
}

} // namespace

std::optional<SinkKey> SinkKey::of(attn::AttentionOp op) {
  // Under such a bias, weights are divided by their sum, which a sink would be missing from.
  if (op.getReduction() != attn::Reduction::Softmax || !op.getValue() ||
      !isReturned(Sequences::stored(op.getOut())) || mayHideByBias(op.getScore()))
    return std::nullopt;
  SinkKey sink(op, sinkIn(op.getEpilogue()));
  const ValueRange x = op.getEpilogue().getArguments(), at = x.take_back(4);
  if (!sink.score_ || dependsOn(sink.score_, Values{x[0], x[1], at[kColumn]}) ||
      (Sequences::ofResults(op) &&
       dependsOn(sink.score_, Values{at[attn::kBatch], at[attn::kRow]})))
    return std::nullopt;
  const Value stored = Sequences::stored(op.getStatistic());
  if (!stored || stored.use_empty()) return sink;
  sink.total_ = stored.hasOneUse() ? stored.user_begin()->getParentOfType<attn::RowsOp>() : nullptr;
  if (sink.total_ && isReturned(Sequences::stored(sink.total_)) &&
      isTotal(sink.total_, stored, sink.score_))
    return sink;
  return std::nullopt;
}

Inlined SinkKey::epilogueAt(Builder& b, ValueRange at) const {
  Values arguments(2, b.f32(0));
  llvm::append_range(arguments, at);
  return {b, attn::AttentionOp(op_).getEpilogue(), arguments};
}

Value SinkKey::totalFrom(Builder& host, Value lse) const {
  return rows(host, "total", typeOf(lse), [&](Builder& b, ValueRange at) {
    const Value keys = read(b, lse, at), sink = epilogueAt(b, at)[score_];
    const Value top = floored(b, b.fold<arith::MaxNumFOp>(keys, sink));
    const Value ofKeys = shareOf(b, keys, top);
    return plus(b, top, b.fold<math::LogOp>(plus(b, ofKeys, shareOf(b, sink, top))));
  });
}

void SinkKey::addGradients(Tape& tape, Value total, Value delta) const {
  attn::AttentionOp op = op_;
  const Sequences results = Sequences::ofResults(op);
  for (attn::LookupOp lookup : op.getEpilogue().getOps<attn::LookupOp>()) {
    const Element term = [&](Builder& b, ValueRange at) -> Value {
      Inlined epilogue = epilogueAt(b, at);
      const Value slope = epilogue.derivative(lookup, score_), own = results.read(b, total, at);
      if (!slope) return {};
      const Value share = shareOf(b, epilogue[score_], floored(b, own));
      const Value product = times(b, times(b, share, results.read(b, delta, at)), slope);
      // The gradient of an LSE of minus infinity is often NaN, as that of a spare row may be.
      Value counts = b.fold<arith::CmpFOp>(arith::CmpFPredicate::UNE, share, b.f32(0));
      if (results)
        counts = b.both(b.less(at[attn::kRow], results.length()(b, at[attn::kBatch])), counts);
      return b.select(counts, minus(b, Value(), product), b.f32(0));
    };
    if (tape.isActive(lookup.getTable()) && isNonzero(op.getLoc(), 0, term))
      tape.addByPlace(lookup, rows(tape.host, "terms", rowsOf(op.getQuery().getType()), term));
  }
}

} // namespace attnc::gradient
