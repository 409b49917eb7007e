#include "compiler/gradient/Tape.h"

#include <mlir/IR/Matchers.h>

using namespace mlir;

namespace attnc::gradient {

attn::TensorType rowsOf(attn::TensorType type) {
  return attn::TensorType::get(type.getContext(), type.getShape().take_front(3),
                               Float32Type::get(type.getContext()));
}

int64_t widthOf(attn::TensorType type) {
  return type.getRank() == 3 ? 1 : type.getDim(attn::kColumn).factor;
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

Value rows(Builder& host, StringRef name, attn::TensorType type, const Element& element) {
  auto op = host.make<attn::RowsOp>(name, type, ArrayRef<int64_t>(), 1);
  fill(op.getBodies()[0], op.getLoc(), 0, element);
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

Value Tape::gradient(Value tensor, Type element) {
  if (!hasGradient(tensor)) return {};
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

int64_t Tape::sharersOf(attn::LookupOp lookup, attn::TensorType domain, ValueRange at) const {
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
  if ((table.getRank() == 3 || (table.getRank() == 4 && table.getDim(attn::kColumn).isStatic())) &&
      groupAlong(attn::kBatch) == 1 && groupAlong(attn::kRow) == 1)
    if (const int64_t group = groupAlong(attn::kHead)) return group;
  throw Refusal{lookup.getLoc(), describe(lookup.getTable()) +
                                     " is a table that many batches, queries or keys look up, and "
                                     "such gradients aren't supported"};
}

std::string Tape::describe(Value tensor) const {
  const auto input = dyn_cast<BlockArgument>(tensor);
  if (!input) return "a computed tensor";
  const Attribute name = attn::GraphOp(graph_).getInputNames()[input.getArgNumber()];
  return "'" + cast<StringAttr>(name).str() + "'";
}

} // namespace attnc::gradient
