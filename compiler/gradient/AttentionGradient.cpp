// The gradient of attn.attention, as more attentions that compute its scores again: dQ = ds K is a
// pass over the keys, and dK = ds^T Q and dV = p^T dO are passes over the queries. A schedule may
// fuse them in one kernel. Slopes.h says what ds is.
#include "compiler/analysis/FiniteMasks.h"
#include "compiler/gradient/Sink.h"
#include "compiler/gradient/Slopes.h"
#include "compiler/support/LseResidual.h"
#include "compiler/support/Places.h"

#include <numeric>

using namespace mlir;

namespace attnc::gradient {
namespace {

using attn::Reduction;

bool hasEpilogue(attn::AttentionOp op) {
  return op.getValue() && yielded(op.getEpilogue()) != op.getEpilogue().getArgument(0);
}

/// Like `op`, with no epilogue. It gives the statistic, and with a `value` its product in f32.
attn::AttentionOp plainCopy(Builder& host, attn::AttentionOp op, Value value) {
  SmallVector<Type> results{rowsOf(op.getQuery().getType())};
  if (value)
    results.insert(results.begin(), typeOf(op.getOut()).withElementType(host.getF32Type()));
  auto copy = host.make<attn::AttentionOp>("recomputed", results, op.getReduction(), op.getQuery(),
                                           op.getKey(), op.getDp(), value, Attribute());
  IRMapping mapping;
  op.getScore().cloneInto(&copy.getScore(), mapping);
  op.getMask().cloneInto(&copy.getMask(), mapping);
  op.getWeight().cloneInto(&copy.getWeight(), mapping);
  op.getCheck().cloneInto(&copy.getCheck(), mapping);
  fill(copy.getEpilogue(), op.getLoc(), 2, [](Builder&, ValueRange x) { return x[0]; });
  return copy;
}

/// The sums of P over rows whose LSE isn't precise. Other rows get 0: a summary of the LSE lets the
/// pass skip them.
Value totalsOf(Builder& host, const Slopes& slopes) {
  attn::AttentionOp op = slopes.op;
  auto pass = host.make<attn::AttentionOp>("totals", TypeRange(rowsOf(op.getQuery().getType())),
                                           Reduction::Sum, op.getQuery(), op.getKey(), Values(),
                                           Value(), Attribute(), /*gradient=*/true);
  const Location at = pass.getLoc();
  fill(pass.getScore(), at, 1, std::bind_front(&Slopes::share, slopes));
  fill(pass.getMask(), at, 0, [&](Builder& b, ValueRange x) {
    const Inlined mask(b, op.getMask(), x);
    const Value lse = slopes.results.read(b, slopes.lse, x);
    auto is = [&](arith::CmpFPredicate how, float limit) {
      return b.fold<arith::CmpFOp>(how, lse, b.f32(limit));
    };
    Value visible = b.either(is(arith::CmpFPredicate::OLT, -kPreciseLse),
                             is(arith::CmpFPredicate::OGT, kPreciseLse));
    for (const Value term : termsOf(op.getMask())) visible = b.both(mask[term], visible);
    return visible;
  });
  fill(pass.getWeight(), at, 1, [](Builder& b, ValueRange) { return b.f32(1); });
  fill(pass.getEpilogue(), at, 2, [](Builder&, ValueRange x) { return x[0]; });
  return slopes.results.pack(host, pass.getResult(0));
}

/// What an LSE's rounding has lost, from its row's entry in those totals.
Value residualFrom(Builder& b, Value total) {
  const Value isCounted = b.fold<arith::CmpFOp>(arith::CmpFPredicate::OGT, total, b.f32(0));
  return b.fold<attn::DetachOp>(b.select(isCounted, b.fold<math::LogOp>(total), b.f32(0)));
}

/// The term `j < length(b)`, if a mask has one.
arith::CmpIOp keyLimitOf(Region& mask) {
  for (const Value term : termsOf(mask))
    if (auto less = term.getDefiningOp<arith::CmpIOp>();
        less && less.getPredicate() == arith::CmpIPredicate::slt &&
        less.getLhs() == mask.getArgument(attn::kColumn) &&
        !dependsOn(less.getRhs(), mask.getArguments().drop_front()))
      return less;
  return {};
}

class AttentionGradient {
public:
  AttentionGradient(Tape& tape, attn::AttentionOp op)
      : tape_(tape), host_(tape.host), op_(op), domain_(op.getQuery().getType()),
        keyLimit_(keyLimitOf(op.getMask())), slopes_{op, Sequences::ofResults(op)},
        sink_(SinkKey::of(op)) {
    if (hasEpilogue(op) && !sink_) throw Refusal{op.getLoc(), "its epilogue wasn't taken apart"};
    const attn::RowsOp total = sink_ ? sink_->returnedTotal() : nullptr;
    const Value out = Sequences::stored(op.getOut()),
                statistic = Sequences::stored(total ? total->getResult(0) : op.getStatistic());
    const Value upstream = out ? tape.gradient(out, domain_.getElementType()) : Value();
    dOut_ = slopes_.results.spread(host_, asWideAsValues(upstream));
    slopes_.offset = statistic ? tape.gradient(statistic, host_.getF32Type()) : Value();
    if (op.getReduction() != Reduction::Softmax) return;
    // The output is saved if the graph returns it, and then only its LSE may need another pass.
    const bool isKnown = isReturned(statistic) || (statistic && !isReturned(out));
    slopes_.lse = isKnown
                      ? statistic
                      : slopes_.results.pack(host_, plainCopy(host_, op, Value()).getStatistic());
    if (sink_ && !total) slopes_.lse = sink_->totalFrom(host_, slopes_.lse);
    if (mayHideByBias(op.getScore())) slopes_.totals = totalsOf(host_, slopes_);
    slopes_.distrustsLse = !slopes_.totals && !sink_;
    const Value exact = upstream && tablesMagnifyDelta() ? deltaOverKeys() : Value();
    auto product = [&](Builder& b, ValueRange at) {
      if (exact || !upstream) return read(b, exact, at);
      return times(b, read(b, upstream, at), read(b, out, at));
    };
    slopes_.offset = rowSums(host_, "delta", typeOf(slopes_.lse),
                             exact || !upstream ? 1 : widthOf(upstream), product, slopes_.offset);
  }

  void run() {
    const Value query = op_.getQuery(), key = op_.getKey(), value = op_.getValue();
    const Element byProduct = std::bind_front(&Slopes::byProduct, slopes_);
    const Element factor = std::bind_front(&Slopes::factor, slopes_);
    if (tape_.isActive(query)) {
      const Sequences queries = Sequences::ofOperand(query, slopes_.results.length());
      Pass pass = overKeys("dQuery", domain_, byProduct);
      pass.values = key;
      pass.factor = factor;
      pass.dropsSpareRows = static_cast<bool>(queries);
      tape_.add(Sequences::stored(query), queries.pack(host_, build(pass)));
    }
    if (tape_.isActive(key))
      overQueries({.name = "dKey", .values = query, .term = byProduct, .factor = factor}, key);
    if (dOut_ && tape_.isActive(value))
      overQueries(
          {.name = "dValue", .values = dOut_, .term = std::bind_front(&Slopes::weight, slopes_)},
          value);
    for (Region* region : {&op_.getScore(), &op_.getWeight()})
      for (const attn::LookupOp lookup : region->getOps<attn::LookupOp>()) addFor(lookup);
    if (sink_) sink_->addGradients(tape_, slopes_.lse, slopes_.offset);
  }

private:
  /// factor * sum_j term[i, j] values[j]. With no values, the terms or their sum.
  struct Pass {
    StringRef name;
    Type type;
    Value rows, columns;
    Values dp;
    Value values;
    Element term, factor;
    bool isTransposed = false;
    bool dropsSpareRows = false; ///< it is packed, so its mask needn't know where its rows end
  };

  /// Where the values are the keys' leading columns, the other columns count as values whose
  /// output has no gradient.
  Value asWideAsValues(Value upstream) {
    if (!upstream || widthOf(upstream) == widthOf(op_.getValue())) return upstream;
    const attn::TensorType type =
        resized(typeOf(upstream), attn::kColumn, {widthOf(op_.getValue())});
    return rows(host_, "padded", type, [&](Builder& b, ValueRange at) {
      return b.select(b.less(at[attn::kColumn], b.i32(widthOf(upstream))), read(b, upstream, at),
                      b.f32(0));
    });
  }

  Pass overKeys(StringRef name, Type type, Element term) {
    return {name,
            type,
            op_.getQuery(),
            op_.getKey(),
            dOut_ ? Values{dOut_, op_.getValue()} : Values(),
            Value(),
            std::move(term)};
  }

  /// A delta from the rounded output keeps a row's ds from adding up to zero. A table's gradient
  /// gets that rest times its rate, which for ALiBi's slopes is a position.
  bool tablesMagnifyDelta() {
    return llvm::any_of(op_.getScore().getOps<attn::LookupOp>(), [&](attn::LookupOp lookup) {
      return tape_.isActive(lookup.getTable()) &&
             isNonzero(lookup.getLoc(), 1, [&](Builder& b, ValueRange x) {
               const Value rate = Inlined(b, op_.getScore(), x).derivative(lookup);
               return isBounded(rate, x) ? Value() : rate;
             });
    });
  }

  /// dO . O, as the sum of each weight times its dO . v.
  Value deltaOverKeys() {
    const Element term = [&](Builder& b, ValueRange x) {
      return times(b, slopes_.weight(b, x), x[1]);
    };
    return slopes_.results.pack(host_, build(overKeys("products", rowsOf(domain_), term)));
  }

  /// The result is f32 where it has more heads than `target`, and those are still to be added.
  void overQueries(Pass pass, Value target) {
    Sequences::Length length;
    if (keyLimit_)
      length = [this](Builder& b, Value batch) {
        return Inlined(b, op_.getMask(), Values(4, batch))[keyLimit_.getRhs()];
      };
    auto chosen = isChosen(target) ? target.getDefiningOp<attn::GatherOp>() : nullptr;
    if (chosen && isView(chosen.getSource()))
      throw Refusal{chosen.getLoc(), "gradients don't pass through a gather of a gather"};
    const Sequences keys = chosen ? Sequences() : Sequences::ofOperand(target, length);
    const attn::TensorType type = resized(typeOf(target), attn::kHead, headsOfKeyPasses());
    pass.type = type == typeOf(target) && !chosen ? type : type.withElementType(host_.getF32Type());
    pass.rows = forEachHead(op_.getKey());
    pass.columns = op_.getQuery();
    if (pass.factor && dOut_) pass.dp = {forEachHead(op_.getValue()), dOut_};
    pass.isTransposed = true;
    pass.dropsSpareRows = static_cast<bool>(keys);
    if (chosen) return tape_.addByRow(chosen, build(pass));
    tape_.add(Sequences::stored(target), keys.pack(host_, build(pass)));
  }

  attn::Dim headsOfKeyPasses() {
    attn::Dim heads = domain_.getDim(attn::kHead);
    int64_t group = op_.getMask().getArgument(attn::kHead).use_empty() ? heads.factor : 1;
    for (const Value shared : {Value(op_.getKey()), Value(op_.getValue())})
      if (shared) group = std::gcd(group, heads.factor / typeOf(shared).getDim(attn::kHead).factor);
    heads.factor /= group;
    return heads;
  }

  /// A view of keys or values with the heads that their passes have.
  Value forEachHead(Value tensor) {
    const attn::Dim heads = headsOfKeyPasses();
    const int64_t group = heads.factor / typeOf(tensor).getDim(attn::kHead).factor;
    if (group == 1) return tensor;
    return makeGather(
        host_, "shared", tensor, resized(typeOf(tensor), attn::kHead, heads),
        [&](Place at) { return Place{at.batch, host_.div(at.head, host_.i32(group)), at.row}; });
  }

  /// Terms for one element, as along a row, are added up before they go to the table.
  void addFor(attn::LookupOp lookup) {
    const Value table = lookup.getTable();
    const Element term = [&](Builder& b, ValueRange x) { return slopes_.byLookup(b, x, lookup); };
    if (!tape_.isActive(table) || !isNonzero(lookup.getLoc(), dOut_ ? 2 : 1, term)) return;
    const ValueRange at = lookup->getBlock()->getArguments().take_back(4);
    const attn::TensorType sums = rowsOf(domain_);
    if (slopes_.results || dependsOn(lookup, at[attn::kColumn])) {
      const attn::Dim keys = op_.getKey().getType().getDim(attn::kRow);
      return tape_.addByPlace(lookup,
                              build(overKeys("dScores", resized(sums, attn::kColumn, keys), term)));
    }
    const Value byRow = build(overKeys("dRow", sums, term));
    if (Tape::sharersOf(lookup, domain_, at) != 0 && widthOf(table) == 1)
      return tape_.add(table, byRow);
    tape_.addByPlace(lookup, rows(host_, "terms", sums,
                                  [&](Builder& b, ValueRange row) { return read(b, byRow, row); }));
  }

  Value isVisible(Builder& b, const Pass& pass, ValueRange at) {
    const Inlined mask(b, op_.getMask(), at);
    Value visible = b.boolean(true);
    for (const Value term : termsOf(op_.getMask()))
      if (!(pass.isTransposed && pass.dropsSpareRows && term == keyLimit_))
        visible = b.both(mask[term], visible);
    if (!slopes_.results || (!pass.isTransposed && pass.dropsSpareRows)) return visible;
    return b.both(b.less(at[attn::kRow], slopes_.results.length()(b, at[attn::kBatch])), visible);
  }

  Value build(const Pass& pass) {
    auto op = host_.make<attn::AttentionOp>(pass.name, TypeRange(pass.type), Reduction::Sum,
                                            pass.rows, pass.columns, pass.dp, pass.values,
                                            Attribute(), /*gradient=*/true);
    auto original = [&](ValueRange x) {
      Values arguments(x);
      if (pass.isTransposed) std::swap(arguments.end()[-1], arguments.end()[-2]);
      return arguments;
    };
    const Location at = op.getLoc();
    fill(op.getScore(), at, pass.dp.empty() ? 1 : 2,
         [&](Builder& b, ValueRange x) { return pass.term(b, original(x)); });
    fill(op.getMask(), at, 0,
         [&](Builder& b, ValueRange x) { return isVisible(b, pass, original(x)); });
    fill(op.getWeight(), at, 1, [](Builder& b, ValueRange) { return b.f32(1); });
    fill(op.getEpilogue(), at, 2, [&](Builder& b, ValueRange x) {
      return pass.factor ? times(b, x[0], pass.factor(b, x)) : x[0];
    });
    return op.getResult(0);
  }

  Tape& tape_;
  Builder& host_;
  attn::AttentionOp op_;
  attn::TensorType domain_;
  arith::CmpIOp keyLimit_;
  Slopes slopes_;
  std::optional<SinkKey> sink_;
  Value dOut_; ///< spread
};

} // namespace

void separateEpilogue(attn::AttentionOp op) {
  if (!hasEpilogue(op) || SinkKey::of(op)) return;
  const Sequences results = Sequences::ofResults(op);
  const ValueRange indices = op.getEpilogue().getArguments().take_back(4);
  if (results && !(indices[attn::kBatch].use_empty() && indices[attn::kRow].use_empty()))
    throw Refusal{op.getLoc(), "work on a packed output may depend on its head and column only"};
  Builder host(op.getLoc(), op);
  attn::AttentionOp plain = plainCopy(host, op, op.getValue());
  const Value product = results.pack(host, plain.getOut()),
              statistic = results.pack(host, plain.getStatistic());
  Value out = Sequences::stored(op.getOut());
  Region epilogue;
  IRMapping mapping;
  op.getEpilogue().cloneInto(&epilogue, mapping);
  const bool needsTotals = !takeResidual(epilogue).use_empty() &&
                           op.getReduction() == Reduction::Softmax && mayHideByBias(op.getScore());
  const Value totals = needsTotals ? totalsOf(host, {plain, results, statistic}) : Value();
  out.replaceAllUsesWith(rows(host, "attended", typeOf(out), [&](Builder& b, ValueRange at) {
    Values arguments{read(b, product, at), read(b, statistic, at),
                     totals ? residualFrom(b, read(b, totals, at)) : b.f32(-0.0F)};
    llvm::append_range(arguments, at);
    return Inlined(b, epilogue, arguments).result();
  }));
  if (op.getStatistic()) Sequences::stored(op.getStatistic()).replaceAllUsesWith(statistic);
}

void differentiate(Tape& tape, attn::AttentionOp op) {
  if (op.getReduction() > Reduction::Sum)
    throw Refusal{op.getLoc(), "a maximum's gradient isn't supported"};
  AttentionGradient(tape, op).run();
}

} // namespace attnc::gradient
