// The gradient of attn.rows. Where y[c] reads x[f(c)], the gradient of x[k] is the sum of
// dy[c] y'[c] over the c with f(c) = k. Those are found by trying every column.
#include "compiler/gradient/Tape.h"

#include <mlir/IR/Matchers.h>

#include <set>

using namespace mlir;

namespace attnc::gradient {
namespace {

constexpr size_t kMaxDistances = 8;

/// Whether the region's result varies with what `lookup` reads.
bool matters(Region& region, attn::LookupOp lookup) {
  Region scratch;
  bool varies = false;
  fill(scratch, lookup.getLoc(), 0, [&](Builder& b, ValueRange at) {
    varies = static_cast<bool>(Inlined(b, region, at).derivative(lookup));
    return Value();
  });
  return varies;
}

/// Every c - f(c), for the columns c whose result varies with the look-up.
std::set<int64_t> distancesOf(Tape& tape, Region& region, int64_t width, attn::LookupOp lookup) {
  const int64_t last = widthOf(lookup.getTable().getType()) - 1;
  if (lookup.getIndices().back() == region.getArguments().back() && width <= last + 1) return {0};
  std::set<int64_t> distances;
  for (int64_t column = 0; column < width; ++column) {
    Region scratch;
    fill(scratch, lookup.getLoc(), 0, [&](Builder& b, ValueRange at) {
      Inlined body(b, region, {at[0], at[1], at[2], b.i32(column)});
      if (!body.derivative(lookup)) return Value();
      APInt source;
      if (matchPattern(body[lookup.getIndices().back()], m_ConstantInt(&source)))
        distances.insert(column - std::clamp<int64_t>(source.getSExtValue(), 0, last));
      if (source.getBitWidth() != 32 || distances.size() > kMaxDistances)
        throw Refusal{lookup.getLoc(), "the columns of " + tape.describe(lookup.getTable()) +
                                           " must move by at most 8 fixed distances"};
      return Value();
    });
  }
  return distances;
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
  const Value upstream = tape.gradient(op, op.getType().getElementType());

  for (attn::LookupOp lookup : region.getOps<attn::LookupOp>()) {
    const Value table = lookup.getTable();
    if (!tape.isActive(table) || !matters(region, lookup)) continue;
    const int64_t group = tape.sharersOf(lookup, op.getType(), region.getArguments());
    const int64_t last = widthOf(typeOf(table)) - 1;
    if (last == 0) {
      const Value sums =
          rowSums(tape.host, "rowGradient", op.getType(), width, [&](Builder& b, ValueRange at) {
            return times(b, Inlined(b, region, at).derivative(lookup), read(b, upstream, at));
          });
      tape.add(table, sums);
      continue;
    }
    for (const int64_t distance : distancesOf(tape, region, width, lookup)) {
      auto term = [=, &region](Builder& b, ValueRange at) mutable {
        const Value column = b.add(at[attn::kColumn], distance);
        const Values moved{at[0], at[1], at[2], column};
        Inlined body(b, region, moved);
        const Value source = b.max(b.min(body[lookup.getIndices().back()], b.i32(last)), b.i32(0));
        const Value reads = b.both(b.compare(Builder::Predicate::ult, column, b.i32(width)),
                                   b.equal(source, at[attn::kColumn]));
        const Value slope = times(b, body.derivative(lookup), read(b, upstream, moved));
        return b.select(reads, orZero(b, slope), b.f32(0));
      };
      tape.add(table, term, group);
    }
  }
}

} // namespace attnc::gradient
