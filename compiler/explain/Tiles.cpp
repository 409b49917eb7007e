#include "compiler/explain/Tiles.h"

#include "compiler/analysis/FiniteMasks.h"
#include "compiler/analysis/MaskBounds.h"
#include "compiler/interpreter/Scalars.h"

#include <llvm/ADT/SetVector.h>

#include <set>

using namespace mlir;

namespace attnc {
namespace {

using interpreter::Array;
using interpreter::Scope;

constexpr int64_t kMostJudged = 1024, kMostCells = 64; // along each axis

Scope scalarsOf(attn::GraphOp graph, const interpreter::Symbols& symbols) {
  Scope scope(symbols);
  for (const BlockArgument input : graph.getBody()->getArguments())
    if (const std::optional<double> value = graph.getDefault(input.getArgNumber()))
      scope.bind(input, input.getType().isF32() ? Array::ofFloat(static_cast<float>(*value))
                                                : Array::ofInteger(static_cast<int64_t>(*value)));
  for (Operation& op : *graph.getBody())
    if (llvm::all_of(op.getOperands(), [&](Value x) { return scope.find(x) != nullptr; }))
      interpreter::evaluateScalarOp(&op, scope);
  return scope;
}

/// The tables and scalars that a term of `mask` needs and `known` lacks.
std::set<std::string> missingFor(Value term, Region& mask, const Scope& known) {
  std::set<std::string> names;
  llvm::SetVector<Value> needed;
  needed.insert(term);
  for (size_t n = 0; n < needed.size(); ++n) {
    Value value = needed[n];
    if (known.find(value) != nullptr) continue;
    Operation* op = value.getDefiningOp();
    if (op != nullptr && !isa<attn::TensorType>(value.getType()))
      needed.insert_range(op->getOperands());
    else if (value.getParentRegion() != &mask)
      names.insert(nameOf(value).empty() ? "a computed table" : nameOf(value).str());
  }
  return names;
}

/// Replaces the look-ups in the standard graph's tables of requests by those of a request that is
/// `longest`, which the mask then cuts to its tensors. Gives the tables' names.
std::set<std::string> fillRequests(Builder& b, Region& mask, int64_t longest) {
  std::set<std::string> names;
  for (attn::LookupOp lookup : llvm::make_early_inc_range(mask.getOps<attn::LookupOp>())) {
    const StringRef name = nameOf(lookup.getTable());
    const bool starts = name == "query_starts" || name == "key_starts";
    const bool ends = name == "query_ends" || name == "key_ends" || name == "key_lengths";
    if (!(starts || ends) || !lookup.getType().isInteger(32)) continue;
    names.insert(name.str());
    b.setInsertionPoint(lookup);
    lookup.replaceAllUsesWith(b.i32(starts ? 0 : longest));
    lookup.erase();
  }
  return names;
}

/// Leaves a mask the terms that can be evaluated, and says what the others need.
std::set<std::string> dropUnknownTerms(Builder& b, Region& mask, const Scope& known) {
  Operation& yield = mask.front().back();
  b.setInsertionPoint(&yield);
  std::set<std::string> missing;
  Value rest = b.boolean(true);
  llvm::SetVector<Value> terms;
  terms.insert(yield.getOperand(0));
  for (size_t n = 0; n < terms.size(); ++n) {
    if (auto both = terms[n].getDefiningOp<arith::AndIOp>())
      terms.insert_range(both->getOperands());
    else if (std::set<std::string> names = missingFor(terms[n], mask, known); !names.empty())
      missing.merge(names);
    else
      rest = b.both(terms[n], rest);
  }
  yield.setOperand(0, rest);
  return missing;
}

/// Whether a kernel visits a tile, and whether it then needs no mask.
std::pair<Value, Value> emitTests(Builder& b, Region& mask, RowRange rows, IndexRange keys,
                                  int64_t length) {
  const MaskBounds bounds(mask);
  const MaskBounds::Reach reach = bounds.reach(b, rows, b.i32(length));
  auto beginOf = [&](KeyRange range) { return range.begin ? range.begin : b.i32(0); };
  Value visited =
      b.less(b.max(beginOf(reach.some), keys.first), b.min(reach.some.end, b.add(keys.last, 1)));
  Value whole =
      b.both(b.less(keys.last, reach.all.end), b.negate(b.less(keys.first, beginOf(reach.all))));
  for (const Interval term : bounds.termsOver(b, rows, keys)) {
    visited = b.both(term.high, visited);
    whole = b.both(term.low, whole);
  }
  return {visited, whole};
}

void count(TileMap& map, const std::vector<std::string>& judged) {
  const auto rows = std::ssize(judged), columns = std::ssize(judged[0]);
  const int64_t span = llvm::divideCeil(std::max(rows, columns), kMostCells);
  map.span = span * map.step;
  map.picture.assign(llvm::divideCeil(rows, span), std::string(llvm::divideCeil(columns, span), 0));
  std::vector<bool> isRead(columns);
  for (const std::string& line : judged)
    map.lines.push_back({1.0 * map.step * (columns - llvm::count(line, TileMap::kHidden)),
                         1.0 * map.step * llvm::count(line, TileMap::kMixed)});
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t column = 0; column < columns; ++column) {
      const char tile = judged[row][column];
      ++(tile == TileMap::kHidden    ? map.hidden
         : tile == TileMap::kMixed   ? map.mixed
         : tile == TileMap::kVisible ? map.visible
                                     : map.unknown);
      if (tile != TileMap::kHidden) isRead[column] = true;
      char& cell = map.picture[row / span][column / span];
      cell = cell == 0 || cell == tile ? tile
             : map.dependsOn.empty()   ? TileMap::kMixed
                                       : TileMap::kUnknown;
    }
  map.keyShare = static_cast<double>(llvm::count(isRead, true)) / columns;
}

} // namespace

TileMap judgeTiles(attn::AttentionOp op, const interpreter::Symbols& symbols,
                   const AttentionFacts& facts) {
  const Schedule& schedule = facts.schedule;
  const int packed = schedule.packedHeads != 0 ? facts.problem.group : 1;
  TileMap map{.tileRows = std::max(1, schedule.blockM / packed), .tileColumns = schedule.blockN};
  map.variesByHead = dependsOn(yielded(op.getMask()), op.getMask().getArguments().take_front(2));
  const MaskBounds bounds(op.getMask());
  map.startsAtFirstKey = !bounds.hasBegin() && !bounds.hasRemainder() &&
                         !dependsOn(yielded(op.getScore()), op.getScore().getArguments().back());

  const Scope known = scalarsOf(op->getParentOfType<attn::GraphOp>(), symbols);
  Builder b(op.getLoc(), op.getContext());
  Region mask;
  IRMapping mapping;
  op.getMask().cloneInto(&mask, mapping);
  std::set<std::string> needed = fillRequests(b, mask, std::max(facts.rows, facts.columns));
  map.fillsRequests = !needed.empty();
  needed.merge(dropUnknownTerms(b, mask, known));
  if (maskedExponentOf(op) && !facts.problem.chosen && !facts.problem.keepsBits())
    needed.insert("the scores beside a finite mask");
  llvm::append_range(map.dependsOn, needed);

  const int64_t down = llvm::divideCeil(std::max<int64_t>(facts.rows, 1), map.tileRows);
  const int64_t across = llvm::divideCeil(std::max<int64_t>(facts.columns, 1), map.tileColumns);
  map.step = llvm::divideCeil(std::max(down, across), kMostJudged);
  Region tests;
  Block* code = b.enter(tests, {"row", "column"});
  const Value row = b.mul(code->getArgument(0), map.tileRows * map.step);
  const Value key = b.mul(code->getArgument(1), map.tileColumns * map.step);
  const Value lastRow = b.min(b.add(row, map.tileRows - 1), b.i32(facts.rows - 1));
  const auto [visited, whole] =
      emitTests(b, mask, {b.i32(0), b.i32(0), row, lastRow, map.tileRows},
                {key, b.add(key, map.tileColumns - 1), map.tileColumns}, facts.columns);

  const int64_t columns = llvm::divideCeil(across, map.step);
  std::vector<std::string> judged(llvm::divideCeil(down, map.step));
  for (auto [index, line] : llvm::enumerate(judged)) {
    Scope scope = known.inner();
    scope.bind(code->getArgument(0), Array::ofInteger(static_cast<int64_t>(index)));
    scope.bind(code->getArgument(1), Array::iota(0, 1, columns));
    for (Operation& each : *code) interpreter::evaluateScalarOp(&each, scope);
    const Array isVisited = scope.array(visited).broadcast(1, columns);
    const Array isWhole = scope.array(whole).broadcast(1, columns);
    for (int64_t column = 0; column < columns; ++column)
      line += isVisited.row<int32_t>()[column] == 0 ? TileMap::kHidden
              : !map.dependsOn.empty()              ? TileMap::kUnknown
              : isWhole.row<int32_t>()[column] == 0 ? TileMap::kMixed
                                                    : TileMap::kVisible;
  }
  count(map, judged);
  return map;
}

} // namespace attnc
