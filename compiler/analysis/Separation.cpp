#include "compiler/analysis/Separation.h"

#include <llvm/ADT/SetVector.h>

using namespace mlir;

namespace attnc {

Separation::Separation(Region& region) {
  const Value product = region.getArgument(0), key = region.getArguments().back();
  const ValueRange query = region.getArguments().slice(1 + attn::kHead, 2);
  llvm::SetVector<Value> reached;
  reached.insert(yielded(region));
  for (size_t n = 0; n < reached.size(); ++n) {
    Value value = reached[n];
    if (value.getParentRegion() != &region) continue;
    const bool usesQuery = dependsOn(value, query), usesKey = dependsOn(value, key);
    const bool usesProduct = dependsOn(value, product);
    if (!usesProduct && usesQuery != usesKey)
      (usesQuery ? byQuery : byKey).push_back(value);
    else if (!usesProduct && !usesQuery && value.getDefiningOp<attn::LookupOp>())
      uniform.push_back(value);
    else if (Operation* op = value.getDefiningOp())
      reached.insert_range(op->getOperands());
  }
}

} // namespace attnc
