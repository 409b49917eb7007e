#include "compiler/interpreter/Task.h"

#include "compiler/interpreter/Scalars.h"

using namespace mlir;

namespace attnc::interpreter {

Task::Task(Block& body, const Scope& outer, ArrayRef<int64_t> arguments, std::string who)
    : scope_(outer.inner()), next_(body.empty() ? nullptr : &body.front()), who_(std::move(who)) {
  for (auto [argument, value] : llvm::zip(body.getArguments(), arguments))
    scope_.bind(argument, Array::ofInteger(value));
}

bool Task::run() {
  bool advanced = false;
  try {
    while (next_ && step(next_)) advanced = true;
  } catch (const Fault& fault) {
    throw errorAt(next_, fault.what(), who_);
  }
  return advanced;
}

bool Task::step(Operation* op) {
  if (auto loop = dyn_cast<scf::ForOp>(op)) {
    iterate(loop, loop.getInitArgs(), true);
  } else if (auto loop = dyn_cast<scf::WhileOp>(op)) {
    enter(loop.getBefore(), loop.getInits());
  } else if (auto branch = dyn_cast<scf::IfOp>(op)) {
    Region& taken =
        scope_.integer(branch.getCondition()) ? branch.getThenRegion() : branch.getElseRegion();
    if (taken.empty())
      leave(op, {});
    else
      enter(taken, {});
  } else if (auto test = dyn_cast<scf::ConditionOp>(op)) {
    if (scope_.integer(test.getCondition()))
      enter(test.getParentOp().getAfter(), test.getArgs());
    else
      leave(op->getParentOp(), test.getArgs());
  } else if (isa<scf::YieldOp>(op)) {
    Operation* parent = op->getParentOp();
    if (auto counted = dyn_cast<scf::ForOp>(parent))
      iterate(counted, op->getOperands(), false);
    else if (auto open = dyn_cast<scf::WhileOp>(parent))
      enter(open.getBefore(), op->getOperands());
    else
      leave(parent, op->getOperands());
  } else {
    if (!evaluateScalarOp(op, scope_) && !execute(op)) return false;
    next_ = op->getNextNode();
  }
  return true;
}

void Task::forward(ValueRange from, ValueRange to) {
  SmallVector<Item, 8> items; // A loop may swap the values that it carries.
  for (const Value value : from) items.push_back(scope_.item(value));
  for (auto [value, item] : llvm::zip_equal(to, items)) scope_.bind(value, std::move(item));
}

void Task::enter(Region& region, ValueRange arguments) {
  forward(arguments, region.getArguments().take_back(arguments.size()));
  next_ = &region.front().front();
}

void Task::leave(Operation* op, ValueRange results) {
  forward(results, op->getResults());
  next_ = op->getNextNode();
}

void Task::iterate(scf::ForOp loop, ValueRange carried, bool first) {
  const int64_t step = scope_.integer(loop.getStep()), end = scope_.integer(loop.getUpperBound());
  if (step <= 0) throw Fault("has a step of {}; it must be positive", step);
  const Value counter = loop.getInductionVar();
  const int64_t from = scope_.integer(first ? loop.getLowerBound() : counter);
  if (loop.getUnsignedCmp() && (from < 0 || end < 0))
    throw Fault("has an unsigned bound that is too large to be signed");
  int64_t index = from;
  if ((!first && llvm::AddOverflow(from, step, index)) || index >= end) return leave(loop, carried);
  enter(loop.getRegion(), carried);
  scope_.bind(counter, Array::ofInteger(index, elementTypeOf(counter.getType())));
}

} // namespace attnc::interpreter
