#include "compiler/interpreter/Scalars.h"

#include "compiler/interpreter/Elementwise.h"

#include <llvm/ADT/SmallVectorExtras.h>

using namespace mlir;

namespace attnc::interpreter {
namespace {

Comparison comparisonOf(Operation* op) {
  if (auto compare = dyn_cast<arith::CmpIOp>(op)) {
    using enum arith::CmpIPredicate;
    auto is = [&](auto... any) { return ((compare.getPredicate() == any) || ...); };
    return {.less = is(ne, slt, sle, ult, ule),
            .equal = is(eq, sle, sge, ule, uge),
            .greater = is(ne, sgt, sge, ugt, uge),
            .isUnsigned = is(ult, ule, ugt, uge)};
  }
  auto compare = dyn_cast<arith::CmpFOp>(op);
  if (!compare) return {};
  auto holds = [&](float a, float b) {
    return arith::applyCmpPredicate(compare.getPredicate(), APFloat(a), APFloat(b));
  };
  return {holds(0, 1), holds(0, 0), holds(1, 0), holds(0, std::nanf(""))};
}

Array valueOf(arith::ConstantOp op) {
  if (auto real = dyn_cast<FloatAttr>(op.getValue()))
    return Array::ofFloat(real.getValue().convertToFloat());
  return Array::ofInteger(cast<IntegerAttr>(op.getValue()).getValue().getSExtValue(),
                          elementTypeOf(op.getType()));
}

SmallVector<const Array*, 8> arraysOf(ValueRange values, const Scope& scope) {
  return llvm::map_to_vector<8>(values, [&](Value value) { return &scope.array(value); });
}

} // namespace

bool evaluateScalarOp(Operation* op, Scope& scope) {
  if (auto dim = dyn_cast<attn::DimOp>(op)) {
    scope.bind(dim, Array::ofInteger(scope.symbol(dim.getSymbolAttr())));
    return true;
  }
  if (auto lookup = dyn_cast<attn::LookupOp>(op)) {
    scope.bind(lookup,
               lookUp(scope.tensor(lookup.getTable()), arraysOf(lookup.getIndices(), scope)));
    return true;
  }
  if (auto range = dyn_cast<tile::RangeOp>(op)) {
    const auto [low, high] = scope.get<const Summary*>(range.getSummary())
                                 ->range(arraysOf(op->getOperands().drop_front(), scope));
    scope.bind(range.getLow(), low);
    scope.bind(range.getHigh(), high);
    return true;
  }
  const std::optional<attn::ScalarKind> kind = attn::scalarKindOf(op);
  if (!kind) return false;
  const Value result = op->getResult(0);
  if (kind == attn::ScalarKind::Constant) {
    scope.bind(result, valueOf(cast<arith::ConstantOp>(op)));
    return true;
  }
  scope.bind(result, applyElementwise({*kind, elementTypeOf(result.getType()), comparisonOf(op)},
                                      arraysOf(op->getOperands(), scope)));
  return true;
}

Array evaluateRegion(Region& region, ArrayRef<Array> arguments, const Box& box,
                     const Scope& outer) {
  return evaluateResults(region, arguments, box, outer).front();
}

SmallVector<Array, 4> evaluateResults(Region& region, ArrayRef<Array> arguments, const Box& box,
                                      const Scope& outer) {
  Block& body = region.front();
  Scope scope = outer.inner();
  for (auto [argument, value] : llvm::zip_equal(body.getArguments(), arguments))
    scope.bind(argument, value);

  llvm::SmallDenseMap<Value, unsigned, 16> usesLeft; // so that a long region holds few arrays
  for (Operation& op : body.without_terminator()) {
    if (auto index = dyn_cast<attn::IndexOp>(op))
      scope.bind(index, box.positions(static_cast<int>(index.getAxis())));
    else if (!evaluateScalarOp(&op, scope))
      throw errorAt(&op, "can't be in a scalar region");
    for (const Value result : op.getResults()) usesLeft[result] = result.getNumUses();
    for (const Value operand : op.getOperands())
      if (const auto uses = usesLeft.find(operand); uses != usesLeft.end() && --uses->second == 0)
        scope.unbind(operand);
  }
  return llvm::map_to_vector<4>(body.back().getOperands(), [&](Value result) {
    return scope.array(result).broadcast(box.rows(), box.columns());
  });
}

} // namespace attnc::interpreter
