#include "compiler/analysis/FiniteMasks.h"

#include "compiler/Signature.h"
#include "compiler/analysis/Intervals.h"
#include "compiler/support/Places.h"
#include "dialect/attn/ScalarOps.h"

#include <llvm/ADT/SetVector.h>
#include <mlir/IR/Matchers.h>

using namespace mlir;

namespace attnc {
namespace {

constexpr float kFill = -1e4, kLeastFill = -1e38;

bool isAtMost(Value value, float limit) {
  APFloat constant(0.0F);
  return matchPattern(value, m_ConstantFloat(&constant)) && constant.convertToFloat() <= limit;
}

/// What is subtracted, such as the LSE, is no mask.
bool mayHoldFill(Value score) {
  llvm::SetVector<Value> terms;
  terms.insert(score);
  for (size_t n = 0; n < terms.size(); ++n) {
    Operation* op = terms[n].getDefiningOp();
    auto lookup = dyn_cast_if_present<attn::LookupOp>(op);
    if (isAtMost(terms[n], kFill) || (lookup && readsFloatMask(lookup))) return true;
    if (isa_and_present<arith::SelectOp>(op) &&
        llvm::any_of(op->getOperands().drop_front(), mayBeFill))
      return true;
    if (isa_and_present<arith::SubFOp>(op))
      terms.insert(op->getOperand(0));
    else if (isa_and_present<arith::AddFOp, arith::MulFOp, arith::SelectOp, arith::MaximumFOp,
                             attn::NanIfOp, attn::DetachOp, attn::RoundF16Op, attn::RoundBf16Op>(
                 op))
      terms.insert_range(op->getOperands().take_back(2));
  }
  return false;
}

/// The exponent of a factor of `value`.
Value exponentIn(Value value, int depth = 0) {
  constexpr int kMostFactors = 8;
  Operation* op = value.getDefiningOp();
  if (isa_and_present<math::ExpOp>(op)) return op->getOperand(0);
  if (op == nullptr || depth == kMostFactors) return {};
  if (auto choice = dyn_cast<arith::SelectOp>(op);
      choice && matchPattern(choice.getTrueValue(), m_AnyZeroFloat()))
    return exponentIn(choice.getFalseValue(), depth + 1);
  if (!isa<arith::MulFOp>(op)) return {};
  const Value left = exponentIn(op->getOperand(0), depth + 1);
  return left ? left : exponentIn(op->getOperand(1), depth + 1);
}

/// Whether each row has a key at which the mask holds, and `spares` of the score region: its first,
/// or its own.
bool sparesAKey(attn::AttentionOp op, Value condition, bool spares) {
  const bool isSquare =
      op.getQuery().getType().getDim(attn::kRow) == op.getKey().getType().getDim(attn::kRow);
  for (const bool diagonal : {false, true}) {
    Region scratch;
    Builder b(op.getLoc(), op.getContext());
    Block* block = b.enter(scratch, {"b", "h", "i"});
    Values at(block->getArguments());
    at.push_back(diagonal ? at[attn::kRow] : b.i32(0));
    IRMapping mapping;
    mapping.map(op.getScore().getArguments().take_back(4), at);
    mapping.map(op.getMask().getArguments(), at);
    auto folded = [&](Value root, Region& region) -> Value {
      for (Operation& inner : region.front().without_terminator()) {
        if (!dependsOn(root, inner.getResults())) continue;
        if (!attn::scalarKindOf(&inner) ||
            dependsOn(inner.getResult(0), op.getScore().getArgument(0)))
          return b.boolean(false);
        Operation* copy = b.clone(inner, mapping);
        if (Values same; succeeded(b.tryFold(copy, same)) && !same.empty())
          mapping.map(inner.getResult(0), same[0]);
      }
      return root == condition && !spares ? b.negate(mapping.lookupOrDefault(root))
                                          : mapping.lookupOrDefault(root);
    };
    const Value holds =
        b.both(folded(condition, op.getScore()), folded(yielded(op.getMask()), op.getMask()));
    attn::YieldOp::create(b, holds);
    Region bounds;
    b.enter(bounds);
    Intervals intervals(b, *block);
    for (const Value index : block->getArguments())
      intervals.setRange(index, {b.i32(0), b.i32(kMaxSize), kMaxSize});
    if ((isSquare || !diagonal) && matchPattern(intervals.of(holds).low, m_One())) return true;
  }
  return false;
}

/// Whether a number that only a launch knows is added to a score or takes its place: as it is, or
/// times others like it and a choice. A factor on the product or on a distance is no such number.
bool addsUnknown(Region& score) {
  const Value product = score.getArgument(0);
  llvm::SetVector<Value> terms;
  terms.insert(yielded(score));
  auto isDistance = [&](Value x) {
    return !x.getDefiningOp<arith::SelectOp>() && !dependsOn(x, product) &&
           dependsOn(x, score.getArguments().take_back(2));
  };
  for (size_t n = 0; n < terms.size(); ++n) {
    Value term = terms[n];
    Operation* op = term.getDefiningOp();
    if (term == product || matchPattern(term, m_Constant())) continue;
    if (term.getParentRegion() != &score || isa<attn::LookupOp>(op)) return true;
    if (isa<arith::MulFOp, arith::DivFOp>(op)) {
      const bool scales = dependsOn(term, product);
      for (const Value factor : op->getOperands())
        if (scales ? dependsOn(factor, product) : llvm::none_of(op->getOperands(), isDistance))
          terms.insert(factor);
    } else if (isa<arith::AddFOp, arith::SubFOp, arith::NegFOp, arith::SelectOp, attn::RoundF16Op,
                   attn::RoundBf16Op>(op)) {
      terms.insert_range(op->getOperands().take_back(2));
    }
  }
  return false;
}

} // namespace

bool mayHideByBias(Region& score) {
  constexpr float kLarge = 1e4;
  if (addsUnknown(score)) return true;
  llvm::SetVector<Value> terms;
  terms.insert(yielded(score));
  for (size_t n = 0; n < terms.size(); ++n) {
    if (APFloat constant(0.0F); matchPattern(terms[n], m_ConstantFloat(&constant)) &&
                                constant.isFinite() &&
                                std::abs(constant.convertToFloat()) >= kLarge)
      return true;
    Operation* op = terms[n].getDefiningOp();
    if (isa_and_present<attn::LookupOp>(op) &&
        dependsOn(terms[n], score.getArguments().take_back(2)))
      return true;
    if (isa_and_present<arith::AddFOp, arith::SubFOp, arith::MulFOp, arith::DivFOp, arith::NegFOp,
                        arith::SelectOp, arith::MaxNumFOp, arith::MaximumFOp, arith::MinNumFOp,
                        arith::MinimumFOp, attn::NanIfOp, attn::DetachOp, attn::RoundF16Op,
                        attn::RoundBf16Op>(op))
      terms.insert_range(op->getOperands().take_back(2));
  }
  return false;
}

bool readsFloatMask(attn::LookupOp lookup) {
  const ValueRange at = lookup->getBlock()->getArguments().take_back(4);
  const Values indices = lookup.getIndices();
  // In a pass over the queries, the keys are the rows.
  return isa<FloatType>(lookup.getType()) && isa<BlockArgument>(lookup.getTable()) &&
         llvm::is_contained(at.take_back(2), indices.back()) &&
         !dependsOn(lookup, at[attn::kHead]) &&
         (indices.back() == at.back() ||
          cast<attn::AttentionOp>(lookup->getParentOp()).getGradient());
}

bool mayBeFill(Value value) {
  const auto input = dyn_cast<BlockArgument>(value);
  return isAtMost(value, kFill) || (input && isa<attn::GraphOp>(input.getOwner()->getParentOp()) &&
                                    !isPromisedPositive(value));
}

Value maskedExponentOf(attn::AttentionOp op) {
  const Value score = yielded(op.getScore());
  const Value exponent = op.getReduction() == attn::Reduction::Softmax ? score
                         : op.getGradient()                            ? exponentIn(score)
                                                                       : Value();
  return exponent && dependsOn(exponent, op.getScore().getArguments().take_back(2)) &&
                 mayHoldFill(exponent)
             ? exponent
             : Value();
}

bool hardenMask(attn::AttentionOp op) {
  if (op.getReduction() != attn::Reduction::Softmax) return false;
  Region& region = op.getScore();
  Value fill = yielded(region), rest;
  if (auto sum = fill.getDefiningOp<arith::AddFOp>()) {
    const bool isLeft = !dependsOn(sum.getLhs(), region.getArgument(0));
    fill = sum->getOperand(isLeft ? 0 : 1), rest = sum->getOperand(isLeft ? 1 : 0);
  }
  auto choice = fill.getDefiningOp<arith::SelectOp>();
  if (!choice) return false;
  const bool spares = isAtMost(choice.getFalseValue(), kLeastFill);
  const Value spared = spares ? choice.getTrueValue() : choice.getFalseValue();
  if ((!spares && !isAtMost(choice.getTrueValue(), kLeastFill)) ||
      (rest && !matchPattern(spared, m_AnyZeroFloat())))
    return false;
  if (!rest) rest = spared;
  if (dependsOn(rest, region.getArguments().drop_front()) || mayHoldFill(rest) ||
      !sparesAKey(op, choice.getCondition(), spares))
    return false;

  Operation* end = op.getMask().front().getTerminator();
  Builder b(named("", op.getLoc()), end);
  IRMapping mapping;
  mapping.map(region.getArguments().take_back(4), op.getMask().getArguments());
  const Value condition = b.cloneSlice(choice.getCondition(), region.front(), mapping);
  end->setOperand(0, b.both(spares ? condition : b.negate(condition), end->getOperand(0)));
  region.front().getTerminator()->setOperand(0, rest);
  return true;
}

} // namespace attnc
