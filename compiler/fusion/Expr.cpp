#include "compiler/fusion/Expr.h"

#include <llvm/ADT/SetVector.h>
#include <mlir/IR/Matchers.h>

using namespace mlir;

namespace attnc::fusion {
namespace {

constexpr unsigned kMaxDepth = 512;
constexpr size_t kMaxNodes = 50000;

bool isConstant(Expr e) { return e->kind == Node::Kind::Constant; }

/// A choice between two constants.
bool isSwitch(Expr e) {
  return e->is(Op::Select) && isConstant(e->operands[1]) && isConstant(e->operands[2]);
}

/// The same for every element of a head.
bool isUniform(Expr e) { return !e->usesAny(kQuery | kKey | kColumn | kScores | kStatistics); }

} // namespace

bool Node::equals(double number) const {
  if (kind != Kind::Constant) return false;
  if (auto real = dyn_cast<FloatAttr>(attribute)) return real.getValueAsDouble() == number;
  const APInt whole = cast<IntegerAttr>(attribute).getValue();
  return static_cast<double>(whole.getBitWidth() == 1 ? whole.getSExtValue() & 1
                                                      : whole.getSExtValue()) == number;
}

Operation* createScalarOp(Builder& b, const Node& node, ValueRange operands) {
  OperationState state(b.getLoc(), attn::nameOf(node.op), operands, node.type);
  if (node.attribute) state.addAttribute("predicate", node.attribute);
  return b.OpBuilder::create(state);
}

Expr Pool::intern(Node node) {
  auto bits = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  std::vector<uintptr_t> key{static_cast<uintptr_t>(node.kind),
                             static_cast<uintptr_t>(node.op),
                             node.kind == Node::Kind::Index ? node.uses : 0,
                             bits(node.type.getAsOpaquePointer()),
                             bits(node.attribute.getAsOpaquePointer()),
                             bits(node.value.getAsOpaquePointer()),
                             bits(node.pass)};
  for (const Expr operand : node.operands) key.push_back(operand->id);
  Expr& known = known_[key];
  if (known != nullptr) return known;

  switch (node.kind) {
  case Node::Kind::Index: break;
  case Node::Kind::Product: node.uses = kScores; break;
  case Node::Kind::Statistic: node.uses = kStatistics; break;
  case Node::Kind::Element:
  case Node::Kind::Lookup:
  case Node::Kind::Output: node.uses = kTensors; break;
  default: node.uses = 0;
  }
  node.depth = node.pass == nullptr
                   ? 1
                   : 1 + std::max(node.pass->score->depth,
                                  node.pass->weight != nullptr ? node.pass->weight->depth : 0);
  for (const Expr operand : node.operands) {
    node.uses |= operand->uses;
    node.depth = std::max(node.depth, operand->depth + 1);
  }
  if (node.depth > kMaxDepth || nodes_.size() >= kMaxNodes)
    throw Refusal{location_, "the graph is too large: one element may take 50,000 operations, and "
                             "512 in a row"};
  node.id = nodes_.size();
  return known = &nodes_.emplace_back(std::move(node));
}

Expr Pool::constant(Attribute value) {
  return intern({.type = cast<TypedAttr>(value).getType(), .attribute = value});
}

Expr Pool::index(Use which) {
  return intern({.kind = Node::Kind::Index, .type = b_.getI32Type(), .uses = which});
}

Expr Pool::make(Node node) {
  const Expr simpler = node.kind == Node::Kind::Scalar ? simplify(node) : nullptr;
  return simpler != nullptr ? simpler : intern(std::move(node));
}

Expr Pool::scalar(Op op, ArrayRef<Expr> operands, Type type, Attribute predicate) {
  return make(
      {Node::Kind::Scalar, type ? type : operands.back()->type, Exprs(operands), op, predicate});
}

Expr Pool::compare(arith::CmpIPredicate predicate, Expr a, Expr b) {
  return scalar(Op::CmpI, {a, b}, b_.getI1Type(),
                arith::CmpIPredicateAttr::get(b_.getContext(), predicate));
}

Expr Pool::compare(arith::CmpFPredicate predicate, Expr a, Expr b) {
  return scalar(Op::CmpF, {a, b}, b_.getI1Type(),
                arith::CmpFPredicateAttr::get(b_.getContext(), predicate));
}

// Negations move inwards, so that a mask is a conjunction wherever it can be.
Expr Pool::negate(Expr condition) {
  return rewrite(
      condition,
      [&](Expr e) -> Expr {
        if (e->is(Op::AndI) || e->is(Op::OrI)) return nullptr;
        if (isConstant(e)) return boolean(e->equals(0));
        if (e->is(Op::XOrI) && e->operands[1]->equals(1)) return e->operands[0];
        if (!e->is(Op::CmpI))
          return intern({Node::Kind::Scalar, e->type, {e, boolean(true)}, Op::XOrI});
        const auto predicate =
            static_cast<arith::CmpIPredicate>(cast<IntegerAttr>(e->attribute).getInt());
        return compare(arith::invertPredicate(predicate), e->operands[0], e->operands[1]);
      },
      [&](Expr e) { return scalar(e->is(Op::AndI) ? Op::OrI : Op::AndI, e->operands); });
}

const RowPass* Pool::pass(const RowPass& pass) {
  auto fields = [](const RowPass& p) {
    return std::tuple(p.reduction, p.domain, attn::MatmulOp(p.product).getOperation(), p.score,
                      p.rank, p.weight, p.values);
  };
  for (const RowPass& earlier : passes_)
    if (fields(earlier) == fields(pass)) return &earlier;
  return &passes_.emplace_back(pass);
}

Expr Pool::foldConstants(const Node& node) {
  Block scratch;
  b_.setInsertionPointToEnd(&scratch);
  Values operands, folded;
  for (const Expr operand : node.operands)
    operands.push_back(arith::ConstantOp::create(b_, cast<TypedAttr>(operand->attribute)));
  Attribute value;
  const bool known = succeeded(b_.tryFold(createScalarOp(b_, node, operands), folded)) &&
                     !folded.empty() && matchPattern(folded.front(), m_Constant(&value)) &&
                     isa<IntegerAttr, FloatAttr>(value);
  b_.clearInsertionPoint();
  return known ? constant(value) : nullptr;
}

Expr Pool::simplifyLogic(const Node& node) {
  const Expr a = node.operands.front(), z = node.operands.back();
  if (node.op == Op::Select) {
    const Expr yes = node.operands[1];
    if (isConstant(a) || yes == z) return a->equals(0) ? z : yes;
    if (node.type.isInteger(1) && isConstant(yes) && isConstant(z))
      return z->equals(0) ? a : negate(a);
    return nullptr;
  }
  if (node.op == Op::NanIf) return !isConstant(a) ? nullptr : a->equals(0) ? z : real(NAN);
  if (!a->type.isInteger(1)) return nullptr;
  if (node.op == Op::ExtUI || node.op == Op::UIToFP)
    return scalar(Op::Select,
                  {a, constant(b_.getOneAttr(node.type)), constant(b_.getZeroAttr(node.type))});
  if (!isConstant(z)) return nullptr;
  if (node.op == Op::AndI) return z->equals(1) ? a : z;
  if (node.op == Op::OrI) return z->equals(1) ? z : a;
  if (node.op == Op::XOrI) return z->equals(1) ? negate(a) : a;
  return nullptr;
}

// A score is a rounded quantity already, so its uniform factors may be gathered into one.
Expr Pool::simplifyArithmetic(const Node& node) {
  const Expr a = node.operands.front(), z = node.operands.back();
  if (llvm::is_contained({Op::AddI, Op::SubI, Op::AddF, Op::SubF}, node.op) && z->equals(0))
    return a;
  if (llvm::is_contained({Op::MulI, Op::FloorDivSI, Op::DivUI, Op::MulF, Op::DivF}, node.op) &&
      z->equals(1))
    return a;
  if (node.op == Op::MulF && isUniform(a) && z->usesAny(kScores)) return scalar(Op::MulF, {z, a});
  if (!a->usesAny(kScores) || !isUniform(z)) return nullptr;
  if (node.op == Op::DivF) return scalar(Op::MulF, {a, scalar(Op::DivF, {real(1), z})});
  if (node.op == Op::MulF && a->is(Op::MulF) && isUniform(a->operands[1]))
    return scalar(Op::MulF, {a->operands[0], scalar(Op::MulF, {a->operands[1], z})});
  return nullptr;
}

// Only integers have intervals. Up to 2^24, converting one changes no comparison with a constant.
Expr Pool::compareAsIntegers(const Node& node) {
  using Real = arith::CmpFPredicate;
  using Whole = arith::CmpIPredicate;
  const bool swapped = isConstant(node.operands[0]);
  const Expr side = node.operands[swapped ? 1 : 0], bound = node.operands[swapped ? 0 : 1];
  const Expr converted = side->is(Op::AbsF) ? side->operands[0] : side;
  const auto how = static_cast<Real>(cast<IntegerAttr>(node.attribute).getInt());
  const bool less = how == Real::OLT || how == Real::OLE,
             strict = how == Real::OLT || how == Real::OGT;
  if (!isConstant(bound) || !converted->is(Op::SIToFP) || (!less && !strict && how != Real::OGE))
    return nullptr;
  const double limit = cast<FloatAttr>(bound->attribute).getValueAsDouble();
  const Expr x = converted->operands[0];
  if (!(std::abs(limit) < 0x1p24) || x->type.isInteger(1)) return nullptr;
  // The side is under the threshold, or else it has reached it.
  const bool under = less != swapped;
  const auto threshold =
      static_cast<int64_t>(under == strict ? std::ceil(limit) : std::floor(limit) + 1);
  auto number = [&](int64_t value) { return constant(b_.getIntegerAttr(x->type, value)); };
  Expr below = compare(Whole::slt, x, number(threshold));
  if (side != converted)
    below = scalar(Op::AndI, {below, compare(Whole::sgt, x, number(-threshold))});
  return under ? below : negate(below);
}

Expr Pool::simplify(const Node& node) {
  const auto variables = llvm::count_if(node.operands, std::not_fn(isConstant));
  if (variables == 0)
    if (const Expr folded = foldConstants(node)) return folded;
  const bool commutes = llvm::is_contained(
      {Op::AddI, Op::MulI, Op::AndI, Op::OrI, Op::XOrI, Op::AddF, Op::MulF}, node.op);
  if (commutes && variables == 1 && isConstant(node.operands[0]))
    return scalar(node.op, {node.operands[1], node.operands[0]});

  // Arithmetic on a mask of ones and zeros turns back into the condition that made it.
  if (const Expr* choice = llvm::find_if(node.operands, isSwitch);
      variables == 1 && choice != node.operands.end() && node.op != Op::Select) {
    auto side = [&](int which) {
      Node copy = node;
      copy.operands[choice - node.operands.begin()] = (*choice)->operands[which];
      return make(copy);
    };
    return scalar(Op::Select, {(*choice)->operands[0], side(1), side(2)});
  }
  if (node.op == Op::CmpF) return compareAsIntegers(node);
  const Expr simpler = simplifyLogic(node);
  return simpler != nullptr ? simpler : simplifyArithmetic(node);
}

Expr Pool::rewrite(Expr root, Rule before, Rule after) {
  DenseMap<Expr, Expr> done;
  auto visit = [&](auto& self, Expr e) -> Expr {
    if (const Expr known = done.lookup(e)) return known;
    Expr result = before(e);
    if (result == nullptr) {
      Node node = *e;
      for (Expr& operand : node.operands) operand = self(self, operand);
      result = after ? after(&node) : nullptr;
      if (result == nullptr) result = node.operands == e->operands ? e : make(std::move(node));
    }
    return done[e] = result;
  };
  return visit(visit, root);
}

Expr Pool::replace(Expr root, Expr old, Expr fresh) {
  return rewrite(root, [&](Expr e) { return e == old ? fresh : e->id < old->id ? e : nullptr; });
}

SmallVector<Expr> nodesOf(Expr root) {
  llvm::SetVector<Expr> found;
  found.insert(root);
  for (size_t n = 0; n < found.size(); ++n) found.insert_range(found[n]->operands);
  SmallVector<Expr> nodes(found.begin(), found.end());
  llvm::sort(nodes, [](Expr a, Expr b) { return a->id < b->id; });
  return nodes;
}

bool contains(Expr root, Expr part) { return llvm::is_contained(nodesOf(root), part); }

} // namespace attnc::fusion
