#include "compiler/gradient/Tape.h"

#include "compiler/support/Places.h"

#include <mlir/IR/Matchers.h>

using namespace mlir;

namespace attnc::gradient {

bool fitsRows(attn::TensorType type) {
  constexpr int64_t kMostColumns = 1024;
  if (type.getRank() != 4) return type.getRank() == 3 && type.getElementType().isF32();
  return type.getDim(attn::kColumn).isStatic() && widthOf(type) <= kMostColumns;
}

Value read(Builder& b, Value tensor, ValueRange at) {
  if (!tensor) return {};
  const attn::TensorType type = typeOf(tensor);
  return attn::LookupOp::create(b, tensor, at.take_front(type.getRank()),
                                widthOf(type) % 8 == 0 ? 8 : 1);
}

void fill(Region& region, Location location, int floats, const Element& body) {
  Builder b(named("", location), location.getContext());
  Block* block = b.enter(region, {"b", "h", "i", "j"});
  for (int n = 0; n < floats; ++n) block->insertArgument(0U, b.getF32Type(), b.getLoc());
  attn::YieldOp::create(b, orZero(b, body(b, block->getArguments())));
}

bool isNonzero(Location location, int floats, const Element& build) {
  Region scratch;
  bool found = false;
  fill(scratch, location, floats, [&](Builder& b, ValueRange arguments) {
    found = static_cast<bool>(build(b, arguments));
    return Value();
  });
  return found;
}

Value rows(Builder& host, StringRef name, attn::TensorType type, const Element& element) {
  auto op = host.make<attn::RowsOp>(name, type, ArrayRef<int64_t>(), 1);
  fill(op.getBodies()[0], op.getLoc(), 0, element);
  return op;
}

Value zeros(Builder& host, attn::TensorType type) {
  const Element zero = [](Builder& b, ValueRange) { return b.f32(0); };
  if (fitsRows(type)) return rows(host, "zeros", type, zero);
  const auto one =
      attn::TensorType::get(host.getContext(), SmallVector<attn::Dim>(3, {1}), host.getF32Type());
  auto op = host.make<attn::ScatterAddOp>("zeros", type, rows(host, "terms", one, zero), 1);
  fill(op.getPlaces()[0], op.getLoc(), 0,
       [](Builder& b, ValueRange) { return b.integer(0, b.getI64Type()); });
  return op;
}

Value rowSums(Builder& host, StringRef name, attn::TensorType type, int64_t width,
              const Element& term, Value offset) {
  auto op = host.make<attn::RowsOp>(name, rowsOf(type), ArrayRef{width}, 2);
  fill(op.getBodies()[0], op.getLoc(), 0, term);
  fill(op.getBodies()[1], op.getLoc(), 0, [&](Builder& b, ValueRange at) {
    const Value less = read(b, offset, at);
    return minus(b, b.getBlock()->addArgument(b.getF32Type(), b.getLoc()), less);
  });
  return op;
}

Tape::Tape(attn::GraphOp graph, ValueRange wanted)
    : host(graph.getLoc(), graph.getBody()->getTerminator()), graph_(graph),
      active_(wanted.begin(), wanted.end()) {
  for (Operation& op : *graph.getBody())
    op.walk([&](Operation* inner) {
      if (llvm::any_of(inner->getOperands(), [&](Value x) { return isActive(x); }))
        active_.insert_range(op.getResults());
    });
}

void Tape::add(Value tensor, Element term, int64_t group) {
  terms_[tensor].push_back({std::move(term), group, Value()});
}

void Tape::add(Value tensor, Value term) {
  add(
      tensor, [term](Builder& b, ValueRange at) { return read(b, term, at); },
      typeOf(term).getDim(attn::kHead).factor / typeOf(tensor).getDim(attn::kHead).factor);
  terms_[tensor].back().stored = term;
}

void Tape::addByPlace(attn::LookupOp lookup, Value terms) {
  if (dependsOn(lookup, lookup->getBlock()->getArguments().drop_back(4)))
    throw Refusal{lookup.getLoc(), describe(lookup.getTable()) +
                                       " is looked up by the scores' "
                                       "values, and such gradients aren't supported"};
  auto indices = [lookup](Builder& b, ValueRange at) mutable {
    Region& region = *lookup->getParentRegion();
    Values arguments(region.getNumArguments() - 4, b.f32(0));
    llvm::append_range(arguments, at);
    const Inlined body(b, region, arguments);
    Values clamped;
    for (auto [index, dim] : llvm::zip(lookup.getIndices(), lookup.getTable().getType().getShape()))
      clamped.push_back(b.max(b.min(body[index], b.add(b.size(dim), -1)), b.i32(0)));
    return clamped;
  };
  placed_[lookup.getTable()].push_back({terms, indices});
}

void Tape::addByRow(attn::GatherOp gather, Value terms) {
  const int64_t group =
      typeOf(terms).getDim(attn::kHead).factor / gather.getType().getDim(attn::kHead).factor;
  auto indices = [gather, group](Builder& b, ValueRange at) mutable {
    const Place place = placeIn(b, gather, {at[0], b.div(at[1], b.i32(group)), at[2]});
    const Value exists = isInside(b, place, gather.getSource().getType());
    return Values{b.select(exists, place.batch, b.i32(-1)), place.head, place.row, at[3]};
  };
  placed_[gather.getSource()].push_back({terms, indices, /*mayMiss=*/true});
}

Value Tape::scatterAdd(Value table, Type element) {
  const auto all = std::exchange(placed_[table], {});
  placed_.erase(table);
  const attn::TensorType type = typeOf(table);
  auto op = host.make<attn::ScatterAddOp>(
      "gradient", type.withElementType(element),
      llvm::map_to_vector(all, [](const Placed& x) { return x.terms; }), all.size());
  for (auto [n, placed] : llvm::enumerate(all))
    fill(op.getPlaces()[n], op.getLoc(), 0, [&](Builder& b, ValueRange at) {
      const Type i64 = b.getI64Type();
      const Values indices = placed.indices(b, at);
      Value offset = b.integer(0, i64);
      for (auto [index, dim] : llvm::zip(indices, type.getShape()))
        offset = b.add(b.mul(offset, b.convert(b.size(dim), i64)), b.convert(index, i64));
      constexpr int64_t kNowhere = -(int64_t{1} << 62); // nor in any copy of the sums
      return placed.mayMiss
                 ? b.select(b.less(indices[0], b.i32(0)), b.integer(kNowhere, i64), offset)
                 : offset;
    });
  return op;
}

Value Tape::gradient(Value tensor, Type element) {
  if (!hasGradient(tensor)) return {};
  if (placed_.contains(tensor)) {
    const Value total = scatterAdd(tensor, terms_.contains(tensor) ? host.getF32Type() : element);
    if (!terms_.contains(tensor)) return total;
    add(tensor, total);
  }
  const attn::TensorType type = typeOf(tensor).withElementType(element);
  const ArrayRef<Term> terms = terms_[tensor];
  if (terms.size() == 1 && terms[0].stored && terms[0].stored.getType() == type)
    return terms[0].stored;
  return rows(host, "gradient", type, [&](Builder& b, ValueRange at) {
    Value total;
    Values moved(at);
    for (const Term& term : terms)
      for (int64_t member = 0; member < term.group; ++member) {
        moved[attn::kHead] = b.add(b.mul(at[attn::kHead], term.group), member);
        total = plus(b, total, term.element(b, moved));
      }
    return total;
  });
}

int64_t Tape::sharersOf(attn::LookupOp lookup, attn::TensorType domain, ValueRange at) {
  const attn::TensorType table = lookup.getTable().getType();
  auto groupAlong = [&](int axis) -> int64_t {
    const attn::Dim own = table.getDim(axis), all = domain.getDim(axis);
    if (own.symbol != all.symbol || all.factor % own.factor != 0) return 0;
    const int64_t group = all.factor / own.factor;
    const Value index = lookup.getIndices()[axis];
    if (own.isOne() || (group == 1 && index == at[axis])) return group;
    auto quotient = index.getDefiningOp<arith::DivUIOp>();
    APInt divisor;
    return quotient && quotient.getLhs() == at[axis] &&
                   matchPattern(quotient.getRhs(), m_ConstantInt(&divisor)) && divisor == group
               ? group
               : 0;
  };
  return fitsRows(table) && groupAlong(attn::kBatch) == 1 && groupAlong(attn::kRow) == 1
             ? groupAlong(attn::kHead)
             : 0;
}

std::string Tape::describe(Value tensor) const {
  const auto input = dyn_cast<BlockArgument>(tensor);
  if (!input) return "a computed tensor";
  const Attribute name = attn::GraphOp(graph_).getInputNames()[input.getArgNumber()];
  return "'" + cast<StringAttr>(name).str() + "'";
}

} // namespace attnc::gradient
