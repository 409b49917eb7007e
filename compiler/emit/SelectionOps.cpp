// The ops that choose keys, as calls to their primitives.
#include "compiler/emit/Statements.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace attnc {
namespace {

uint64_t warpsAround(Operation* op) {
  auto role = op->getParentOfType<tile::RoleOp>();
  return role.getCount() * role.getWarps();
}

template <typename Op> std::string scoreRows(Source& out, Op op) {
  return fmt::format("{{{}}}",
                     out.list(ValueRange{op.getScores(), op.getRow(), op.getBegin(), op.getEnd()}));
}

template <typename Op> std::string targetRows(Source& out, Op op) {
  return out.list(ValueRange{op.getTarget(), op.getBatch(), op.getHead(), op.getTargetRow()});
}

int64_t countOf(Value chosen) { return typeOf(chosen).getDim(1).factor; }

bool emit(Source& out, tile::IotaOp op) {
  if (op.getType().getColumns() != tile::kPartialSums) return false;
  out.line("const {} {}{{{} + laneIndex() % 4}};", cppType(op.getType()), out.declare(op),
           out.operand(op.getFirst()));
  return true;
}

bool emit(Source& out, tile::StoreScoresOp op) {
  out.line("storeScores({});", out.list(op->getOperands()));
  return true;
}

bool emit(Source& out, tile::SelectOp op) {
  out.line("selectKeys<{}, {}, {}>({}, {}, {}{});", warpsAround(op), op.getRows(),
           countOf(op.getChosen()), scoreRows(out, op), out[op.getScratch()], out[op.getChosen()],
           op.getSpare() ? ", " + out[op.getSpare()] : "");
  return true;
}

bool emit(Source& out, tile::StoreSelectedOp op) {
  emitLambda(out,
             fmt::format("storeSelected<{}, {}, {}>({}, {}, {}, ", warpsAround(op), op.getRows(),
                         countOf(op.getChosen()), scoreRows(out, op), out[op.getChosen()],
                         targetRows(out, op)),
             *op.getBody(), ");");
  return true;
}

bool emit(Source& out, tile::StoreKthOp op) {
  out.line("storeKth<{}, {}>({}, {}, {}, {});", warpsAround(op), op.getRows(), scoreRows(out, op),
           out[op.getScratch()], out[op.getRank()], targetRows(out, op));
  return true;
}

bool emit(Source& out, tile::BarrierOp op) {
  out.line("awaitRole<{}>();", warpsAround(op));
  return true;
}

} // namespace

bool emitSelectionOp(Source& out, Operation* op) {
  return llvm::TypeSwitch<Operation*, bool>(op)
      .Case<tile::IotaOp, tile::StoreScoresOp, tile::SelectOp, tile::StoreSelectedOp,
            tile::StoreKthOp, tile::BarrierOp>([&](auto typed) { return emit(out, typed); })
      .Default(false);
}

} // namespace attnc
