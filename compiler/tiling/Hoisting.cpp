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

} // namespace attnc
