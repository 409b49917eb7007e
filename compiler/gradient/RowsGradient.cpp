// The gradient of attn.rows. Where y[c] reads x[f(c)], the gradient of x[k] is the sum of
// dy[c] y'[c] over the c with f(c) = k. Those are found by trying every column. A table that
// other rows read too gets its terms by a scatter-add.
#include "compiler/gradient/Sequences.h"

#include <mlir/IR/Matchers.h>

#include <set>

using namespace mlir;

namespace attnc::gradient {
namespace {

constexpr size_t kMaxDistances = 8;

/// Every c - f(c), for the columns c whose result varies with the look-up. None, unless they are
/// few and fixed.
std::set<int64_t> distancesOf(Region& region, int64_t width, attn::LookupOp lookup) {
  const int64_t last = widthOf(lookup.getTable().getType()) - 1;
  if (lookup.getIndices().back() == region.getArguments().back() && width <= last + 1) return {0};
  std::set<int64_t> distances;
  for (int64_t column = 0; column < width; ++column) {
    APInt source;
    const bool varies = isNonzero(lookup.getLoc(), 0, [&](Builder& b, ValueRange at) {
      Inlined body(b, region, {at[0], at[1], at[2], b.i32(column)});
      matchPattern(body[lookup.getIndices().back()], m_ConstantInt(&source));
      return body.derivative(lookup);
    });
    if (!varies) continue;
    if (source.getBitWidth() != 32) return {};
    distances.insert(column - std::clamp<int64_t>(source.getSExtValue(), 0, last));
    if (distances.size() > kMaxDistances) return {};
  }
  return distances;
}

/// Whether it is work on a pool from which rows are chosen. The others may hold anything.
bool feedsChosenRows(attn::RowsOp op) {
  llvm::SetVector<Operation*> later;
  later.insert(op);
  for (size_t n = 0; n < later.size(); ++n)
    for (Operation* user : later[n]->getUsers()) {
      if (auto gather = dyn_cast<attn::GatherOp>(user); gather && gather.getChosen()) return true;
      if (auto reader = user->getParentOfType<attn::RowsOp>()) later.insert(reader);
    }
  return false;
}

} // namespace

void separateReductions(attn::RowsOp op) {
  Builder host(op.getLoc(), op);
  Values reduced;
  auto elementOf = [&](Region& region) {
    return [&](Builder& b, ValueRange at) {
      Values arguments(at);
      for (const Value tensor : reduced) arguments.push_back(read(b, tensor, at));
      return Inlined(b, region, arguments).result();
    };
  };
  for (auto [region, extent] : llvm::zip(op.getBodies(), op.getExtents()))
    reduced.push_back(rowSums(host, "reduced", op.getType(), extent, elementOf(region)));
  if (reduced.empty()) return;
  op.replaceAllUsesWith(rows(host, nameOf(op), op.getType(), elementOf(op.getBodies().back())));
  op.erase();
}

void differentiate(Tape& tape, attn::RowsOp op) {
  Region& region = op.getBodies().front();
  const int64_t width = op.getExtents().empty() ? widthOf(op.getType()) : op.getExtents().front();
  if (width < 0) throw Refusal{op.getLoc(), "a maximum's gradient isn't supported"};
  const Sequences results = Sequences::ofResults(op);
  const Value upstream = tape.gradient(Sequences::stored(op), op.getType().getElementType());

  auto chain = [isPool = feedsChosenRows(op)](Builder& b, Value derivative, Value gradient) {
    const Value product = times(b, derivative, gradient);
    if (!isPool || !product) return product;
    const Value isUnused = b.fold<arith::CmpFOp>(arith::CmpFPredicate::OEQ, gradient, b.f32(0));
    return b.select(isUnused, b.f32(0), product);
  };

  for (attn::LookupOp lookup : region.getOps<attn::LookupOp>()) {
    const Value table = lookup.getTable();
    auto slopeAt = [&](Builder& b, ValueRange at) {
      const Value slope =
          chain(b, Inlined(b, region, at).derivative(lookup), results.read(b, upstream, at));
      if (!results || !slope) return slope;
      return b.select(b.less(at[attn::kRow], results.length()(b, at[attn::kBatch])), slope,
                      b.f32(0));
    };
    if (!tape.isActive(table) || !isNonzero(lookup.getLoc(), 0, slopeAt)) continue;
    const int64_t group =
        results ? 0 : Tape::sharersOf(lookup, op.getType(), region.getArguments());
    const int64_t last = widthOf(table) - 1;
    if (group != 0 && last == 0) {
      tape.add(table, rowSums(tape.host, "rowGradient", op.getType(), width, slopeAt));
      continue;
    }
    const std::set<int64_t> distances =
        group != 0 ? distancesOf(region, width, lookup) : std::set<int64_t>();
    if (distances.empty()) {
      const attn::TensorType sums = rowsOf(op.getType());
      tape.addByPlace(lookup,
                      rows(tape.host, "terms",
                           width == 1 ? sums : resized(sums, attn::kColumn, {width}), slopeAt));
    }
    for (const int64_t distance : distances) {
      auto term = [=, &region](Builder& b, ValueRange at) mutable {
        const Value column = b.add(at[attn::kColumn], distance);
        const Values moved{at[0], at[1], at[2], column};
        Inlined body(b, region, moved);
        const Value source = b.max(b.min(body[lookup.getIndices().back()], b.i32(last)), b.i32(0));
        const Value reads = b.both(b.compare(Builder::Predicate::ult, column, b.i32(width)),
                                   b.equal(source, at[attn::kColumn]));
        const Value slope = chain(b, body.derivative(lookup), read(b, upstream, moved));
        return b.select(reads, orZero(b, slope), b.f32(0));
      };
      tape.add(table, term, group);
    }
  }
}

} // namespace attnc::gradient
