#include "compiler/support/Names.h"

#include <mlir/Dialect/SCF/IR/SCF.h>

using namespace mlir;

namespace attnc {

Location named(StringRef name, Location location) {
  while (auto earlier = dyn_cast<NameLoc>(location)) location = earlier.getChildLoc();
  if (name.empty()) return location;
  return NameLoc::get(StringAttr::get(location.getContext(), name), location);
}

StringRef nameOf(Value value) {
  if (auto input = dyn_cast<BlockArgument>(value))
    if (auto graph = dyn_cast_if_present<attn::GraphOp>(input.getOwner()->getParentOp()))
      return cast<StringAttr>(graph.getInputNames()[input.getArgNumber()]).getValue();
  const auto location = dyn_cast<NameLoc>(value.getLoc());
  return location ? location.getName().getValue() : StringRef();
}

StringRef nameThrough(Value value) {
  auto branch = value.getDefiningOp<scf::IfOp>();
  if (!branch || !nameOf(value).empty()) return nameOf(value);
  return nameThrough(branch.thenYield().getOperand(cast<OpResult>(value).getResultNumber()));
}

Value setName(Value value, StringRef name) {
  // A constant is written as its value.
  if (!value.getDefiningOp<arith::ConstantOp>()) value.setLoc(named(name, value.getLoc()));
  return value;
}

} // namespace attnc
