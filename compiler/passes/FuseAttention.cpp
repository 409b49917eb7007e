// FuseAttention. Needs: a canonical graph. Gives: only attn.attention, attn.selection and attn.rows
// ops, of which none holds a score matrix, and the layouts through which they read and write.
#include "compiler/analysis/FiniteMasks.h"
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
  for (attn::MatmulOp product : graph.getOps<attn::MatmulOp>())
    if (product.getTransposeB() && !graph.getProducts() && fusion::operandTypeOf(product).isF32())
      graph.setProducts(Float32Type::get(graph.getContext()));
  try {
    fusion::Pool pool(graph.getLoc());
    fusion::Reader reader(pool);
    fusion::Writer writer(pool, reader, graph);
    const SmallVector<attn::ScatterOp> scatters(graph.getOps<attn::ScatterOp>());
    for (const attn::TopKOp op : llvm::to_vector(graph.getOps<attn::TopKOp>()))
      writer.selection(op);
    // Matrices go first, since their passes give the rows' statistics for free.
    auto rankOf = [](Value tensor) { return cast<attn::TensorType>(tensor.getType()).getRank(); };
    for (const bool matrices : {true, false}) {
      for (OpOperand& output : end->getOpOperands())
        if ((rankOf(output.get()) == 4) == matrices &&
            !output.get().getDefiningOp<attn::SelectionOp>())
          output.set(writer.output(output.get()));
      for (attn::ScatterOp scatter : scatters)
        if (scatter.getTarget() && (rankOf(scatter) == 4) == matrices) writer.stored(scatter);
    }
  } catch (const Refusal& refusal) {
    return emitError(refusal.location, "can't fuse this: ") << refusal.reason;
  }
  for (const attn::AttentionOp op : llvm::make_early_inc_range(graph.getOps<attn::AttentionOp>()))
    trim(op);
  simplify(graph);
  if (llvm::count_if(graph.getOps<attn::AttentionOp>(), hardenMask) > 0) simplify(graph);
  copyRepeatedOutputs(graph);
  return success();
}

} // namespace attnc
