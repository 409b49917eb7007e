#include "compiler/fusion/Reader.h"

#include <llvm/Support/SaveAndRestore.h>

using namespace mlir;

namespace attnc::fusion {
namespace {

constexpr int kMaxDepth = 200;

void checkDepth(int depth, Value value) {
  if (depth > kMaxDepth)
    throw Refusal{value.getLoc(),
                  "the graph is too deep: a result may follow from 200 ops in a row"};
}

} // namespace

Expr Reader::element(Value tensor) {
  const Expr e = at(tensor, plainIndices(pool_, typeOf(tensor), kColumn));
  return dropShifts(pool_, e, shifts_);
}

Expr Reader::at(Value tensor, Exprs indices) {
  const attn::TensorType type = typeOf(tensor);
  Operation* op = tensor.getDefiningOp();
  // A single key is still told from a row-level value by its index.
  for (auto [dim, index] : llvm::zip(type.getShape(), indices))
    if (dim.isOne() && (isLeaf(tensor) || index != pool_.index(kKey))) index = pool_.integer(0);
  if (isLeaf(tensor))
    return pool_.make({.kind = Node::Kind::Element,
                       .type = attn::scalarTypeOf(type.getElementType()),
                       .operands = indices,
                       .value = tensor});

  const std::pair key(tensor.getAsOpaquePointer(), indices);
  if (const auto found = elements_.find(key); found != elements_.end()) return found->second;
  const llvm::SaveAndRestore deeper(depth_, depth_ + 1);
  checkDepth(depth_, tensor);
  pool_.setLocation(op->getLoc());
  return elements_[key] = compute(op, indices);
}

Expr Reader::compute(Operation* op, const Exprs& indices) {
  auto input = [&](Value tensor) {
    Exprs own = indices;
    if (typeOf(tensor).getShape().back() != typeOf(op->getResult(0)).getShape().back())
      own.back() = pool_.integer(0); // broadcast
    return at(tensor, own);
  };
  if (auto map = dyn_cast<attn::MapOp>(op))
    return evaluate(map.getBodyRegion(), llvm::map_to_vector(map.getInputs(), input), indices);
  if (auto mask = dyn_cast<attn::MaskOp>(op))
    return pool_.scalar(Op::Select, {evaluate(mask.getBodyRegion(), indices, indices),
                                     input(mask.getInput()), pool_.real(-INFINITY)});
  if (auto cast = dyn_cast<attn::CastOp>(op)) return input(cast.getInput());
  if (auto concat = dyn_cast<attn::ConcatOp>(op)) return concatenated(concat, indices);

  Exprs moved = indices;
  auto integer = [&](uint64_t number) { return pool_.integer(static_cast<int64_t>(number)); };
  if (auto repeat = dyn_cast<attn::RepeatHeadsOp>(op)) {
    moved[attn::kHead] =
        pool_.scalar(Op::DivUI, {indices[attn::kHead], integer(repeat.getCount())});
    return at(repeat.getInput(), moved);
  }
  if (auto slice = dyn_cast<attn::SliceOp>(op)) {
    moved.back() =
        pool_.scalar(Op::AddI, {pool_.scalar(Op::MulI, {indices.back(), integer(slice.getStep())}),
                                integer(slice.getFrom())});
    return at(slice.getInput(), moved);
  }
  if (auto matmul = dyn_cast<attn::MatmulOp>(op);
      (matmul && matmul.getTransposeB()) || isa<attn::SumHeadsOp>(op))
    return pool_.make({.kind = Node::Kind::Product,
                       .type = pool_.real(0)->type,
                       .operands = indices,
                       .value = op->getResult(0)});
  return reduced(op, indices);
}

Expr Reader::concatenated(attn::ConcatOp op, Exprs indices) {
  const Expr column = indices.back(),
             count = pool_.integer(static_cast<int64_t>(op.getInputs().size()));
  Expr result = nullptr;
  int64_t first = 0;
  for (auto [n, input] : llvm::enumerate(op.getInputs())) {
    Expr chosen = nullptr;
    if (op.getInterleaved()) {
      indices.back() = pool_.scalar(Op::FloorDivSI, {column, count});
      chosen = pool_.compare(arith::CmpIPredicate::eq, pool_.scalar(Op::Remainder, {column, count}),
                             pool_.integer(static_cast<int64_t>(n)));
    } else {
      indices.back() = pool_.scalar(Op::AddI, {column, pool_.integer(-first)});
      chosen = pool_.compare(arith::CmpIPredicate::sge, column, pool_.integer(first));
      first += typeOf(input).getShape().back().factor;
    }
    const Expr piece = at(input, indices);
    result = result == nullptr ? piece : pool_.scalar(Op::Select, {chosen, piece, result});
  }
  return result;
}

/// Works out a reduction at the plain indices, and then moves it to `indices`.
Expr Reader::reduced(Operation* op, Exprs indices) {
  if (!isa<attn::MatmulOp, attn::SoftmaxOp, attn::LogSumExpOp, attn::SumOp, attn::MaxOp,
           attn::KthLargestOp>(op))
    throw Refusal{op->getLoc(), "this op is of a later stage, which can't be mixed with stage 1"};
  const attn::TensorType domain = typeOf(op->getOperand(0));
  if (domain.getRank() != 4)
    throw Refusal{op->getLoc(), "a reduction needs a [batch, heads, rows, columns] tensor"};
  const Expr e = at(op->getOperand(0), plainIndices(pool_, domain, kKey));
  Streaming row(pool_, op->getOperand(0), op->getLoc(), shifts_);
  Expr result = nullptr;
  if (auto matmul = dyn_cast<attn::MatmulOp>(op))
    result = row.times(e, matmul.getB(), matmul.getType());
  else if (auto kth = dyn_cast<attn::KthLargestOp>(op))
    result = row.kthLargest(e, scalar(kth.getK(), outer_));
  else if (isa<attn::SoftmaxOp>(op))
    result = row.softmax(e);
  else if (isa<attn::LogSumExpOp>(op))
    result = row.logSumExp(e);
  else if (auto max = dyn_cast<attn::MaxOp>(op))
    result = row.max(e, /*ignoresNan=*/!max.getPropagateNan());
  else
    result = row.sum(e);

  return pool_.rewrite(result, [&](Expr x) -> Expr {
    if (x->kind != Node::Kind::Index) return nullptr;
    return indices[std::min<size_t>(llvm::countr_zero(x->uses), indices.size() - 1)];
  });
}

Expr Reader::evaluate(Region& region, ArrayRef<Expr> arguments, const Exprs& indices) {
  Scope scope;
  for (auto [formal, actual] : llvm::zip(region.getArguments(), arguments)) scope[formal] = actual;
  for (Operation& op : region.front().without_terminator()) {
    auto index = dyn_cast<attn::IndexOp>(op);
    const Expr e = index ? indices[index.getAxis()] : scalar(op.getResult(0), scope);
    scope[op.getResult(0)] = e;
  }
  return scalar(region.front().back().getOperand(0), scope);
}

Expr Reader::size(attn::Dim dim, Operation* user) {
  if (dim.isStatic()) return pool_.integer(dim.factor);
  Value& symbol = symbols_[dim.symbol];
  if (!symbol) {
    auto graph = user->getParentOfType<attn::GraphOp>();
    Builder b(graph.getLoc(), graph.getBody(), graph.getBody()->begin());
    symbol = b.size({1, dim.symbol});
  }
  const Expr e = pool_.make({.kind = Node::Kind::Outer, .type = symbol.getType(), .value = symbol});
  return pool_.scalar(Op::MulI, {e, pool_.integer(dim.factor)});
}

Expr Reader::lookup(attn::LookupOp op, Exprs indices) {
  if (isa<BlockArgument>(op.getTable()))
    return pool_.make({.kind = Node::Kind::Lookup,
                       .type = op.getType(),
                       .operands = indices,
                       .value = op.getTable()});
  for (auto [dim, index] : llvm::zip(op.getTable().getType().getShape(), indices)) {
    auto map = dyn_cast<attn::MapOp>(op->getParentOp());
    auto position = op.getIndices()[&index - indices.begin()].getDefiningOp<attn::IndexOp>();
    if (position && map.getType().getDim(static_cast<int64_t>(position.getAxis())) == dim) continue;
    const Expr last = pool_.scalar(Op::AddI, {size(dim, op), pool_.integer(-1)});
    index = pool_.scalar(Op::MaxSI, {pool_.scalar(Op::MinSI, {index, last}), pool_.integer(0)});
  }
  return at(op.getTable(), indices);
}

Expr Reader::scalar(Value value, Scope& scope) {
  if (const Expr known = scope.lookup(value)) return known;
  Operation* op = value.getDefiningOp();
  if (op == nullptr)
    return pool_.make({.kind = Node::Kind::Outer, .type = value.getType(), .value = value});
  if (auto constant = dyn_cast<arith::ConstantOp>(op)) return pool_.constant(constant.getValue());
  if (auto dim = dyn_cast<attn::DimOp>(op)) return size({1, dim.getSymbolAttr()}, op);

  const llvm::SaveAndRestore deeper(depth_, depth_ + 1);
  checkDepth(depth_, value);
  auto operands = [&](ValueRange values) {
    return llvm::map_to_vector<4>(values, [&](Value operand) { return scalar(operand, scope); });
  };
  const std::optional<Op> kind = attn::scalarKindOf(op);
  auto table = dyn_cast<attn::LookupOp>(op);
  if (!kind && !table) throw Refusal{op->getLoc(), "this op is of a later stage"};
  const Expr e = kind ? pool_.scalar(*kind, operands(op->getOperands()), value.getType(),
                                     op->getAttr("predicate"))
                      : lookup(table, operands(table.getIndices()));
  return scope[value] = e;
}

} // namespace attnc::fusion
