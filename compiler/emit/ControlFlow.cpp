// Loops, branches and lambdas. What they carry becomes variables.
#include "compiler/emit/Statements.h"
#include "compiler/support/Names.h"

using namespace mlir;

namespace attnc {
namespace {

void assign(Source& out, ValueRange variables, ValueRange values) {
  SmallVector<std::string> names, texts;
  for (auto [variable, value] : llvm::zip(variables, values)) {
    std::string text = out[value];
    if (text == out[variable]) continue;
    if (llvm::is_contained(names, text)) { // an assignment before this one would overwrite it
      const std::string copy = out.fresh(text);
      out.line("const auto {} = {};", copy, text);
      text = copy;
    }
    names.push_back(out[variable]);
    texts.push_back(text);
  }
  for (auto [name, text] : llvm::zip(names, texts)) out.line("{} = {};", name, text);
}

void declareVariable(Source& out, Value variable, StringRef name, Value initial) {
  const std::string value = initial ? " = " + out[initial] : "";
  out.bind(variable, out.fresh(name));
  out.line("{} {}{};", cppType(variable.getType()), out[variable], value);
}

void declareVariables(Source& out, ValueRange variables, ValueRange initial) {
  for (auto [variable, value] : llvm::zip(variables, initial))
    declareVariable(out, variable, nameOf(nameOf(variable).empty() ? value : variable), value);
}

void alias(Source& out, ValueRange values, ValueRange variables) {
  for (auto [value, variable] : llvm::zip(values, variables)) out.bind(value, out[variable]);
}

void emitFor(Source& out, scf::ForOp op) {
  declareVariables(out, op.getRegionIterArgs(), op.getInitArgs());
  out.open("NO_UNROLL for ({0} {1} = {2}; {1} < {3}; {1} += {4}) {{",
           cppType(op.getInductionVar().getType()), out.declare(op.getInductionVar(), "i"),
           out[op.getLowerBound()], out.operand(op.getUpperBound()), out[op.getStep()]);
  out.adopt(out[op.getInductionVar()]);
  emitBlock(out, *op.getBody());
  assign(out, op.getRegionIterArgs(), op.getYieldedValues());
  out.close();
  alias(out, op.getResults(), op.getRegionIterArgs());
}

void emitIf(Source& out, scf::IfOp op) {
  // An else branch that only yields gives the variables their first values instead.
  const bool hasElse = op.elseBlock() != nullptr && !op.elseBlock()->without_terminator().empty();
  for (auto [n, result] : llvm::enumerate(op.getResults()))
    declareVariable(out, result, nameThrough(op.thenYield().getOperand(n)),
                    hasElse ? Value() : op.elseYield().getOperand(n));
  out.open("if ({}) {{", out[op.getCondition()]);
  emitBlock(out, *op.thenBlock());
  assign(out, op.getResults(), op.thenYield().getOperands());
  if (hasElse) {
    out.close("} else {");
    emitBlock(out, *op.elseBlock());
    assign(out, op.getResults(), op.elseYield().getOperands());
  }
  out.close();
}

void emitWhile(Source& out, scf::WhileOp op) {
  const ValueRange before = op.getBeforeArguments(), after = op.getAfterArguments();
  const bool testsAtEnd = op.getAfterBody()->without_terminator().empty() &&
                          llvm::equal(op.getYieldOp().getOperands(), after);
  declareVariables(out, before, op.getInits());
  if (testsAtEnd)
    alias(out, after, before);
  else
    for (const Value variable : after) declareVariable(out, variable, nameOf(variable), Value());

  const std::string again = out.fresh("again");
  out.open("NO_UNROLL for (bool {0} = true; {0};) {{", again);
  // If a mask that NVRTC can fold left part of a product unused, ptxas would serialize the matmuls.
  for (auto [variable, initial] : llvm::zip(before, op.getInits()))
    if (initial.getDefiningOp<tile::WaitOp>()) out.line("pin({});", out[variable]);
  emitBlock(out, *op.getBeforeBody());
  out.line("{} = {};", again, out[op.getConditionOp().getCondition()]);
  assign(out, after, op.getConditionOp().getArgs());
  if (!testsAtEnd) {
    out.line("if (!{}) break;", again);
    emitBlock(out, *op.getAfterBody());
    assign(out, before, op.getYieldOp().getOperands());
  }
  out.close();
  alias(out, op.getResults(), after);
}

} // namespace

void emitOp(Source& out, Operation* op) {
  if (emitLayoutOp(out, op) || emitListOp(out, op) || emitSumOp(out, op) || emitNarrowOp(out, op) ||
      emitSelectionOp(out, op))
    return;
  if (auto loop = dyn_cast<scf::ForOp>(op))
    emitFor(out, loop);
  else if (auto branch = dyn_cast<scf::IfOp>(op))
    emitIf(out, branch);
  else if (auto repeat = dyn_cast<scf::WhileOp>(op))
    emitWhile(out, repeat);
  else if (isa<tile::TileDialect>(op->getDialect()) || isa<attn::LookupOp>(op))
    emitTileOp(out, op);
  else
    emitScalar(out, op);
}

void emitLambda(Source& out, const std::string& start, Block& body, const std::string& end) {
  // The parameters' names belong to the lambda's scope, which opens only after they are written.
  Source::Names names, parameters;
  for (const BlockArgument argument : body.getArguments()) {
    names.push_back(out.declare(argument, std::string(1, "xyzw"[argument.getArgNumber() % 4])));
    parameters.push_back(cppType(argument.getType()) + " " + names.back());
  }
  out.open("{}[&]({}) {{", start, fmt::join(parameters, ", "));
  out.adopt(names);
  emitBlock(out, body);
  if (isa<attn::PlaceOp>(body.back()))
    out.line("return Place{{{}}};", out.list(body.back().getOperands()));
  else
    out.line("return {};", out[body.back().getOperand(0)]);
  out.close("}" + end);
}

void emitBlock(Source& out, Block& block) {
  for (Operation& op : block)
    if (!op.hasTrait<OpTrait::IsTerminator>()) emitOp(out, &op);
}

} // namespace attnc
