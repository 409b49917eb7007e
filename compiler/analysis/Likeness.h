// Compares scalars of different regions by how they are computed.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

class Likeness {
public:
  /// Makes `a` and `b` count as one value.
  void equate(Value a, Value b) { known_[{a, b}] = true; }

  bool operator()(Value a, Value b) {
    using Equivalence = mlir::OperationEquivalence;
    if (const auto found = known_.find({a, b}); found != known_.end()) return found->second;
    mlir::Operation *one = a.getDefiningOp(), *other = b.getDefiningOp();
    auto alike = [&](Value x, Value y) { return mlir::success((*this)(x, y)); };
    const bool holds =
        a == b ||
        (one != nullptr && other != nullptr && a.getType().isIntOrFloat() &&
         Equivalence::isEquivalentTo(one, other, alike, nullptr, Equivalence::IgnoreLocations));
    return known_[{a, b}] = holds;
  }

private:
  llvm::DenseMap<std::pair<Value, Value>, bool> known_;
};

} // namespace attnc
