#include "compiler/support/Builder.h"

#include <llvm/ADT/SetVector.h>
#include <mlir/IR/Matchers.h>

using namespace mlir;

namespace attnc {
namespace {

void nameAfter(Block::BlockArgListType arguments, ValueRange sources) {
  for (auto [argument, source] : llvm::zip(arguments, sources)) setName(argument, nameOf(source));
}

} // namespace

Value Builder::integer(int64_t value, Type type) {
  const APInt bits = APInt(64, value, /*isSigned=*/true).trunc(type.getIntOrFloatBitWidth());
  return arith::ConstantOp::create(*this, getIntegerAttr(type, bits));
}

Value Builder::f32(float value) { return arith::ConstantOp::create(*this, getF32FloatAttr(value)); }

Value Builder::size(attn::Dim dim) {
  if (dim.isStatic()) return i32(dim.factor);
  return mul(make<attn::DimOp>(dim.symbol.getValue(), dim.symbol), dim.factor);
}

Value Builder::convert(Value integer, Type type) {
  const unsigned from = integer.getType().getIntOrFloatBitWidth();
  if (from == type.getIntOrFloatBitWidth()) return integer;
  return from < type.getIntOrFloatBitWidth() ? fold<arith::ExtSIOp>(type, integer)
                                             : fold<arith::TruncIOp>(type, integer);
}

Values Builder::branch(Value condition, ValueRange otherwise, function_ref<Values()> body) {
  if (matchPattern(condition, m_One())) return body();
  if (matchPattern(condition, m_Zero())) return otherwise;
  // What the body leaves as it was doesn't pass through the op. So its results aren't known yet,
  // and a draft holds the body, which may look at the ops around it.
  auto draft = scf::IfOp::create(*this, TypeRange(), condition, /*addThenBlock=*/true,
                                 /*addElseBlock=*/false);
  Values results, changed, unchanged;
  {
    const Guard guard(*this);
    setInsertionPointToEnd(draft.thenBlock());
    results = body();
    for (auto [result, before] : llvm::zip_equal(results, otherwise))
      if (result != before) changed.push_back(result), unchanged.push_back(before);
    scf::YieldOp::create(*this, changed);
  }
  auto op = make<scf::IfOp>(changed.size() == 1 ? nameOf(unchanged[0]) : "",
                            ValueRange(changed).getTypes(), condition, /*addThenBlock=*/false,
                            /*addElseBlock=*/!changed.empty());
  op.getThenRegion().takeBody(draft.getThenRegion());
  draft.erase();
  if (changed.empty()) return results;
  const Guard guard(*this);
  setInsertionPointToEnd(op.elseBlock());
  scf::YieldOp::create(*this, unchanged);
  for (unsigned next = 0; auto [result, before] : llvm::zip(results, otherwise))
    if (result != before) result = op.getResult(next++);
  return results;
}

void Builder::when(Value condition, function_ref<void()> body) {
  branch(condition, {}, [&] {
    body();
    return Values();
  });
}

Values Builder::choose(Value condition, function_ref<Values()> yes, function_ref<Values()> no) {
  std::array<Region, 2> sides;
  Values results;
  for (auto [region, side] : llvm::zip(sides, std::array{yes, no})) {
    const Guard guard(*this);
    createBlock(&region);
    results = side();
    scf::YieldOp::create(*this, results);
  }
  auto op = make<scf::IfOp>(results.empty() ? "" : nameOf(results.front()),
                            ValueRange(results).getTypes(), condition, false, false);
  for (auto [target, source] : llvm::zip(op->getRegions(), sides)) target.takeBody(source);
  return op.getResults();
}

Value Builder::columnsOf(Value tile, int64_t first, int64_t count) {
  const tile::Matrix whole = tile::matrixOf(tile);
  return make<tile::SliceOp>("part", tileType(whole.rows, count, whole.elementType), tile, i32(0),
                             i32(first));
}

Values Builder::loop(StringRef indexName, Value begin, Value end, ValueRange initial,
                     function_ref<Values(Value, ValueRange)> body) {
  auto op = scf::ForOp::create(*this, begin, end, i32(1), initial,
                               [](OpBuilder&, Location, Value, ValueRange) {});
  setName(op.getInductionVar(), indexName);
  nameAfter(op.getRegionIterArgs(), initial);
  const Guard guard(*this);
  setInsertionPointToEnd(op.getBody());
  scf::YieldOp::create(*this, body(op.getInductionVar(), op.getRegionIterArgs()));
  return op.getResults();
}

Values Builder::loopWhile(ValueRange initial, function_ref<Values(ValueRange)> body) {
  return branch(initial.back(), initial, [&] {
    return repeat(initial, [&](ValueRange carried) {
      Values next = body(carried);
      next.push_back(next.back());
      return next;
    });
  });
}

Values Builder::repeat(ValueRange initial, function_ref<Values(ValueRange)> body) {
  auto op = scf::WhileOp::create(*this, initial.getTypes(), initial);
  const SmallVector<Location> locations(initial.size(), getLoc());
  const Guard guard(*this);
  Block* before = createBlock(&op.getBefore(), {}, initial.getTypes(), locations);
  nameAfter(before->getArguments(), initial);
  Values next = body(before->getArguments());
  const Value again = next.pop_back_val();
  scf::ConditionOp::create(*this, again, next);
  Block* after = createBlock(&op.getAfter(), {}, initial.getTypes(), locations);
  scf::YieldOp::create(*this, after->getArguments());
  return op.getResults();
}

tile::MapOp Builder::map(StringRef name, ValueRange inputs, ElementFunction body, Type element,
                         Value addend) {
  Region region;
  int64_t rows = 1, columns = 1;
  {
    const Guard guard(*this);
    Block* block = createBlock(&region);
    for (const Value input : inputs) {
      const tile::Matrix matrix = tile::matrixOf(input);
      rows = std::max(rows, matrix.rows);
      columns = std::max(columns, matrix.columns);
      block->addArgument(attn::scalarTypeOf(matrix.elementType), getLoc());
    }
    const Value result = body(block->getArguments());
    if (!element) element = result.getType();
    tile::YieldOp::create(*this, result);
  }
  auto op = make<tile::MapOp>(name.empty() ? "result" : name, tileType(rows, columns, element),
                              addend ? addend.getType() : Type(), inputs, addend);
  op.getBodyRegion().takeBody(region);
  return op;
}

Value Builder::cloneSlice(Value root, Block& block, IRMapping& mapping) {
  llvm::SmallPtrSet<Operation*, 16> needed;
  for (Values pending{root}; !pending.empty();) {
    const Value value = pending.pop_back_val();
    Operation* op = value.getDefiningOp();
    if (op != nullptr && op->getBlock() == &block && !mapping.contains(value) &&
        needed.insert(op).second)
      llvm::append_range(pending, op->getOperands());
  }
  for (Operation& op : block)
    if (needed.contains(&op)) clone(op, mapping);
  return mapping.lookupOrDefault(root);
}

Block* Builder::enter(Region& region, ArrayRef<StringRef> arguments) {
  Block* block = createBlock(&region);
  for (const StringRef name : arguments) block->addArgument(getI32Type(), named(name, getLoc()));
  return block;
}

Values termsOf(Region& mask) {
  llvm::SetVector<Value> all;
  all.insert(yielded(mask));
  for (size_t n = 0; n < all.size(); ++n)
    if (auto both = all[n].getDefiningOp<arith::AndIOp>()) all.insert_range(both->getOperands());
  return llvm::filter_to_vector(all,
                                [](Value term) { return !term.getDefiningOp<arith::AndIOp>(); });
}

bool isPromisedPositive(Value value) {
  const auto input = dyn_cast<BlockArgument>(value);
  auto graph =
      input ? dyn_cast_if_present<attn::GraphOp>(input.getOwner()->getParentOp()) : nullptr;
  return graph && graph.isPositive(input.getArgNumber());
}

bool dependsOn(Value value, ValueRange sources, const IRMapping* replaced) {
  llvm::SmallPtrSet<Operation*, 16> seen;
  for (Values pending{value}; !pending.empty();) {
    const Value next = pending.pop_back_val();
    if (replaced != nullptr && replaced->contains(next)) continue;
    if (llvm::is_contained(sources, next)) return true;
    Operation* op = next.getDefiningOp();
    if (op != nullptr && seen.insert(op).second) llvm::append_range(pending, op->getOperands());
  }
  return false;
}

} // namespace attnc
