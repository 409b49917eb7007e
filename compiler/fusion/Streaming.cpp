#include "compiler/fusion/Streaming.h"

#include <llvm/ADT/SetVector.h>

#include <cfloat>

using namespace mlir;

namespace attnc::fusion {
namespace {

using attn::Reduction;

constexpr int kMaxSplits = 4; // levels of sums of attentions
constexpr const char* kNeedsScores = "this must work on scores, which come from `attn.matmul %q, "
                                     "%k transpose_b`; compute anything else beforehand";

llvm::SmallSetVector<Expr, 2> productsIn(ArrayRef<Expr> roots) {
  llvm::SmallSetVector<Expr, 2> products;
  for (const Expr root : roots)
    for (const Expr node : root != nullptr ? nodesOf(root) : SmallVector<Expr>())
      if (node->kind == Node::Kind::Product) products.insert(node);
  return products;
}

/// The product that a tensor of scores comes from, even if its value no longer depends on it.
attn::MatmulOp productBehind(Value tensor) {
  const ArrayRef<attn::Dim> shape = cast<attn::TensorType>(tensor.getType()).getShape();
  llvm::SetVector<Value> tensors;
  tensors.insert(tensor);
  for (size_t n = 0; n < tensors.size(); ++n) {
    Operation* op = tensors[n].getDefiningOp();
    const auto type = dyn_cast<attn::TensorType>(tensors[n].getType());
    if (op == nullptr || !type || type.getShape() != shape) continue;
    auto product = dyn_cast<attn::MatmulOp>(op);
    if (!product)
      tensors.insert_range(op->getOperands());
    else if (product.getTransposeB())
      return product;
  }
  return {};
}

bool isIndicator(Factor factor) {
  const Expr e = factor.value;
  return !factor.inverted && e->is(Op::Select) && !e->usesAny(kScores) &&
         ((e->operands[1]->equals(1) && e->operands[2]->equals(0)) ||
          (e->operands[1]->equals(0) && e->operands[2]->equals(1)));
}

} // namespace

Exprs plainIndices(Pool& pool, attn::TensorType type, Use last) {
  const std::array axes{kBatch, kHead, kQuery, last};
  Exprs indices;
  for (auto [dim, axis] : llvm::zip(type.getShape(), axes))
    indices.push_back(dim.isOne() && axis != kKey ? pool.integer(0) : pool.index(axis));
  return indices;
}

Type operandTypeOf(attn::MatmulOp product) {
  const Type f32 = Float32Type::get(product.getContext());
  if (product->getParentOfType<attn::GraphOp>().getProducts()) return f32;
  llvm::SetVector<Value> tensors(product->operand_begin(), product->operand_end());
  for (size_t n = 0; n < tensors.size(); ++n) {
    const auto type = dyn_cast<attn::TensorType>(tensors[n].getType());
    if (type && attn::isHalf(type.getElementType())) return type.getElementType();
    if (Operation* op = tensors[n].getDefiningOp())
      op->walk([&](Operation* inner) { tensors.insert_range(inner->getOperands()); });
  }
  return f32;
}

// A later shift may be made of an earlier one, so it goes first.
Expr dropShifts(Pool& pool, Expr e, Shifts shifts) {
  llvm::sort(shifts, [](auto a, auto b) {
    return std::pair(a.first->id, a.second->id) > std::pair(b.first->id, b.second->id);
  });
  for (const auto& [shift, standIn] : shifts)
    if (!contains(standIn, shift) && isInvariant(e, shift)) e = pool.replace(e, shift, standIn);
  return e;
}

RowPass Streaming::passOver(Reduction reduction, Expr score, Expr weight) {
  if (domain_.getRank() != 4)
    throw Refusal{location_, "a reduction needs a [batch, heads, rows, columns] tensor"};
  const auto products = productsIn({score, weight});
  if (products.size() > 1)
    throw Refusal{location_, "one row of scores comes from two products of queries and keys; "
                             "if they are only added, concatenate the queries, and the keys; "
                             "else compute one beforehand, and pass it in as a bias"};
  if (products.empty()) {
    if (attn::MatmulOp product = productBehind(tensor_))
      return {reduction, product.getType(), product, score};
    if (!domain_.getDim(attn::kColumn).isStatic() || weight != nullptr)
      throw Refusal{location_, kNeedsScores};
    return {reduction, domain_, {}, pool_.replace(score, pool_.index(kKey), pool_.index(kColumn))};
  }
  auto product = products.front()->value.getDefiningOp<attn::MatmulOp>();
  if (!product)
    throw Refusal{location_, "scores that are added up over heads can only go to an attn.top_k"};
  if (product.getType().getShape() != domain_.getShape() ||
      products.front()->operands != plainIndices(pool_, domain_, kKey))
    throw Refusal{location_, "it moves scores between rows, keys or heads, which needs the whole "
                             "score matrix in memory"};
  return {reduction, product.getType(), product, score};
}

Expr Streaming::statistic(const RowPass& pass) {
  Exprs row = plainIndices(pool_, domain_, kKey);
  row.pop_back();
  return pool_.make({.kind = Node::Kind::Statistic,
                     .type = pool_.real(0)->type,
                     .operands = row,
                     .pass = pool_.pass(pass)});
}

Expr Streaming::output(RowPass pass, Expr weight, Value values, attn::TensorType type) {
  pass.weight = weight;
  pass.values = values;
  pass.output = type;
  return pool_.make({.kind = Node::Kind::Output,
                     .type = weight->type,
                     .operands = plainIndices(pool_, type, kColumn),
                     .pass = pool_.pass(pass)});
}

Streaming::Form Streaming::formOf(Expr e) {
  Form form{.visible = pool_.boolean(true)};
  Factors varying;
  for (const Factor factor : factorsOf(pool_, e))
    (isRowLevel(factor.value) && factor.value->usesAny(kStatistics) ? form.row : varying)
        .push_back(factor);
  auto isExponential = [](Factor f) {
    return !f.inverted && f.value->is(Op::Exp) && f.value->usesAny(kScores);
  };
  const Factor* chosen = llvm::find_if(
      varying, [&](Factor f) { return isExponential(f) && f.value->usesAny(kStatistics); });
  if (chosen == varying.end()) chosen = llvm::find_if(varying, isExponential);
  if (chosen == varying.end()) {
    form.weight = varying;
    return form;
  }
  Shifted exponent = splitShift(pool_, chosen->value->operands[0]);
  form.score = exponent.rest;
  form.shift = std::move(exponent.shift);
  varying.erase(chosen);
  for (const Factor factor : varying) {
    const ArrayRef<Expr> x = factor.value->operands;
    if (isRowLevel(factor.value))
      form.row.push_back(factor);
    else if (!isIndicator(factor))
      form.weight.push_back(factor);
    else
      form.visible =
          pool_.scalar(Op::AndI, {x[1]->equals(1) ? x[0] : pool_.negate(x[0]), form.visible});
  }
  return form;
}

/// R exp(LSE + r). In place of r's terms, the LSE itself would keep the exponent near zero.
Expr Streaming::rowFactor(const Form& form, Expr lse) {
  Expr standIn = pool_.scalar(Op::MaxNumF, {lse, pool_.real(-FLT_MAX)});
  for (const auto [term, subtracted] : form.shift)
    shifts_.emplace_back(term, subtracted ? std::exchange(standIn, pool_.real(0)) : pool_.real(0));
  Factors factors;
  for (const auto [value, inverted] : form.row)
    for (const Factor part : factorsOf(pool_, value))
      factors.push_back({part.value, part.inverted != inverted});
  factors.push_back({pool_.scalar(Op::Exp, addShift(pool_, lse, form.shift))});
  return productOf(pool_, factors);
}

Expr Streaming::sum(Expr e) {
  const Form form = formOf(e);
  if (form.score == nullptr || !form.weight.empty()) {
    if (form.score != nullptr || !e->usesAny(kScores))
      return statistic(passOver(Reduction::Sum, e));
    const Expr total = statistic(passOver(Reduction::Sum, productOf(pool_, form.weight)));
    return pool_.scalar(Op::MulF, {total, productOf(pool_, form.row)});
  }
  const Expr score = pool_.scalar(Op::Select, {form.visible, form.score, pool_.real(-INFINITY)});
  return rowFactor(form, statistic(passOver(Reduction::Softmax, score)));
}

Expr Streaming::max(Expr e, bool ignoresNan) {
  Shifted x = e->usesAny(kScores) ? splitShift(pool_, e) : Shifted{e, {}};
  if (ignoresNan) x.rest = pool_.scalar(Op::MaxNumF, {x.rest, pool_.real(-INFINITY)});
  return addShift(pool_, statistic(passOver(Reduction::Max, x.rest)), x.shift);
}

Expr Streaming::kthLargest(Expr e, Expr rank) {
  RowPass pass = selection(e);
  pass.rank = rank;
  return statistic(pass);
}

RowPass Streaming::selection(Expr e) {
  const RowPass pass = passOver(Reduction::Max, e);
  if (!pass.product) throw Refusal{location_, kNeedsScores};
  return pass;
}

Expr Streaming::logSumExp(Expr e) {
  if (e->usesAny(kScores)) {
    const Shifted x = splitShift(pool_, e);
    return addShift(pool_, statistic(passOver(Reduction::Softmax, x.rest)), x.shift);
  }
  // Scores that ignore their products still take one pass, and need no maximum's gradient.
  if (productBehind(tensor_)) return statistic(passOver(Reduction::Softmax, e));
  const Expr largest = pool_.scalar(Op::MaxNumF, {max(e), pool_.real(-FLT_MAX)});
  const Expr total = sum(pool_.scalar(Op::Exp, pool_.scalar(Op::SubF, {e, largest})));
  return pool_.scalar(Op::AddF, {pool_.scalar(Op::Log, total), largest});
}

// The floor makes a row with no visible score all zeros.
Expr Streaming::softmax(Expr e) {
  if (e->usesAny(kScores)) e = splitShift(pool_, e).rest;
  const Expr lse = pool_.scalar(Op::MaxNumF, {logSumExp(e), pool_.real(-FLT_MAX)});
  return pool_.scalar(Op::Exp, pool_.scalar(Op::SubF, {e, lse}));
}

Expr Streaming::times(Expr weights, Value values, attn::TensorType type, int depth) {
  // (P1 - c P2) V is P1 V - c P2 V.
  Factors others = factorsOf(pool_, weights);
  auto usesScores = [](Factor factor) { return factor.value->usesAny(kScores); };
  if (depth < kMaxSplits && llvm::count_if(others, usesScores) == 1) {
    Factor* place = llvm::find_if(others, usesScores);
    const Expr total = place->value;
    if (!place->inverted && (total->is(Op::AddF) || total->is(Op::SubF)) &&
        llvm::all_of(total->operands, [](Expr term) { return term->usesAny(kScores); }) &&
        (total->usesAny(kStatistics) || productsIn(total).size() > 1)) {
      const Exprs terms = llvm::map_to_vector<4>(total->operands, [&](Expr term) {
        place->value = term;
        return times(productOf(pool_, others), values, type, depth + 1);
      });
      return pool_.scalar(total->op, terms);
    }
  }

  // Weights are rounded for the matmul, and in f16 they may be in range only as they are written.
  // So there, no factor moves out of them but that of a softmax.
  auto isF16 = [](const RowPass& own) { return own.product && operandTypeOf(own.product).isF16(); };
  auto asWritten = [&] {
    return output(passOver(Reduction::Sum, weights, pool_.real(1)), pool_.real(1), values, type);
  };
  Form form = formOf(weights);
  Expr weight = productOf(pool_, form.weight), factor = nullptr, empty = nullptr;
  RowPass pass;
  if (form.score == nullptr) {
    pass = passOver(Reduction::Sum, weight, pool_.real(1));
    if (!form.row.empty() && isF16(pass)) return asWritten();
    factor = productOf(pool_, form.row);
    weight = pool_.real(1);
    empty = pool_.boolean(false);
  } else {
    // Keys that are dropped after the softmax still count in its sum; before it, they are hidden.
    Expr lse = statistic(passOver(Reduction::Softmax, form.score));
    const bool isNormalized =
        contains(addShift(pool_, productOf(pool_, form.row), form.shift), lse);
    if (isNormalized)
      weight = pool_.scalar(Op::Select, {form.visible, weight, pool_.real(0)});
    else
      form.score = pool_.scalar(Op::Select, {form.visible, form.score, pool_.real(-INFINITY)});
    pass = passOver(Reduction::Softmax, form.score, weight);
    lse = statistic(pass);
    // Where the row has a key, the floor under its LSE does nothing.
    const Expr floored = pool_.scalar(Op::MaxNumF, {lse, pool_.real(-FLT_MAX)});
    for (Factor& term : form.shift) term.value = term.value == floored ? lse : term.value;
    factor = rowFactor(form, lse);
    factor = dropShifts(pool_, factor, shifts_);
    auto isForeign = [&](Expr x) { return x->kind == Node::Kind::Statistic && x != lse; };
    if (!weight->equals(1) && isF16(pass) &&
        (!isNormalized || llvm::any_of(nodesOf(factor), isForeign)))
      return asWritten();
    empty = factor->usesAny(kStatistics)
                ? pool_.compare(arith::CmpFPredicate::OEQ, lse, pool_.real(-INFINITY))
                : pool_.boolean(false);
  }
  return pool_.scalar(Op::MulF, {output(pass, weight, values, type),
                                 pool_.scalar(Op::Select, {empty, pool_.real(0), factor})});
}

} // namespace attnc::fusion
