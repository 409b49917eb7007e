#include "compiler/tiling/Hoisting.h"

#include <llvm/ADT/SetVector.h>

using namespace mlir;

namespace attnc {

Values sharedAlong(Region& region, ValueRange roots, Value index, ValueRange others) {
  DenseSet<Value> indexed{index}, barred(others.begin(), others.end()), costly;
  for (Operation& op : region.front().without_terminator()) {
    auto takes = [&](const DenseSet<Value>& set) {
      return llvm::any_of(op.getOperands(), [&](Value x) { return set.contains(x); });
    };
    if (takes(costly) || (takes(indexed) && isa<attn::LookupOp, attn::RandomOp>(op)))
      costly.insert(op.getResult(0));
    for (DenseSet<Value>* set : {&indexed, &barred})
      if (takes(*set)) set->insert(op.getResult(0));
  }
  llvm::SetVector<Value> needed(roots.begin(), roots.end());
  Values found;
  for (size_t n = 0; n < needed.size(); ++n) {
    const Value value = needed[n];
    if (!costly.contains(value)) continue;
    if (!barred.contains(value) && (value.getType().isF32() || value.getType().isInteger(32)))
      found.push_back(value);
    else
      needed.insert_range(value.getDefiningOp()->getOperands());
  }
  return found;
}

Value narrowestPoint(Region& region, ValueRange roots) {
  constexpr int kMostTries = 64;
  const Value product = region.getArgument(0);
  int tries = 0;
  for (Operation& op : llvm::reverse(region.front().without_terminator())) {
    const Value value = op.getResult(0);
    if (++tries > kMostTries) break;
    if (!value.getType().isF32() || !dependsOn(value, product) ||
        dependsOn(value, region.getArguments().drop_front().drop_back(4)))
      continue;
    IRMapping cut;
    cut.map(value, value);
    if (llvm::none_of(roots, [&](Value root) { return dependsOn(root, product, &cut); }))
      return value;
  }
  return {};
}

Values takeAddends(Region& region, ValueRange byColumn) {
  const Value first = region.getArgument(0), second = region.getArgument(1);
  if (!first.hasOneUse() || !second.hasOneUse() || byColumn.size() != 2) return {};
  auto scaled = dyn_cast<math::FmaOp>(*first.user_begin());
  auto lowered = dyn_cast<arith::SubFOp>(*second.user_begin());
  auto isAddend = [&](Value x) { return x.hasOneUse() && llvm::is_contained(byColumn, x); };
  if (!scaled || !lowered || scaled.getA() != first || lowered.getLhs() != second ||
      dependsOn(scaled.getB(), region.getArguments()) || !isAddend(scaled.getC()) ||
      !isAddend(lowered.getRhs()))
    return {};

  // A factor too small to divide by gives way to one that moves no score either.
  Builder b(scaled.getLoc(), scaled);
  const Value least = b.f32(0x1p-100F), most = b.f32(0x1p127F), x = scaled.getC();
  const Value factor = b.select(
      b.fold<arith::CmpFOp>(arith::CmpFPredicate::OLT, b.fold<math::AbsFOp>(scaled.getB()), least),
      least, scaled.getB());
  auto divided = [&](Value y) {
    return b.fold<arith::DivFOp>(y, factor, arith::FastMathFlags::arcp);
  };
  const Value rough = divided(x);
  const Value exact = b.fold<arith::AddFOp>(
      rough, divided(b.fold<math::FmaOp>(b.fold<arith::NegFOp>(rough), factor, x)));
  // That of a row with no key is kept finite, or it would spoil the other addend.
  Values addends{
      b.fold<arith::MaxNumFOp>(b.fold<arith::MinNumFOp>(exact, most), b.fold<arith::NegFOp>(most))};
  scaled.replaceAllUsesWith(b.fold<arith::MulFOp>(first, factor));
  scaled.erase();
  b.setInsertionPoint(lowered);
  addends.push_back(b.fold<arith::NegFOp>(lowered.getRhs()));
  lowered.replaceAllUsesWith(second);
  lowered.erase();
  return addends;
}

} // namespace attnc
