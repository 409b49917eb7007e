// Verifiers of the counts between CTAs.
#include "dialect/tile/Verify.h"

using namespace mlir;

namespace attnc::tile {
namespace {

LogicalResult verifyCounts(Operation* op) {
  auto buffer = op->getOperand(0).getDefiningOp<BufferOp>();
  if (buffer && buffer.getType().getRank() == 1 &&
      buffer.getType().getElementType().isInteger(32) && op->getParentOfType<RoleOp>() &&
      llvm::any_of(buffer->getUsers(), llvm::IsaPred<ClearOp>))
    return success();
  return op->emitOpError("needs a role, and a cleared buffer of i32 with one axis");
}

} // namespace

LogicalResult SignalOp::verify() { return verifyCounts(*this); }
LogicalResult CountOp::verify() { return verifyCounts(*this); }
LogicalResult AwaitCountOp::verify() { return verifyCounts(*this); }

} // namespace attnc::tile
