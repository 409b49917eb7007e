// Writes an attn.top_k or an attn.kth_largest out as an attn.selection.
#include "compiler/fusion/Writer.h"

using namespace mlir;

namespace attnc::fusion {
namespace {

/// The sum over heads that these scores come from, if they do.
Expr totalIn(Expr scores) {
  for (const Expr node : nodesOf(scores))
    if (node->kind == Node::Kind::Product && node->value.getDefiningOp<attn::SumHeadsOp>())
      return node;
  return nullptr;
}

Expr productOf(Pool& pool, const RowPass& pass) {
  return pool.make({.kind = Node::Kind::Product,
                    .type = pool.real(0)->type,
                    .operands = plainIndices(pool, pass.domain, kKey),
                    .value = attn::MatmulOp(pass.product).getResult()});
}

/// Whether `node` is an element of one of the op's results.
bool reads(Expr node, Operation* op) {
  return node->kind == Node::Kind::Element && node->value.getDefiningOp() == op;
}

} // namespace

void Writer::refuseUseOf(attn::TopKOp op) {
  throw Refusal{op.getLoc(), "the results of an attn.top_k can only be returned, whole, as they "
                             "are or through pointwise ops; use them in a graph of their own"};
}

attn::SelectionOp Writer::select(const RowPass& pass, Expr total, Expr score, TypeRange results,
                                 Value rank) {
  attn::MatmulOp product = pass.product;
  const Location location = named("", product.getLoc());
  const Type element = operandTypeOf(product);
  const Operand query = operand(product.getA(), Role::Query, element);
  const Operand key = operand(product.getB(), Role::Key, element);
  if (cast<attn::TensorType>(results.front()).getDim(attn::kHead).factor %
          typeOf(key.tensor).getDim(attn::kHead).factor !=
      0)
    throw Refusal{location, "heads whose scores are added up must share their keys, through "
                            "attn.repeat_heads"};
  const Expr s = productOf(pool_, pass);
  const Expr scaled =
      pool_.scalar(Op::MulF, {s, pool_.scalar(Op::MulF, {query.factor, key.factor})});
  // With no sum, all the work is in the score, which has a quarter as many elements.
  const bool sums = total != s;
  const Expr term = sums ? pool_.replace(pass.score, s, scaled) : s;
  Masked masked = splitMask(pool_, sums ? score : pool_.replace(score, s, scaled), -INFINITY);
  if (rank) masked.rest = pool_.scalar(Op::MaxNumF, {masked.rest, pool_.real(-INFINITY)});

  auto indices = [&](Arguments leading) {
    leading.append({{pool_.index(kBatch), "b"},
                    {pool_.index(kHead), "h"},
                    {pool_.index(kQuery), "i"},
                    {pool_.index(kKey), "j"}});
    return leading;
  };
  std::array<Region, 3> regions;
  fill(regions[0], indices({{s, "s"}}), term, 1, location);
  fill(regions[1], indices({{total, "total"}}), masked.rest, 1, location);
  fill(regions[2], indices({}), masked.mask, 1, location);
  auto op = attn::SelectionOp::create(host_, named(rank ? "kth" : "chosen", location), results,
                                      query.tensor, key.tensor, rank, /*sorted=*/false, Attribute(),
                                      rank ? 0 : results.size());
  for (auto [target, source] : llvm::zip(op->getRegions(), regions)) target.takeBody(source);
  return op;
}

Value Writer::kthLargest(const RowPass& pass) {
  Value rank;
  DenseMap<Expr, Value> values;
  for (const Expr node : nodesOf(pass.rank))
    rank = values[node] =
        create(host_, node,
               llvm::map_to_vector(node->operands, [&](Expr x) { return values.lookup(x); }), 1);
  return select(pass, productOf(pool_, pass), pass.score, rowsOf(pass.domain), rank).getResult(0);
}

void Writer::selection(attn::TopKOp op) {
  SmallVector<OpOperand*> outputs;
  SmallVector<Type> types;
  Exprs epilogues;
  const attn::TensorType type = op.getValues().getType();
  for (OpOperand& output : host_.getInsertionPoint()->getOpOperands()) {
    if (output.get().getDefiningOp<attn::SelectionOp>()) continue;
    const Expr e = reader_.element(output.get());
    if (llvm::none_of(nodesOf(e), [&](Expr node) { return reads(node, op); })) continue;
    if (typeOf(output.get()).getShape() != type.getShape()) refuseUseOf(op);
    outputs.push_back(&output);
    types.push_back(output.get().getType());
    epilogues.push_back(e);
  }
  if (outputs.empty()) return;

  const Expr score = reader_.score(op.getInput());
  Expr total = totalIn(score);
  auto isForeign = [&](Expr node) { return node->kind == Node::Kind::Product && node != total; };
  if (total != nullptr && (llvm::any_of(nodesOf(score), isForeign) ||
                           typeOf(total->value).getShape() != op.getInput().getType().getShape() ||
                           total->operands != plainIndices(pool_, typeOf(total->value), kKey)))
    throw Refusal{op.getLoc(), "these scores must come from one sum over heads, and stay in their "
                               "places; compute any other product beforehand"};
  const Value terms =
      total != nullptr ? total->value.getDefiningOp()->getOperand(0) : op.getInput();
  Shifts unused;
  const RowPass pass = Streaming(pool_, terms, op.getLoc(), unused).selection(reader_.score(terms));
  if (total == nullptr) total = productOf(pool_, pass);

  const Arguments arguments{{reader_.element(op.getValues()), "value"},
                            {reader_.element(op.getIndices()), "index"},
                            {pool_.index(kBatch), "b"},
                            {pool_.index(kHead), "h"},
                            {pool_.index(kQuery), "i"},
                            {pool_.index(kColumn), "c"}};
  std::deque<Region> regions;
  for (const Expr e : epilogues) fill(regions.emplace_back(), arguments, e, 1, op.getLoc());
  attn::SelectionOp fused = select(pass, total, score, types, Value());
  fused.setSorted(op.getSorted());
  for (auto [target, source] : llvm::zip(fused.getEpilogues(), regions)) target.takeBody(source);
  for (auto [output, result] : llvm::zip(outputs, fused.getResults())) output->set(result);
}

} // namespace attnc::fusion
