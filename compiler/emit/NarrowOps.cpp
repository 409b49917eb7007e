// What matmuls on 8-bit operands need, as calls to their primitives.
#include "compiler/emit/Statements.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace attnc {

bool emitNarrowOp(Source& out, Operation* any) {
  auto withOuter = [&](std::string_view name, ValueRange place) {
    const std::string arguments = out.list(any->getOperands().drop_back(place.size()));
    out.line("const auto {} = {}({}, {} + {} * {});", out.declare(any->getResult(0), "sums"), name,
             arguments, out[place[0]], out.operand(place[1]),
             place[0].getDefiningOp<tile::ScratchOp>().getBytes());
    return true;
  };
  return llvm::TypeSwitch<Operation*, bool>(any)
      .Case([&](tile::WidenOp op) {
        out.line("widenCodes<{}>({});", widthOf(op.getSource()), out.list(op->getOperands()));
        return true;
      })
      .Case([&](tile::TransposeOp op) {
        out.line("transposeBlocks<{}, {}>({});", widthOf(op.getSource()), widthOf(op.getTarget()),
                 out.list(op->getOperands()));
        return true;
      })
      .Case([&](tile::PromoteOp op) { return withOuter("promote", op.getPlace()); })
      .Case([&](tile::AddOuterOp op) { return withOuter("addOuter", op.getPlace()); })
      .Default(false);
}

} // namespace attnc
