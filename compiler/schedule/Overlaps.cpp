// Under programmatic dependent launch a kernel may start before the one ahead of it ends, and then
// waits for that. One that shares no written tensor with those still running waits only before it
// ends instead, so that whatever waits for it has waited for them all.
#include "compiler/schedule/Families.h"
#include "compiler/support/Launches.h"

#include <llvm/ADT/SetOperations.h>

using namespace mlir;

namespace attnc {
namespace {

bool onlyReads(OpOperand& use) {
  return isa<attn::LookupOp, tile::LookupOp, tile::RangeOp, tile::CopyOp, tile::PrefetchOp,
             tile::PrefetchRowsOp, tile::CollectOp>(use.getOwner());
}

struct Accesses {
  DenseSet<Value> all, written;

  explicit Accesses(Operation* launch) {
    if (auto summary = dyn_cast<tile::SummaryOp>(launch)) {
      add(summary.getTable(), /*writes=*/false);
      add(summary, /*writes=*/true);
    } else {
      addUses(launch);
    }
  }

  [[nodiscard]] bool conflictsWith(const Accesses& other) const {
    return llvm::set_intersects(written, other.all) || llvm::set_intersects(all, other.written);
  }

private:
  void addUses(Operation* root) {
    root->walk([&](Operation* op) {
      for (OpOperand& use : op->getOpOperands())
        if (op != root || !isa<attn::GatherOp>(op)) add(use.get(), !onlyReads(use));
    });
  }

  void add(Value value, bool writes) {
    if (!isa<attn::TensorType, tile::TensorMapType, tile::SummaryType>(value.getType())) return;
    all.insert(value);
    if (writes) written.insert(value);
    Operation* op = value.getDefiningOp();
    if (!isa_and_present<attn::GatherOp, attn::DequantizeOp, tile::TensorMapOp, tile::SummaryOp>(
            op))
      return;
    for (const Value source : op->getOperands()) add(source, writes && !isa<tile::SummaryOp>(op));
    if (isa<attn::GatherOp>(op)) addUses(op);
  }
};

} // namespace

void markOverlaps(attn::GraphOp graph) {
  SmallVector<Accesses> running;
  for (Operation* launch : launchesOf(graph)) {
    Accesses own(launch);
    const bool overlaps = !running.empty() && llvm::none_of(running, [&](const Accesses& other) {
      return own.conflictsWith(other);
    });
    if (overlaps)
      launch->setAttr(kOverlaps, UnitAttr::get(graph.getContext()));
    else if (!isa<tile::MergeOp>(launch)) // which may let the next one start before it waits
      running.clear();
    running.push_back(std::move(own));
  }
}

} // namespace attnc
