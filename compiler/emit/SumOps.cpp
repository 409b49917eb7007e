// Sums that many work items add to, as calls to their primitives.
#include "compiler/emit/Statements.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace attnc {

bool emitSumOp(Source& out, Operation* any) {
  auto call = [&](StringRef name) {
    out.line("{}({});", name.str(), out.list(any->getOperands()));
    return true;
  };
  return llvm::TypeSwitch<Operation*, bool>(any)
      .Case([&](tile::ClearOp) { return call("clearElements"); })
      .Case([&](tile::ClearRowsOp op) {
        return call(fmt::format("clearTiled<{}>", llvm::alignTo(widthOf(op.getSums()), 16)));
      })
      .Case([&](tile::AddOp) { return call("addToTiled"); })
      .Case([&](tile::AddProductOp op) {
        return call(fmt::format("addProduct<{}, {}>",
                                op->getParentOfType<tile::KernelOp>().getThreads() / 32,
                                widthOf(op.getSums())));
      })
      .Case([&](tile::AtomicAddOp) { return call("scatterAdd"); })
      .Case([&](tile::ConvertOp) { return call("convertSums"); })
      .Case([&](tile::CollectOp op) {
        out.line("const auto {} = collectTiled<{}>({});", out.declare(op, "sums"),
                 cppType(op.getType()), out.list(op->getOperands()));
        return true;
      })
      .Default(false);
}

} // namespace attnc
