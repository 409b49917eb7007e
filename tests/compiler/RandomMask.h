// Masks for generated graphs, which have the symbols B, H, M and N.
#pragma once

#include "tests/compiler/GraphWriter.h"
#include "tests/compiler/Random.h"

namespace attnc::test {

/// Writes a condition into the current region.
using MaskRule = std::function<Term(GraphWriter&, Random&, const Indices&)>;

/// The masks of real models, by name. On tiles whose sides are multiples of 64, the analysis can
/// tell all the hidden ones.
const std::map<std::string, MaskRule>& familiarMasks();

/// Any condition that the analysis covers. It divides by no zero, but it may overflow.
Term randomCondition(GraphWriter& graph, Random& random, const Indices& at);

struct Masked {
  Node scores;
  Term::Evaluate visible;
};

/// Puts `hidden` in place of the scores that `rule` hides, spelled in one of the usual ways.
Masked applyMask(GraphWriter& graph, Random& random, const Node& scores, const MaskRule& rule,
                 double hidden = -kInf);

/// For each row of the scores, in order, its visible keys. Throws Overflow.
std::vector<std::vector<std::int64_t>> visibleKeys(const GraphWriter& graph, const Masked& masked);

} // namespace attnc::test
