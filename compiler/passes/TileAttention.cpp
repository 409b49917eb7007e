// TileAttention. Needs: every attention has a schedule, or is joined to one that has. Gives: a
// kernel for each fused op, which loops over work items. An attention's has an inner loop over
// blocks of keys, which runs at least once.
#include "compiler/choose/Attribute.h"
#include "compiler/passes/Passes.h"
#include "compiler/tiling/ItemKernel.h"
#include "compiler/tiling/Selection.h"

#include <llvm/ADT/SetVector.h>

using namespace mlir;

namespace attnc {
namespace {

/// Atomics on one line of the cache queue up, so a small table has several copies of its sums.
Value copiesOf(Builder& host, attn::TensorType table) {
  constexpr int kMostCopies = 32, kMostElements = 1 << 20;
  Value copies = host.i32(kMostElements);
  for (const attn::Dim dim : table.getShape())
    copies = host.div(copies, host.max(host.size(dim), host.i32(1)));
  return setName(host.max(host.min(copies, host.i32(kMostCopies)), host.i32(1)), "copies");
}

/// NVRTC would round these in one way or another, depending on the code around them.
void markExact(attn::GraphOp graph) {
  graph.walk([](Operation* op) {
    if (isa<arith::MulFOp, arith::DivFOp, math::SqrtOp>(op))
      op->setAttr(attn::kExact, UnitAttr::get(op->getContext()));
  });
}

class Tiling {
public:
  Tiling(attn::GraphOp graph, const Gpu* gpu) : graph_(graph), gpu_(gpu) {}

  LogicalResult run() {
    const SmallVector<attn::ScatterAddOp> scatterAdds(graph_.getOps<attn::ScatterAddOp>());
    for (const attn::ScatterAddOp op : scatterAdds) expand(op);
    for (const attn::SelectionOp op : llvm::to_vector(graph_.getOps<attn::SelectionOp>()))
      if (gpu_ = tileSelectionOp(op); gpu_ == nullptr) return failure();
    // Tiling an op erases those that are joined to it.
    for (attn::AttentionOp op :
         llvm::filter_to_vector(graph_.getOps<attn::AttentionOp>(),
                                [](attn::AttentionOp op) { return op.getScheduleAttr(); }))
      if (failed(tile(op))) return failure();
    if (auto left = graph_.getOps<attn::AttentionOp>(); !left.empty()) return tile(*left.begin());
    for (attn::RowsOp op : llvm::make_early_inc_range(graph_.getOps<attn::RowsOp>())) {
      if (gpu_ == nullptr) return op.emitError("tiling needs a GPU's name");
      tileRowsOp(op, gpu_->name, sinks_.lookup(op));
    }
    for (attn::ScatterAddOp op : scatterAdds) op.erase();
    return success();
  }

private:
  LogicalResult tile(attn::AttentionOp op) {
    const std::optional<Problem> problem = problemOf(op);
    const std::optional<ChosenSchedule> chosen =
        problem ? readSchedule(op, op.getScheduleAttr(), problem->valueSize, problem->dpSize)
                : std::nullopt;
    if (!problem || !chosen) return failure();
    gpu_ = chosen->gpu;
    if (const std::optional<Rejection> rejection = rejectionOf(*problem, chosen->schedule, *gpu_))
      return op.emitError(rejection->reason);
    if (op.getGradient())
      tileGradientOp(op, *problem, chosen->schedule, *gpu_, sinks_);
    else
      tileAttentionOp(op, *problem, chosen->schedule, *gpu_);
    return success();
  }

  /// Puts buffers in a scatter-add's place, and copies of the ops that give its terms, each with a
  /// sink. To add integers, whose order doesn't matter, a first round of them finds the largest
  /// term.
  void expand(attn::ScatterAddOp op) {
    const bool isOrdered = graph_.getDeterministic();
    Operation* first = op;
    for (const Value terms : op.getTerms())
      if (!isOrdered && terms.getDefiningOp()->isBeforeInBlock(first))
        first = terms.getDefiningOp();
    Builder host(named("", op.getLoc()), first);
    auto cleared = [&](StringRef name, attn::TensorType type, Value times = {}) -> Value {
      auto buffer = host.make<tile::BufferOp>(name, type, times);
      tile::ClearOp::create(host, buffer);
      return buffer;
    };
    auto addAll = [&](Value sums, Value largest) {
      for (auto [terms, place] : llvm::zip(op.getTerms(), op.getPlaces())) {
        if (!isOrdered) host.setInsertionPoint(terms.getDefiningOp()); // where it may be fused
        auto pass = terms.getDefiningOp<attn::AttentionOp>();
        sinks_[host.clone(*terms.getDefiningOp())] = {
            &place, sums, largest, op.getType().getShape().back(), pass && pass.getValue()};
      }
    };
    Value largest;
    if (isOrdered) {
      largest = cleared("largest",
                        attn::TensorType::get(op.getContext(), attn::Dim{1}, host.getI32Type()));
      addAll(largest, Value());
    }
    const Value sums = cleared(
        "sums", op.getType().withElementType(largest ? Type(host.getI64Type()) : host.getF32Type()),
        copiesOf(host, op.getType()));
    addAll(sums, largest);
    host.setInsertionPoint(op);
    const Value result = newBuffer(host, op);
    tile::ConvertOp::create(host, result, sums, largest);
    op.replaceAllUsesWith(result);
    const llvm::SmallSetVector<Value, 4> originals(op->operand_begin(), op->operand_end());
    op->setOperands({});
    for (const Value terms : originals)
      if (terms.use_empty()) terms.getDefiningOp()->erase();
  }

  attn::GraphOp graph_;
  const Gpu* gpu_;
  Sinks sinks_;
};

} // namespace

LogicalResult tileAttention(attn::GraphOp graph, const LoweringOptions& options) {
  const bool keepsBits = graph.getBatchInvariant() &&
                         llvm::none_of(graph.getOps<attn::AttentionOp>(),
                                       [](attn::AttentionOp op) { return op.getGradient(); });
  if (failed(Tiling(graph, options.gpu).run())) return failure();
  if (keepsBits) markExact(graph);
  if (auto left = graph.getOps<attn::ScatterOp>(); !left.empty())
    return (*left.begin())
        .emitOpError("must take the result of an attn.attention or attn.rows here");
  simplify(graph);
  return success();
}

} // namespace attnc
