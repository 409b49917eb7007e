// The gradient of attn.attention, as more attentions that compute its scores again. With
// s = q . k, t = dO . v, x = score(s) and w = weight(s), a variable u of those regions has
//
//     softmax:  du = P ((w t - D) x'(u) + t w'(u)),   P = exp(x - LSE),  D = dO . O - dLSE
//     sum:      du = (t + dSum) x'(u)
//
// Then dQ = ds K is a pass over the keys, and dK = ds^T Q and dV = p^T dO are passes over the
// queries. Each sums in a fixed order, so the results repeat bit for bit.
#include "compiler/gradient/Tape.h"

#include <cfloat>

using namespace mlir;

namespace attnc::gradient {
namespace {

using attn::Reduction;

bool hasEpilogue(attn::AttentionOp op) {
  Region& region = op.getEpilogue();
  return op.getValue() && region.front().back().getOperand(0) != region.getArgument(0);
}

bool isReturned(Value tensor) {
  return tensor && llvm::any_of(tensor.getUsers(), llvm::IsaPred<attn::ReturnOp>);
}

/// Like `op`, with no epilogue. It gives the statistic, and with a `value` its product in f32.
attn::AttentionOp plainCopy(Builder& host, attn::AttentionOp op, Value value) {
  SmallVector<Type> results{rowsOf(op.getQuery().getType())};
  if (value)
    results.insert(results.begin(), typeOf(op.getOut()).withElementType(host.getF32Type()));
  auto copy =
      host.make<attn::AttentionOp>("recomputed", results, op.getReduction(), op.getQuery(),
                                   op.getKey(), op.getPair(), value, op.getRank(), Attribute());
  IRMapping mapping;
  op.getScore().cloneInto(&copy.getScore(), mapping);
  op.getMask().cloneInto(&copy.getMask(), mapping);
  op.getWeight().cloneInto(&copy.getWeight(), mapping);
  fill(copy.getEpilogue(), op.getLoc(), 2, [](Builder&, ValueRange x) { return x[0]; });
  return copy;
}

class AttentionGradient {
public:
  AttentionGradient(Tape& tape, attn::AttentionOp op)
      : tape_(tape), host_(tape.host), op_(op), domain_(op.getQuery().getType()),
        isSoftmax_(op.getReduction() == Reduction::Softmax),
        dOut_(op.getOut() ? tape.gradient(op.getOut(), domain_.getElementType()) : Value()),
        offset_(op.getStatistic() ? tape.gradient(op.getStatistic(), host_.getF32Type())
                                  : Value()) {
    if (!isSoftmax_) return;
    // The output is saved if the graph returns it, and then only its LSE may need another pass.
    const bool isKnown = isReturned(op.getStatistic()) || (op.getStatistic() && !op.getOut()) ||
                         (op.getStatistic() && !isReturned(op.getOut()));
    lse_ = isKnown ? op.getStatistic() : plainCopy(host_, op, Value()).getStatistic();
    auto product = [&](Builder& b, ValueRange at) {
      return dOut_ ? times(b, read(b, dOut_, at), read(b, op.getOut(), at)) : Value();
    };
    offset_ =
        rowSums(host_, "delta", domain_, dOut_ ? widthOf(typeOf(dOut_)) : 1, product, offset_);
  }

  void run() {
    const Value query = op_.getQuery(), key = op_.getKey(), value = op_.getValue();
    auto byProduct = [&](Builder& b, ValueRange x) {
      return slope(b, x, op_.getScore().getArgument(0), op_.getWeight().getArgument(0));
    };
    if (tape_.isActive(query)) tape_.add(query, overKeys("dQuery", key, byProduct));
    if (tape_.isActive(key)) tape_.add(key, overQueries("dKey", key, query, true, byProduct));
    if (dOut_ && tape_.isActive(value))
      tape_.add(value, overQueries("dValue", value, dOut_, false,
                                   [&](Builder& b, ValueRange x) { return weight(b, x); }));
    for (Region* region : {&op_.getScore(), &op_.getWeight()})
      for (const attn::LookupOp lookup : region->getOps<attn::LookupOp>()) addFor(lookup);
  }

private:
  /// For a table with one number for each row, such as another pass's statistic.
  void addFor(attn::LookupOp lookup) {
    const Value table = lookup.getTable();
    if (!tape_.isActive(table)) return;
    bool varies = false;
    const Value sums = overKeys("dRow", Value(), [&](Builder& b, ValueRange x) {
      const Value result = slope(b, x, lookup, lookup);
      varies = static_cast<bool>(result);
      return result;
    });
    if (!varies) return;
    tape_.sharersOf(lookup, domain_, lookup->getBlock()->getArguments().take_back(4));
    if (typeOf(table).getRank() == 4 && !typeOf(table).getDim(attn::kColumn).isOne())
      throw Refusal{lookup.getLoc(), tape_.describe(table) + " has a number for each score, and "
                                                             "such gradients aren't supported"};
    tape_.add(table, sums);
  }

  /// Regions get `s`, any `t`, and the four indices. This leaves out `t`.
  static Values withoutPair(ValueRange x) {
    Values arguments{x.front()};
    llvm::append_range(arguments, x.take_back(4));
    return arguments;
  }

  /// P. The floor keeps a row with no visible key at zero.
  Value share(Builder& b, Value score, ValueRange at) {
    const Value lse = b.fold<arith::MaxNumFOp>(read(b, lse_, at), b.f32(-FLT_MAX));
    return b.fold<math::ExpOp>(minus(b, score, lse));
  }

  /// A key with no share adds nothing, even where its factor is infinite.
  static Value weighted(Builder& b, Value share, Value factor) {
    if (!factor) return {};
    return b.select(b.fold<arith::CmpFOp>(arith::CmpFPredicate::OEQ, share, b.f32(0)), b.f32(0),
                    times(b, share, factor));
  }

  Value weight(Builder& b, ValueRange x) {
    const Value score = Inlined(b, op_.getScore(), x).result();
    if (!isSoftmax_) return score;
    return weighted(b, share(b, score, x.take_back(4)), Inlined(b, op_.getWeight(), x).result());
  }

  /// du, for the variable that is `inScore` in the one region and `inWeight` in the other.
  Value slope(Builder& b, ValueRange x, Value inScore, Value inWeight) {
    const Value t = dOut_ ? x[1] : Value(), offset = read(b, offset_, x.take_back(4));
    Inlined score(b, op_.getScore(), withoutPair(x));
    if (!isSoftmax_) return times(b, plus(b, t, offset), score.derivative(inScore));
    Inlined factor(b, op_.getWeight(), withoutPair(x));
    const Value throughScore =
        times(b, minus(b, times(b, t, factor.result()), offset), score.derivative(inScore));
    return weighted(b, share(b, score.result(), x.take_back(4)),
                    plus(b, throughScore, times(b, t, factor.derivative(inWeight))));
  }

  /// sum_j term[i, j] values[j], or with no values, the sum of the terms.
  Value overKeys(StringRef name, Value values, const Element& term) {
    const Values pair = dOut_ ? Values{dOut_, op_.getValue()} : Values();
    return pass(name, values ? domain_ : rowsOf(domain_), op_.getQuery(), op_.getKey(), pair,
                values, false, term);
  }

  /// sum_i term[i, j] rows[i], for each query head. It is f32 where a group's are still to be
  /// added.
  Value overQueries(StringRef name, Value target, Value rows, bool paired, const Element& term) {
    const Value repeated = forEachHead(target);
    const attn::TensorType type = typeOf(repeated);
    const Values pair = paired && dOut_ ? Values{forEachHead(op_.getValue()), dOut_} : Values();
    return pass(name, repeated == target ? type : type.withElementType(host_.getF32Type()),
                forEachHead(op_.getKey()), op_.getQuery(), pair, rows, true, term);
  }

  Value pass(StringRef name, Type type, Value rows, Value columns, ValueRange pair, Value values,
             bool transposed, const Element& term) {
    SmallVector<Type> results{type};
    auto op = host_.make<attn::AttentionOp>(name, results, Reduction::Sum, rows, columns, pair,
                                            values, Value(), Attribute());
    auto original = [&](ValueRange x) {
      Values arguments(x);
      if (transposed) std::swap(arguments.end()[-1], arguments.end()[-2]);
      return arguments;
    };
    const Location at = op.getLoc();
    fill(op.getScore(), at, pair.empty() ? 1 : 2,
         [&](Builder& b, ValueRange x) { return term(b, original(x)); });
    fill(op.getMask(), at, 0,
         [&](Builder& b, ValueRange x) { return Inlined(b, op_.getMask(), original(x)).result(); });
    fill(op.getWeight(), at, 1, [](Builder& b, ValueRange) { return b.f32(1); });
    fill(op.getEpilogue(), at, 2, [](Builder&, ValueRange x) { return x[0]; });
    return op.getResult(0);
  }

  /// A view of keys or values with as many heads as the queries have.
  Value forEachHead(Value tensor) {
    SmallVector<attn::Dim> shape(typeOf(tensor).getShape());
    const int64_t group = domain_.getDim(attn::kHead).factor / shape[attn::kHead].factor;
    if (group == 1) return tensor;
    shape[attn::kHead].factor *= group;
    auto view = host_.make<attn::GatherOp>(
        "shared", attn::TensorType::get(host_.getContext(), shape, domain_.getElementType()),
        tensor);
    const Builder::Guard guard(host_);
    const ValueRange at = host_.enter(view.getBodyRegion(), {"b", "h", "j"})->getArguments();
    attn::PlaceOp::create(host_, at[0], host_.div(at[1], host_.i32(group)), at[2], Value());
    return view;
  }

  Tape& tape_;
  Builder& host_;
  attn::AttentionOp op_;
  attn::TensorType domain_;
  bool isSoftmax_;
  Value dOut_;
  Value offset_; ///< D for a softmax, and dSum for a sum
  Value lse_;
};

} // namespace

void separateEpilogue(attn::AttentionOp op) {
  if (!hasEpilogue(op)) return;
  Builder host(op.getLoc(), op);
  attn::AttentionOp plain = plainCopy(host, op, op.getValue());
  op.getOut().replaceAllUsesWith(
      rows(host, "attended", typeOf(op.getOut()), [&](Builder& b, ValueRange at) {
        Values arguments{read(b, plain.getOut(), at), read(b, plain.getStatistic(), at)};
        llvm::append_range(arguments, at);
        return Inlined(b, op.getEpilogue(), arguments).result();
      }));
  if (op.getStatistic()) op.getStatistic().replaceAllUsesWith(plain.getStatistic());
  op.erase();
}

void differentiate(Tape& tape, attn::AttentionOp op) {
  if (op.getReduction() > Reduction::Sum)
    throw Refusal{op.getLoc(), "a maximum's gradient isn't supported"};
  if (op.getValue() && widthOf(typeOf(op.getOut())) != widthOf(op.getValue().getType()))
    throw Refusal{op.getLoc(), "gradients of values that are the keys' leading columns aren't "
                               "supported; pass the values as a tensor of their own"};
  AttentionGradient(tape, op).run();
}

} // namespace attnc::gradient
