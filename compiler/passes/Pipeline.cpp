#include "compiler/passes/Pipeline.h"

#include "compiler/passes/Passes.h"
#include "dialect/attn/ScalarOps.h"

using namespace mlir;

namespace attnc {
namespace {

template <Stage kStage> bool isAt(attn::GraphOp graph) { return stageOf(graph) == kStage; }

bool lacksOffsets(attn::GraphOp graph) {
  return llvm::any_of(graph.getOps<tile::KernelOp>(),
                      [](tile::KernelOp kernel) { return !kernel.getSharedBytes(); });
}

constexpr std::array<Pass, 6> kPasses{{
    {"canonicalize", "Folds constants and casts, merges equal ops and drops unused ones.",
     Stage::Fused, isAt<Stage::Graph>, canonicalize},
    {"fuse-attention",
     "Gives each reduction along the keys a streaming form, and makes it one attn.attention with "
     "the pointwise work around it. A top-k becomes an attn.selection, and other work on rows "
     "attn.rows. Refuses a graph that would need the score matrix in memory.",
     Stage::Fused, isAt<Stage::Graph>, fuseAttention},
    {"choose-schedule",
     "Gives each attention the cheapest schedule that fits the GPU's shared memory and registers, "
     "keeping any fields that are already set.",
     Stage::Tiled, isAt<Stage::Fused>, chooseSchedules},
    {"tile-attention",
     "Turns each attention into a kernel that loops over blocks of keys with an online softmax. "
     "The mask becomes loop bounds, and is applied only in blocks that it cuts. Where the schedule "
     "says so, it packs heads, lists the work on the device, splits the keys and merges the "
     "splits. Gradients that share their scores become one kernel, and a scatter-add becomes "
     "atomic additions.",
     Stage::Tiled, isAt<Stage::Fused>, tileAttention},
    {"schedule-kernels",
     "Gives each kernel's work items to a grid, and its rows to warps, and turns its loads into "
     "asynchronous copies through rings, in the Hopper or the Ampere way.",
     Stage::Scheduled, isAt<Stage::Tiled>, scheduleKernels},
    {"assign-shared-memory", "Gives every ring and scratch area its offset in shared memory.",
     Stage::Scheduled, lacksOffsets, assignSharedMemory},
}};

} // namespace

ArrayRef<Pass> pipeline() { return kPasses; }

Stage stageOf(attn::GraphOp graph) {
  auto onTensors = [](Operation& op) {
    return isa<attn::AttnDialect>(op.getDialect()) && !attn::scalarKindOf(&op) &&
           !isa<attn::DimOp, attn::ReturnOp, attn::AttentionOp, attn::RowsOp, attn::ScatterAddOp,
                attn::GatherOp, attn::ScatterOp, attn::DequantizeOp, attn::SelectionOp>(op);
  };
  const bool fused = llvm::any_of(
      *graph.getBody(), llvm::IsaPred<attn::AttentionOp, attn::SelectionOp, attn::RowsOp>);
  auto kernels = graph.getOps<tile::KernelOp>();
  if (llvm::any_of(*graph.getBody(), onTensors) || (!fused && kernels.empty())) return Stage::Graph;
  if (fused) return Stage::Fused;
  const bool scheduled = llvm::all_of(kernels, [](tile::KernelOp k) { return k.getGrid(); });
  return scheduled ? Stage::Scheduled : Stage::Tiled;
}

} // namespace attnc
