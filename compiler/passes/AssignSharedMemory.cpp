// AssignSharedMemory. Needs: every ring has a depth. Gives: every ring and scratch area has an
// offset, and every kernel its total.
#include "compiler/passes/Passes.h"

using namespace mlir;

namespace attnc {

LogicalResult assignSharedMemory(attn::GraphOp graph, const LoweringOptions&) {
  for (tile::KernelOp kernel : graph.getOps<tile::KernelOp>()) {
    uint64_t used = 0;
    auto take = [&](uint64_t bytes) { return std::exchange(used, used + bytes); };
    // Buffers are multiples of 1024 bytes, and go first so that they stay aligned.
    for (Operation& op : *kernel.getBody()) {
      if (auto ring = dyn_cast<tile::RingOp>(op)) ring.setOffset(take(ring.getBufferBytes()));
      if (auto scratch = dyn_cast<tile::ScratchOp>(op))
        scratch.setOffset(take(scratch.getBytes() * scratch.getBanks()));
    }
    for (tile::RingOp ring : kernel.getOps<tile::RingOp>())
      if (!ring.getLockstep()) ring.setControlOffset(take(ring.getControlBytes()));
    kernel.setSharedBytes(used);
  }
  return success();
}

} // namespace attnc
