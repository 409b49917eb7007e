#include "compiler/analysis/FusedPasses.h"

#include "compiler/analysis/Likeness.h"
#include "compiler/support/PackedRows.h"
#include "compiler/support/Places.h"

#include <mlir/IR/Matchers.h>

using namespace mlir;

namespace attnc {
namespace {

/// Each result is stored whole, or both go through scatters that are alike.
bool haveSameRows(attn::AttentionOp first, attn::AttentionOp second) {
  auto one = raggedUsers(first), other = raggedUsers(second);
  return one.size() == other.size() && one.size() <= 1 &&
         (one.empty() || areAlike(one[0].getBodyRegion(), other[0].getBodyRegion()));
}

bool isDv(attn::AttentionOp leader, attn::AttentionOp op) {
  return op.getQuery() == leader.getQuery() && op.getKey() == leader.getKey() &&
         op.getDp().empty() && op.getValue() == leader.getDp()[1] &&
         areAlike(leader.getMask(), op.getMask()) && haveSameRows(leader, op);
}

/// Whether all that `of` sees is seen by `by`, which has rows and keys swapped. An op with ragged
/// rows has them hidden past its length, and leaves that term out of its mask.
bool seesNoMore(attn::AttentionOp of, attn::AttentionOp by) {
  const ValueRange own = of.getMask().getArguments(), other = by.getMask().getArguments();
  Likeness alike;
  for (auto [n, twin] : llvm::enumerate(std::array{0, 1, 3, 2})) alike.equate(other[n], own[twin]);
  auto isLimit = [&](Value term) {
    auto less = term.getDefiningOp<arith::CmpIOp>();
    return less && less.getPredicate() == arith::CmpIPredicate::slt &&
           less.getLhs() == other[attn::kColumn] &&
           llvm::any_of(raggedUsers(of), [&](attn::ScatterOp scatter) {
             alike.equate(other[attn::kBatch], scatter.getBody()->getArgument(attn::kBatch));
             return alike(less.getRhs(), attn::placeOf(scatter).getLength());
           });
  };
  const Values terms = termsOf(of.getMask()), wanted = termsOf(by.getMask());
  return (raggedUsers(of).empty() || llvm::any_of(wanted, isLimit)) &&
         llvm::all_of(wanted, [&](Value term) {
           return matchPattern(term, m_One()) || isLimit(term) ||
                  llvm::any_of(terms, [&](Value x) { return alike(term, x); });
         });
}

/// Whether its sums can lie as its result is stored, and be finished there.
bool hasPlainRows(attn::AttentionOp op) {
  Region& epilogue = op.getEpilogue();
  return llvm::none_of(op.getOperands(), isGathered) && fillsOneBuffer(op) &&
         (llvm::none_of(op->getUsers(), llvm::IsaPred<attn::ScatterOp>) ||
          (isLinear(op) &&
           !dependsOn(yielded(epilogue), epilogue.getArguments().take_back(4).drop_back())));
}

bool isTerms(attn::AttentionOp leader, attn::AttentionOp op) {
  return op.getQuery() == leader.getQuery() && op.getKey() == leader.getKey() &&
         llvm::equal(op.getDp(), leader.getDp()) && !op.getValue() && !op.getStatistic() &&
         (op->use_empty() || op->hasOneUse()) && raggedUsers(leader).empty() &&
         areAlike(leader.getMask(), op.getMask());
}

bool isDq(attn::AttentionOp leader, attn::AttentionOp op) {
  return op.getQuery() == leader.getKey() && op.getKey() == leader.getQuery() &&
         llvm::equal(op.getDp(), llvm::reverse(leader.getDp())) && op.getValue() &&
         typeOf(op.getOut()).getShape() == op.getQuery().getType().getShape() &&
         op.getQuery().getType().getDim(attn::kHead).factor ==
             leader.getSummedHeads() * leader.getQuery().getType().getDim(attn::kHead).factor &&
         hasPlainRows(op) && seesNoMore(leader, op) && seesNoMore(op, leader) &&
         areAlike(leader.getScore(), op.getScore(), true);
}

attn::AttentionOp maximumBeside(attn::AttentionOp softmax) {
  if (softmax.getReduction() != attn::Reduction::Softmax ||
      (llvm::any_of(softmax.getOperands(), isView) && !isChosen(softmax.getKey())) ||
      !raggedUsers(softmax).empty() ||
      attn::isByte(softmax.getQuery().getType().getElementType()) ||
      softmax->getParentOfType<attn::GraphOp>().getBatchInvariant())
    return {};
  for (Operation* later = softmax->getNextNode(); later != nullptr; later = later->getNextNode())
    if (auto op = dyn_cast<attn::AttentionOp>(later);
        op && op.getReduction() == attn::Reduction::Max && !op.getScheduleAttr() &&
        op.getQuery() == softmax.getQuery() && op.getKey() == softmax.getKey() &&
        llvm::none_of(op->getUsers(), llvm::IsaPred<attn::ScatterOp>) &&
        areAlike(softmax.getScore(), op.getScore()) && areAlike(softmax.getMask(), op.getMask()))
      return op;
  return {};
}

/// Whether the ops can all run where the last of them stands. A scatter goes along with its op.
bool canMeet(const FusedPasses& fused) {
  Operation* last = fused.last();
  auto comesLater = [&](Operation* user) {
    return last->isBeforeInBlock(last->getBlock()->findAncestorOpInBlock(*user));
  };
  return llvm::all_of(fused.members(), [&](Operation* op) {
    return llvm::all_of(op->getUsers(), [&](Operation* user) {
      auto scatter = dyn_cast<attn::ScatterOp>(user);
      return scatter ? !scatter.getTarget() && llvm::all_of(user->getUsers(), comesLater)
                     : comesLater(user);
    });
  });
}

} // namespace

bool isLinear(attn::AttentionOp op) {
  const Value sums = op.getEpilogue().getArgument(0), result = yielded(op.getEpilogue());
  return op.getValue() && sums.hasOneUse() && (result == sums || cofactorOf(result, sums));
}

bool areAlike(Region& first, Region& second, bool swapped) {
  Values arguments(second.getArguments());
  if (first.getNumArguments() != arguments.size() ||
      first.front().getOperations().size() != second.front().getOperations().size())
    return false;
  if (swapped) std::swap(arguments.end()[-1], arguments.end()[-2]);
  IRMapping twins;
  twins.map(first.getArguments(), arguments);
  return llvm::all_of(llvm::zip(first.front(), second.front()), [&](auto ops) {
    return OperationEquivalence::isEquivalentTo(
        &std::get<0>(ops), &std::get<1>(ops),
        [&](Value a, Value b) { return success(twins.lookupOrDefault(a) == b); },
        [&](Value a, Value b) { twins.map(a, b); }, OperationEquivalence::IgnoreLocations);
  });
}

FusedPasses::FusedPasses(attn::AttentionOp pass, int most) : leader(pass) {
  maximum = maximumBeside(leader);
  if (leader.getDp().empty() || !leader.getValue()) return;
  auto find = [&](attn::AttentionOp& other, auto fits) {
    for (attn::AttentionOp op : leader->getBlock()->getOps<attn::AttentionOp>()) {
      if (op == leader || !op.getGradient() || op.getScheduleAttr() || !fits(leader, op)) continue;
      other = op;
      if (canMeet(*this)) return;
      other = nullptr;
    }
  };
  // Sums in a fixed order take each pass that adds to them twice, at a place of their own.
  const bool isOrdered = leader->getParentOfType<attn::GraphOp>().getDeterministic();
  if (most > 0 && !(isOrdered && llvm::any_of(leader.getOperands(), isChosen))) find(dv, isDv);
  if (isOrdered) return;
  if (most > 1 && dv) find(dq, isDq);
  if (!dv) find(terms, isTerms);
}

SmallVector<attn::AttentionOp, 3> FusedPasses::members() const {
  SmallVector<attn::AttentionOp, 3> ops{leader, dv, dq, terms, maximum};
  llvm::erase(ops, nullptr);
  return ops;
}

Operation* FusedPasses::last() const {
  const auto ops = members();
  return *llvm::max_element(ops, [](Operation* a, Operation* b) { return a->isBeforeInBlock(b); });
}

Value mergeInto(Region& region, Region& other) {
  IRMapping mapping;
  mapping.map(other.getArguments().drop_back(4), region.getArguments());
  mapping.map(other.getArguments().take_back(4), region.getArguments().take_back(4));
  Block& block = region.front();
  OpBuilder b(block.getTerminator());
  for (Operation& op : other.front().without_terminator()) {
    Operation* clone = b.clone(op, mapping);
    Operation& first = *llvm::find_if(block, [&](Operation& own) {
      return OperationEquivalence::isEquivalentTo(&own, clone,
                                                  OperationEquivalence::exactValueMatch, nullptr,
                                                  OperationEquivalence::IgnoreLocations);
    });
    mapping.map(op.getResults(), first.getResults());
    if (&first != clone) clone->erase();
  }
  return mapping.lookupOrDefault(yielded(other));
}

Value cofactorOf(Value product, Value factor) {
  auto op = product.getDefiningOp<arith::MulFOp>();
  if (!op || !llvm::is_contained(op->getOperands(), factor)) return {};
  return op.getLhs() == factor ? op.getRhs() : op.getLhs();
}

bool FusedPasses::isFactored() const {
  if (!dv) return false;
  Region both;
  IRMapping mapping;
  attn::AttentionOp(leader).getScore().cloneInto(&both, mapping);
  const Value rest = cofactorOf(yielded(both), mergeInto(both, attn::AttentionOp(dv).getScore()));
  return rest && dependsOn(rest, both.getArgument(1)) && !dependsOn(rest, both.getArgument(0));
}

} // namespace attnc
