// Canonicalize. Needs: any graph. Gives: no foldable, repeated or unused op, so that equal values
// are one value.
#include "compiler/passes/Passes.h"

#include <mlir/IR/Dominance.h>
#include <mlir/Transforms/CSE.h>
#include <mlir/Transforms/GreedyPatternRewriteDriver.h>

using namespace mlir;

namespace attnc {

void simplify(attn::GraphOp graph) {
  // Upstream's rewrite patterns stay out: they would turn branches on tiles into selects.
  const FrozenRewritePatternSet foldersOnly;
  GreedyRewriteConfig config;
  config.setRegionSimplificationLevel(GreedySimplifyRegionLevel::Disabled);
  config.setUseTopDownTraversal();
  (void)applyPatternsGreedily(graph, foldersOnly, config);
  IRRewriter rewriter(graph.getContext());
  DominanceInfo dominance(graph);
  eliminateCommonSubExpressions(rewriter, dominance, graph);
}

LogicalResult canonicalize(attn::GraphOp graph, const LoweringOptions&) {
  simplify(graph);
  return success();
}

} // namespace attnc
