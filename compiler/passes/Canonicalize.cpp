// Canonicalize. Needs: any graph. Gives: no foldable, repeated or unused op, so that equal values
// are one value.
#include "compiler/gradient/Tape.h"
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

void copyRepeatedOutputs(attn::GraphOp graph) {
  Operation* end = graph.getBody()->getTerminator();
  Builder host(graph.getLoc(), end);
  DenseMap<Value, Value> latest;
  for (OpOperand& output : end->getOpOperands()) {
    auto [entry, isFirst] = latest.try_emplace(output.get(), output.get());
    if (isFirst) continue;
    const Value source = entry->second;
    Operation* op = source.getDefiningOp();
    entry->second =
        isa<attn::ScatterAddOp, attn::SelectionOp>(op)
            ? host.clone(*op)->getResult(cast<OpResult>(source).getResultNumber())
            : gradient::rows(host, "copy", typeOf(source), [&](Builder& b, ValueRange at) {
                return gradient::read(b, source, at);
              });
    output.set(entry->second);
  }
}

LogicalResult canonicalize(attn::GraphOp graph, const LoweringOptions&) {
  simplify(graph);
  return success();
}

} // namespace attnc
