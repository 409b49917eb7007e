#include "compiler/fusion/Algebra.h"

#include <numbers>

using namespace mlir;

namespace attnc::fusion {
namespace {

constexpr size_t kMaxFactors = 64;

bool isInfinite(Expr e) { return e->equals(INFINITY) || e->equals(-INFINITY); }

bool isPositive(Expr e, int depth = 0) {
  if (e->kind == Node::Kind::Outer) return isPromisedPositive(e->value);
  if (auto real = dyn_cast_if_present<FloatAttr>(e->attribute))
    return real.getValue().isNormal() && !real.getValue().isNegative();
  return depth < 8 && (e->is(Op::MulF) || e->is(Op::DivF)) &&
         llvm::all_of(e->operands, [&](Expr operand) { return isPositive(operand, depth + 1); });
}

/// What an infinity or a zero makes of an op, if its other operand is finite.
Expr absorb(Pool& pool, Expr e) {
  if (e->kind != Node::Kind::Scalar || e->operands.size() != 2) return nullptr;
  const Expr a = e->operands[0], b = e->operands[1];
  if (a->kind == Node::Kind::Constant && b->kind == Node::Kind::Constant) return nullptr;
  switch (e->op) {
  case Op::AddF: return isInfinite(a) ? a : isInfinite(b) ? b : nullptr;
  case Op::SubF: return isInfinite(a) ? a : isInfinite(b) ? pool.scalar(Op::NegF, b) : nullptr;
  case Op::MulF:
    if (b->equals(0) || (isInfinite(b) && isPositive(a))) return b;
    return a->equals(0) || (isInfinite(a) && isPositive(b)) ? a : nullptr;
  case Op::DivF:
    if (isInfinite(b)) return pool.real(0);
    return a->equals(0) || (isInfinite(a) && isPositive(b)) ? a : nullptr;
  default: return nullptr;
  }
}

/// How an expression changes when the variable grows by t: it gains `rate` t, or is multiplied by
/// exp(`rate` t).
struct Response {
  enum class Kind : std::uint8_t { Additive, Exponential, Unknown } kind = Kind::Additive;
  int64_t rate = 0;

  [[nodiscard]] bool is(Kind wanted) const {
    return kind != Kind::Unknown && (rate == 0 || kind == wanted);
  }
  [[nodiscard]] bool isFixed() const { return kind != Kind::Unknown && rate == 0; }
};

Response respond(Expr e, ArrayRef<Response> in) {
  using Kind = Response::Kind;
  if (llvm::all_of(in, [](Response r) { return r.isFixed(); })) return {};
  auto all = [&](Kind kind) { return llvm::all_of(in, [&](Response r) { return r.is(kind); }); };
  const int64_t first = in.front().rate, last = in.back().rate;
  if (std::abs(first) > 1000 || std::abs(last) > 1000) return {Kind::Unknown};
  if (e->is(Op::AddF) || e->is(Op::SubF)) {
    if (all(Kind::Additive)) return {Kind::Additive, e->is(Op::AddF) ? first + last : first - last};
    if (all(Kind::Exponential) && first == last) return in.front();
  }
  if ((e->is(Op::MulF) || e->is(Op::DivF)) && all(Kind::Exponential))
    return {Kind::Exponential, e->is(Op::MulF) ? first + last : first - last};
  if (e->is(Op::NegF)) return {in[0].kind, in[0].kind == Kind::Additive ? -first : first};
  if (e->is(Op::Exp) && all(Kind::Additive)) return {Kind::Exponential, first};
  if (e->is(Op::Log) && all(Kind::Exponential)) return {Kind::Additive, first};
  return {Kind::Unknown};
}

} // namespace

Factors factorsOf(Pool& pool, Expr e) {
  Factors done;
  for (Factors pending{{e}}; !pending.empty();) {
    const auto [next, inverted] = pending.pop_back_val();
    const ArrayRef<Expr> x = next->operands;
    const bool room = done.size() + pending.size() < kMaxFactors;
    if (room && (next->is(Op::MulF) || next->is(Op::DivF))) {
      pending.append({{x[1], inverted != next->is(Op::DivF)}, {x[0], inverted}});
    } else if (room && next->is(Op::NegF)) {
      pending.append({{pool.real(-1)}, {x[0], inverted}});
    } else if (room && !inverted && next->is(Op::Select) && x[1]->equals(0) != x[2]->equals(0) &&
               (x[1]->usesAny(kScores) || x[2]->usesAny(kScores)) && !x[0]->usesAny(kScores)) {
      const Expr kept = x[1]->equals(0) ? pool.negate(x[0]) : x[0];
      done.push_back({pool.scalar(Op::Select, {kept, pool.real(1), pool.real(0)})});
      pending.push_back({x[1]->equals(0) ? x[2] : x[1]});
    } else if (next->is(Op::Exp2) && next->usesAny(kStatistics)) {
      const Expr natural = pool.scalar(Op::MulF, {x[0], pool.real(std::numbers::ln2_v<float>)});
      done.push_back({pool.scalar(Op::Exp, natural), inverted});
    } else if (!next->equals(1)) {
      done.push_back({next, inverted});
    }
  }
  return done;
}

Expr productOf(Pool& pool, Factors factors) {
  Expr product = pool.real(1);
  while (!factors.empty()) {
    const Factor factor = factors.front();
    factors.erase(factors.begin());
    const Factor* opposite = llvm::find(factors, Factor{factor.value, !factor.inverted});
    if (opposite != factors.end())
      factors.erase(opposite);
    else
      product = pool.scalar(factor.inverted ? Op::DivF : Op::MulF, {product, factor.value});
  }
  return product;
}

Shifted splitShift(Pool& pool, Expr e) {
  DenseMap<Expr, Shifted> done;
  for (const Expr node : nodesOf(e)) {
    Shifted result{node, {}};
    const bool sums = node->is(Op::AddF) || node->is(Op::SubF);
    if (node->usesAny(kStatistics) && isRowLevel(node) && !sums) {
      result = {pool.real(0), {{node}}};
    } else if (node->usesAny(kStatistics) && sums) {
      const Shifted a = done.lookup(node->operands[0]), b = done.lookup(node->operands[1]);
      result = {pool.scalar(node->op, {a.rest, b.rest}), a.shift};
      for (const auto [term, subtracted] : b.shift)
        result.shift.push_back({term, subtracted != node->is(Op::SubF)});
      if (result.shift.size() > kMaxFactors) result = {node, {}};
    } else if (node->is(Op::MulF) && isRowLevel(node->operands[1]) &&
               !node->operands[1]->usesAny(kStatistics)) {
      const Expr by = node->operands[1];
      const Shifted a = done.lookup(node->operands[0]);
      result.rest = pool.scalar(Op::MulF, {a.rest, by});
      for (const auto [term, subtracted] : a.shift)
        result.shift.push_back({pool.scalar(Op::MulF, {term, by}), subtracted});
    }
    done[node] = std::move(result);
  }
  return done[e];
}

Expr addShift(Pool& pool, Expr e, const Factors& shift) {
  for (const auto [term, subtracted] : shift)
    e = subtracted && term == e ? pool.real(0)
                                : pool.scalar(subtracted ? Op::SubF : Op::AddF, {e, term});
  return e;
}

bool isInvariant(Expr e, Expr variable) {
  DenseMap<Expr, Response> responses;
  for (const Expr node : nodesOf(e)) {
    const auto in =
        llvm::map_to_vector(node->operands, [&](Expr x) { return responses.lookup(x); });
    responses[node] = node == variable ? Response{Response::Kind::Additive, 1} : respond(node, in);
  }
  return responses[e].isFixed();
}

Checked splitCheck(Expr e) {
  if (!e->is(Op::Select) || !e->operands[0]->is(Op::OrI)) return {nullptr, e};
  const Expr holds = e->operands[0]->operands[0], hidden = e->operands[0]->operands[1],
             rest = e->operands[1];
  const auto otherwise = dyn_cast_if_present<FloatAttr>(e->operands[2]->attribute);
  const bool testsHidden =
      hidden->is(Op::CmpF) && hidden->operands[0] == rest &&
      hidden->operands[1]->equals(-INFINITY) &&
      cast<arith::CmpFPredicateAttr>(hidden->attribute).getValue() == arith::CmpFPredicate::OEQ;
  if (testsHidden && otherwise && otherwise.getValue().isNaN() &&
      !holds->usesAny(kHead | kQuery | kScores | kStatistics))
    return {holds, rest};
  return {nullptr, e};
}

Masked splitMask(Pool& pool, Expr e, float hidden) {
  Masked result{pool.boolean(true), e};
  auto assuming = [&](Expr condition, bool value, Pool::Rule rule) {
    const Expr opposite = pool.negate(condition);
    return pool.rewrite(
        result.rest,
        [&](Expr x) {
          return x == condition || x == opposite ? pool.boolean((x == condition) == value)
                                                 : nullptr;
        },
        rule);
  };
  const SmallVector<Expr> nodes = nodesOf(e);
  for (const Expr node : llvm::reverse(nodes)) {
    if (!node->is(Op::Select) || !node->type.isF32() || node->operands[0]->usesAny(kScores))
      continue;
    const Expr condition = node->operands[0];
    for (const bool value : {false, true}) {
      if (result.rest->equals(hidden) ||
          !assuming(condition, value, [&](Expr x) { return absorb(pool, x); })->equals(hidden))
        continue;
      result.rest = assuming(condition, !value, nullptr);
      result.mask =
          pool.scalar(Op::AndI, {value ? pool.negate(condition) : condition, result.mask});
      break;
    }
  }
  return result;
}

} // namespace attnc::fusion
