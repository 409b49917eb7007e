#include "compiler/schedule/KernelParts.h"

#include "compiler/support/Places.h"

#include "dialect/attn/ScalarOps.h"

#include <llvm/ADT/SetVector.h>
#include <mlir/Dialect/Utils/StaticValueUtils.h>
#include <mlir/Transforms/RegionUtils.h>

using namespace mlir;

namespace attnc {
namespace {

/// With what its regions take from outside.
llvm::SetVector<Value> inputsOf(Operation* op) {
  llvm::SetVector<Value> inputs(op->operand_begin(), op->operand_end());
  getUsedValuesDefinedAbove(op->getRegions(), inputs);
  return inputs;
}

LogicalResult refuse(Operation* op, StringRef rule) {
  return op->emitOpError("can't be scheduled: ") << rule;
}

/// An iteration that stands in an scf.if, which otherwise passes the carried values on, loses that.
void extractFilter(KernelParts& parts) {
  Operation* end = parts.loop.getBody()->getTerminator();
  auto branch = dyn_cast_if_present<scf::IfOp>(end->getPrevNode());
  if (!branch || branch.getNumResults() == 0 ||
      !llvm::equal(branch.getResults(), end->getOperands()) ||
      !parts.isPlainScalar(branch.getCondition()))
    return;
  // Folding swaps the sides of a branch on a negation.
  Block *iteration = branch.thenBlock(), *idle = branch.elseBlock();
  const bool swapped = llvm::hasSingleElement(*iteration);
  if (swapped) std::swap(iteration, idle);
  if (!llvm::hasSingleElement(*idle) ||
      !llvm::equal(idle->back().getOperands(), parts.loop.getRegionIterArgs()) ||
      iteration->getOps<tile::LoadOp>().empty())
    return;
  parts.filter = swapped ? Builder(branch.getLoc(), branch).negate(branch.getCondition())
                         : branch.getCondition();
  end->setOperands(iteration->back().getOperands());
  for (Operation& op : llvm::make_early_inc_range(iteration->without_terminator()))
    op.moveBefore(end);
  branch.erase();
}

/// Notes the values from before the loop that a streamed load's `index` uses. False if one of
/// them is a row itself.
bool notePlacing(KernelParts& parts, Value index) {
  const ValueRange rows = parts.items.getBody()->getArguments().drop_front(2);
  llvm::SetVector<Value> sources;
  sources.insert(index);
  for (size_t n = 0; n < sources.size(); ++n) {
    Value value = sources[n];
    if (llvm::is_contained(rows, value)) return false;
    Operation* op = value.getDefiningOp();
    if (op != nullptr && op->getBlock() == parts.loop.getBody())
      sources.insert_range(op->getOperands());
    else if (dependsOn(value, rows) && !llvm::is_contained(parts.placing, value))
      parts.placing.push_back(value);
  }
  return true;
}

LogicalResult sortLoad(KernelParts& parts, tile::LoadOp load) {
  Block* item = parts.items.getBody();
  const bool streams = load->getBlock() == parts.loop.getBody();
  if (!streams && (load->getBlock() != item || !load->isBeforeInBlock(parts.loop)))
    return refuse(load, "a load stands before the loop or directly in it");
  const ValueRange rows = item->getArguments().drop_front(2);
  for (const Value index : load->getOperands().drop_front())
    if (!parts.isPlainScalar(index) ||
        (streams ? !notePlacing(parts, index) : dependsOn(index, rows) && index != load.getRow()))
      return refuse(load, "its place must follow from the batch, the head and the loop's index");
  auto shifted = load.getRow().getDefiningOp<arith::AddIOp>();
  const bool ownRows =
      load.getRow() == rows.front() ||
      (shifted && shifted.getRhs() == rows.front() && !dependsOn(shifted.getLhs(), rows));
  if (!streams &&
      (!ownRows || load.getType().getRows() != static_cast<int64_t>(parts.items.getStep())))
    return refuse(load, "a load before the loop reads exactly the item's rows");

  auto isMultiplied = [&](OpOperand& use) {
    if (isa<tile::AddProductOp>(use.getOwner())) return !streams && use.getOperandNumber() == 1;
    return isa<tile::MatmulOp>(use.getOwner()) && use.getOperandNumber() == (streams ? 1U : 0U);
  };
  auto isSlicedForThat = [&](Operation* user) {
    return streams && isa<tile::SliceOp>(user) && user->getBlock() == load->getBlock() &&
           llvm::all_of(user->getUses(), isMultiplied);
  };
  if (!llvm::all_of(load->getUses(), [&](OpOperand& use) {
        return isMultiplied(use) || isSlicedForThat(use.getOwner());
      }))
    return refuse(load, "what is loaded goes only to matmuls: as `a` before the loop, `b` in it");
  (streams ? parts.streamed : parts.stationary).push_back(load);
  return success();
}

/// Clones the ops before the loop that `value` is computed from. Unused clones are dropped later.
void cloneFromItem(Builder& b, const KernelParts& parts, Value value, IRMapping& mapping) {
  llvm::SetVector<Value> needed;
  needed.insert(value);
  for (size_t n = 0; n < needed.size(); ++n)
    if (Operation* op = needed[n].getDefiningOp();
        op != nullptr && parts.kernel->isProperAncestor(op))
      needed.insert_range(inputsOf(op));
  for (Operation& op : llvm::make_range(parts.loop->getBlock()->begin(), parts.loop->getIterator()))
    if (llvm::any_of(op.getResults(), [&](Value x) { return needed.contains(x); }))
      b.clone(op, mapping);
}

} // namespace

std::optional<KernelParts> KernelParts::of(tile::KernelOp kernel) {
  KernelParts parts{.kernel = kernel};
  if (llvm::hasSingleElement(*kernel.getBody()))
    parts.items = dyn_cast<tile::ItemsOp>(kernel.getBody()->front());
  auto multiplies = [](Operation* op) {
    return WalkResult(failure(isa<tile::LoadOp, tile::MatmulOp, tile::AddProductOp>(op)));
  };
  if (parts.items && !parts.items.walk(multiplies).wasInterrupted()) return parts;
  if (parts.items && llvm::hasSingleElement(parts.items.getOps<scf::ForOp>()))
    parts.loop = *parts.items.getOps<scf::ForOp>().begin();
  if (!parts.loop || !isOneInteger(parts.loop.getStep()) ||
      !parts.loop.getInductionVar().getType().isInteger(32) ||
      !parts.isPlainScalar(parts.loop.getLowerBound()) ||
      !parts.isPlainScalar(parts.loop.getUpperBound())) {
    (void)refuse(kernel, "it must hold one tile.items, and that one i32 scf.for in steps of 1");
    return std::nullopt;
  }
  extractFilter(parts);
  const WalkResult walk = parts.items.walk([&](Operation* op) -> WalkResult {
    if (auto load = dyn_cast<tile::LoadOp>(op)) return sortLoad(parts, load);
    if (auto dqProduct = dyn_cast<tile::AddProductOp>(op)) parts.dqProducts.push_back(dqProduct);
    if (isa<tile::PromoteOp, tile::AddOuterOp>(op))
      parts.outerColumns = std::max(parts.outerColumns, tile::matrixOf(op->getResult(0)).columns);
    auto matmul = dyn_cast<tile::MatmulOp>(op);
    if (!matmul) return success();
    if (op->getBlock() != parts.loop.getBody() ||
        !llvm::is_contained(parts.streamed, loadOf(matmul.getB())))
      return refuse(op, "a matmul stands directly in the loop, and its `b` is loaded there");
    parts.holdsBlocks |= loadOf(matmul.getB()) != parts.streamed.back();
    parts.matmuls.push_back(matmul);
    return success();
  });
  if (walk.wasInterrupted()) return std::nullopt;
  if (!parts.stationary.empty() && !parts.streamed.empty()) return parts;
  (void)refuse(kernel, "it must load an operand before its loop, and another in it");
  return std::nullopt;
}

tile::LoadOp KernelParts::loadOf(Value matrix) {
  if (auto slice = matrix.getDefiningOp<tile::SliceOp>()) matrix = slice.getInput();
  return matrix.getDefiningOp<tile::LoadOp>();
}

bool KernelParts::testsForFirst(Operation& op) const {
  auto test = dyn_cast<arith::CmpIOp>(op);
  scf::ForOp iterations = loop;
  return test && test.getPredicate() == arith::CmpIPredicate::eq &&
         test.getLhs() == iterations.getInductionVar() &&
         test.getRhs() == iterations.getLowerBound();
}

bool KernelParts::isPlainScalar(Value value) const {
  llvm::SmallPtrSet<Operation*, 16> seen;
  for (Values pending{value}; !pending.empty();) {
    const Value next = pending.pop_back_val();
    Operation* op = next.getDefiningOp();
    if (llvm::is_contained(scf::ForOp(loop).getRegionIterArgs(), next)) return false;
    if (op == nullptr || !kernel->isAncestor(op) || !seen.insert(op).second) continue;
    if (!attn::scalarKindOf(op) && !isa<attn::DimOp, attn::LookupOp, tile::RangeOp, tile::LeastOp,
                                        tile::SeekOp, tile::EntryOp>(op))
      return false;
    llvm::append_range(pending, inputsOf(op));
  }
  return true;
}

Values KernelParts::seekAfter(Builder& b, Item item, ValueRange last, Value end) const {
  IRMapping mapping = at(item);
  cloneFromItem(b, *this, filter, mapping);
  auto op = b.make<tile::SeekOnOp>("nextBlock", last[1], last[2], end);
  const Builder::Guard guard(b);
  Block& body = loop->getRegion(0).front();
  mapping.map(body.getArgument(0), b.enter(op.getBodyRegion(), {"block"})->getArgument(0));
  tile::YieldOp::create(b, b.cloneSlice(filter, body, mapping));
  return op.getResults();
}

Values KernelParts::firstIteration(Builder& b, Item item, Value end) const {
  const Value begin = recompute(b, scf::ForOp(loop).getLowerBound(), at(item));
  return filter ? seekAfter(b, item, {begin, begin, b.i32(0)}, end) : Values{begin};
}

Value KernelParts::recompute(Builder& b, Value value, IRMapping mapping) const {
  cloneFromItem(b, *this, value, mapping);
  return b.cloneSlice(value, loop->getRegion(0).front(), mapping);
}

IRMapping KernelParts::scalarsOf(Builder& b, Item item) const {
  IRMapping mapping = at(item);
  for (Operation& op : llvm::make_range(loop->getBlock()->begin(), loop->getIterator()))
    if (op.getNumResults() > 0 && isPlainScalar(op.getResult(0))) b.clone(op, mapping);
  return mapping;
}

IRMapping KernelParts::at(Item item, Value iteration) const {
  IRMapping mapping;
  mapping.map(loop->getBlock()->getArguments(), item.values());
  if (iteration) mapping.map(loop->getRegion(0).getArgument(0), iteration);
  return mapping;
}

void KernelParts::prepareAfter(Builder& b, tile::LoadOp load, Item item, Value iteration,
                               Value end) const {
  if (filter || load.getBounds().empty() || !isSlowToFind(load.getSource())) return;
  const Value next = b.add(iteration, 1);
  b.when(b.less(next, end), [&] {
    const Values x = coordinates(b, load, at(item, next));
    tile::PrefetchRowsOp::create(b, load.getSource(), x[0], x[1], x[2], x[3], x[4],
                                 load.getType().getRows());
  });
}

Values KernelParts::coordinates(Builder& b, tile::LoadOp load, const IRMapping& mapping) const {
  return llvm::map_to_vector(load->getOperands().drop_front(),
                             [&](Value index) { return recompute(b, index, mapping); });
}

tile::SharedType sharedTypeOf(tile::LoadOp load, int64_t rows) {
  const tile::Matrix matrix = tile::matrixOf(load.getType());
  return tile::SharedType::get(load.getContext(), rows != 0 ? rows : matrix.rows, matrix.columns,
                               matrix.elementType);
}

} // namespace attnc
