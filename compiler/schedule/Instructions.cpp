// Where the GPU has several ways to do an op, names one in the op, so that the emitter needn't.
#include "compiler/schedule/Families.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace attnc {
namespace {

/// A buffer is aligned, and takes 16 bytes at a time. An input may have any strides.
std::optional<tile::StoreWay> wayOf(tile::StoreOp op) {
  const attn::TensorType target = op.getTarget().getType();
  if (!op.getTarget().getDefiningOp<attn::GatherOp>() || target.getRank() == 3) return std::nullopt;
  if (isa<BlockArgument>(tile::storageOf(op.getTarget()))) return tile::StoreWay::Elements;
  if (attn::isByte(target.getElementType()))
    return op.getWide() ? tile::StoreWay::Codes : tile::StoreWay::Elements;
  if (!op.getWide() && attn::isHalf(target.getElementType()) &&
      tile::matrixOf(op.getValue()).columns % 32 == 0)
    return tile::StoreWay::Shuffled;
  return std::nullopt;
}

/// Whether the kernel also copies other shapes of matrix or of run from the same rows.
bool sharesRows(tile::CopyOp copy, Value rows) {
  auto differs = [&](tile::CopyOp other) {
    auto map = other.getSource().getDefiningOp<tile::TensorMapOp>();
    return WalkResult(
        failure((map ? map.getTensor() : other.getSource()) == rows &&
                (other.getSource() != copy.getSource() || other.getMatrix() != copy.getMatrix())));
  };
  return copy->getParentOfType<tile::KernelOp>().walk(differs).wasInterrupted();
}

/// A gather keeps its places for one shape of copy alone, so with several it keeps none.
int64_t lookedUpAxes(tile::CopyOp copy, attn::GatherOp gather) {
  if (sharesRows(copy, gather)) return 0;
  auto entries = llvm::to_vector_of<Value>(gather.getBody()->getOps<attn::LookupOp>());
  llvm::erase_if(entries, [&](Value entry) {
    return !dependsOn(entry, gather.getBody()->getArgument(attn::kRow));
  });
  int64_t bits = 0;
  for (auto [axis, index] : llvm::enumerate(attn::placeOf(gather)->getOperands().take_front(3)))
    if (dependsOn(index, entries)) bits |= 1 << axis;
  return bits;
}

// With the wait inside the copy, a block's places are ready before its slot comes free. Any later,
// and the consumers would wait for their keys.
void selectForRuns(tile::CopyOp op) {
  if (!op.copiesRuns()) return;
  const Value tensor = op.getSource().getDefiningOp<tile::TensorMapOp>().getTensor();
  if (auto gather = tensor.getDefiningOp<attn::GatherOp>()) op.setKeeps(lookedUpAxes(op, gather));
  auto acquire = op.getSlot().getDefiningOp<tile::AcquireOp>();
  if (acquire && acquire == op->getPrevNode()) acquire.setDeferred(true);
}

/// Lets the loads run up to the last wait for a GEMM before their use.
void deferArranging(tile::LookupOp op) {
  tile::WaitOp last;
  auto uses = [&](Operation* later) {
    return llvm::any_of(op->getUsers(), [&](Operation* user) { return later->isAncestor(user); });
  };
  for (Operation* later = op->getNextNode(); later != nullptr && !uses(later);
       later = later->getNextNode())
    if (isa<tile::WaitOp>(later)) last = cast<tile::WaitOp>(later);
  if (!last || op.getRaw()) return;
  auto arranged = Builder(op.getLoc(), last).make<tile::ArrangeOp>(nameOf(op), op);
  op.getResult().replaceAllUsesExcept(arranged, arranged);
  op.setRaw(true);
}

} // namespace

void selectInstructions(tile::KernelOp kernel) {
  // dQ leaves a kernel no register to remember the lane in.
  const bool isTight =
      kernel.walk([](tile::AddOp) { return WalkResult::interrupt(); }).wasInterrupted();
  kernel.walk([&](Operation* any) {
    llvm::TypeSwitch<Operation*>(any)
        .Case([](tile::StoreOp op) { op.setWay(wayOf(op)); })
        .Case([](tile::CopyOp op) { selectForRuns(op); })
        .Case([](tile::LookupOp op) { deferArranging(op); })
        .Case([&](tile::ReleaseOp op) { op.setElect(isTight); });
  });
}

} // namespace attnc
