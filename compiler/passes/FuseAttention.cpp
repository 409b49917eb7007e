// FuseAttention. Needs: a canonical graph. Gives: only attn.attention and attn.rows ops, of which
// none holds a score matrix.
#include "compiler/fusion/Writer.h"
#include "compiler/passes/Passes.h"

using namespace mlir;

namespace attnc {
namespace {

/// Drops the statistic of an attention that has an output, where nothing reads it.
void trim(attn::AttentionOp op) {
  if (!op.getOut() || !op.getStatistic().use_empty()) return;
  OpBuilder b(op);
  auto trimmed = attn::AttentionOp::create(b, op.getLoc(), TypeRange(op.getOut().getType()),
                                           op->getOperands(), op.getProperties());
  for (auto [target, source] : llvm::zip(trimmed->getRegions(), op->getRegions()))
    target.takeBody(source);
  op.getOut().replaceAllUsesWith(trimmed.getOut());
  op.erase();
}

} // namespace

LogicalResult fuseAttention(attn::GraphOp graph, const LoweringOptions&) {
  Operation* end = graph.getBody()->getTerminator();
  if (llvm::SmallDenseSet<Value>(end->operand_begin(), end->operand_end()).size() !=
      end->getNumOperands())
    return end->emitOpError("returns one tensor twice; return it once");
  try {
    fusion::Pool pool(graph.getLoc());
    fusion::Reader reader(pool);
    fusion::Writer writer(pool, reader, graph);
    // Matrices go first, since their passes give the rows' statistics for free.
    for (const bool matrices : {true, false})
      for (OpOperand& output : end->getOpOperands())
        if ((cast<attn::TensorType>(output.get().getType()).getRank() == 4) == matrices)
          output.set(writer.output(output.get()));
  } catch (const fusion::Refusal& refusal) {
    return emitError(refusal.location, "can't fuse this: ") << refusal.reason;
  }
  for (const attn::AttentionOp op : llvm::make_early_inc_range(graph.getOps<attn::AttentionOp>()))
    trim(op);
  simplify(graph);
  if (!graph.getOps<attn::AttentionOp>().empty()) return success();
  return end->emitError(
      "no output comes from attention: a product of queries and keys, reduced along the keys");
}

} // namespace attnc
