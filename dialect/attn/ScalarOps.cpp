#include "dialect/attn/ScalarOps.h"

#include "dialect/attn/Attn.h"

#include <llvm/ADT/StringSwitch.h>

using namespace mlir;

namespace attnc::attn {
namespace {

bool worksOnScalars(Operation* op) {
  return llvm::all_of(op->getOperandTypes(), isScalar) &&
         llvm::all_of(op->getResultTypes(), isScalar);
}

} // namespace

bool isScalar(Type type) {
  return type.isF32() || type.isSignlessInteger(1) || type.isSignlessInteger(32) ||
         type.isSignlessInteger(64);
}

StringRef nameOf(ScalarKind kind) {
#define ATTNC_STRING(kind, name) StringRef(name),
  constexpr std::array kNames{ATTNC_SCALAR_OPS(ATTNC_STRING)};
#undef ATTNC_STRING
  return kNames[static_cast<size_t>(kind)];
}

std::optional<ScalarKind> scalarKindOf(Operation* op) {
  if (!worksOnScalars(op)) return std::nullopt;
#define ATTNC_CASE(kind, name) .Case(name, ScalarKind::kind)
  return llvm::StringSwitch<std::optional<ScalarKind>>(op->getName().getStringRef())
      ATTNC_SCALAR_OPS(ATTNC_CASE)
          .Default(std::nullopt);
#undef ATTNC_CASE
}

LogicalResult verifyScalarOp(Operation* op) {
  if (scalarKindOf(op)) return success();
  if (!worksOnScalars(op)) return op->emitOpError("must work on f32, i1, i32 or i64 here");
  InFlightDiagnostic error = op->emitOpError("isn't among the scalar ops that attnc compiles");
#define ATTNC_NAME(kind, name) " " name
  error.attachNote() << "write it with:" ATTNC_SCALAR_OPS(ATTNC_NAME);
#undef ATTNC_NAME
  return error;
}

SmallVector<Type> withIndices(MLIRContext* context, ArrayRef<Type> leading) {
  SmallVector<Type> types(leading);
  types.append(4, IntegerType::get(context, 32));
  return types;
}

LogicalResult verifyScalarRegion(Region& region, StringRef name, TypeRange arguments, Type result) {
  Operation* owner = region.getParentOp();
  Block& body = region.front();
  if (!llvm::equal(body.getArgumentTypes(), arguments))
    return owner->emitOpError() << "needs its " << name << " to take (" << arguments << ")";
  if (!body.mightHaveTerminator() || body.back().getName().stripDialect() != "yield" ||
      body.back().getNumOperands() != 1 || body.back().getOperand(0).getType() != result)
    return owner->emitOpError() << "needs its " << name << " to yield one " << result;
  return verifyScalarOps(body);
}

LogicalResult verifyScalarOps(Block& body) {
  for (Operation& op : body.without_terminator())
    if (!isa<DimOp, IndexOp, LookupOp>(op) && op.getName().getStringRef() != "tile.range" &&
        failed(verifyScalarOp(&op)))
      return failure();
  return success();
}

} // namespace attnc::attn
