#include "compiler/fusion/Writer.h"

#include "compiler/Signature.h"
#include "compiler/analysis/FiniteMasks.h"
#include "compiler/support/LseResidual.h"
#include "compiler/support/Places.h"

#include <llvm/ADT/SetVector.h>
#include <llvm/Support/SaveAndRestore.h>

#include <cfloat>

using namespace mlir;

namespace attnc::fusion {
namespace {

constexpr int kMaxNesting = 16; // of fused ops that feed each other
constexpr int64_t kMaxRowWidth = 1024;

bool overColumns(Expr e) { return e->kind == Node::Kind::Statistic && !e->pass->product; }

/// Such a factor may move from a matmul's operand to its result: all that changes is rounding.
bool isUniform(Factor factor) { return !factor.value->usesAny(~0U); }

/// Whether each element's place in its run is known when a kernel is compiled. Otherwise reading
/// whole runs would take local memory.
bool keepsItsPlace(Expr column) {
  return llvm::none_of(nodesOf(column), [](Expr e) {
    if (!e->usesAny(kColumn) || !(e->is(Op::FloorDivSI) || e->is(Op::Remainder))) return false;
    const auto divisor = dyn_cast_if_present<IntegerAttr>(e->operands[1]->attribute);
    return divisor && divisor.getInt() % 8 != 0 && !divisor.getValue().isPowerOf2();
  });
}

/// A score is rounded anyway, so its costly functions may be the GPU's approximations. Those that
/// decide something, as in a bucket's number, stay exact.
void approximate(Region& score) {
  DenseSet<Value> deciding;
  for (Operation& op : llvm::reverse(score.front().without_terminator())) {
    if (deciding.contains(op.getResult(0)) || !op.getResult(0).getType().isF32() ||
        isa<math::FloorOp, math::CeilOp, attn::RoundF16Op, attn::RoundBf16Op>(op))
      deciding.insert_range(op.getOperands());
    else if (isa<math::SqrtOp, math::PowFOp, math::SinOp, math::CosOp>(op))
      op.setAttr(cast<arith::ArithFastMathInterface>(op).getFastMathAttrName(),
                 arith::FastMathFlagsAttr::get(op.getContext(), arith::FastMathFlags::afn));
    else if (auto quotient = dyn_cast<arith::DivFOp>(op);
             quotient && (dependsOn(quotient, score.getArgument(0)) ||
                          dependsOn(quotient, score.getArguments().back())))
      quotient.setFastmath(arith::FastMathFlags::arcp);
  }
}

} // namespace

Writer::Writer(Pool& pool, Reader& reader, attn::GraphOp graph)
    : pool_(pool), reader_(reader), host_(graph.getLoc(), graph.getBody()->getTerminator()),
      exact_(!graph.getOps<attn::KthLargestOp>().empty()) {}

Value Writer::output(Value tensor) {
  const attn::TensorType type = typeOf(tensor);
  if (!(type.getRank() == 4 && isa<FloatType>(type.getElementType())) &&
      !(type.getRank() == 3 && type.getElementType().isF32()))
    throw Refusal{tensor.getLoc(), "an output is floats of rank 4, or one f32 for each query"};
  const bool isNew = tensor.getDefiningOp<attn::ScatterOp>() != nullptr;
  return isNew ? stored(tensor) : fresh(tensor, type.getElementType());
}

Value Writer::stored(Value tensor) {
  Operation* op = tensor.getDefiningOp();
  if (op == nullptr) return tensor;
  if (isa<attn::TopKOp>(op)) refuseUseOf(cast<attn::TopKOp>(op));
  if (const Value known = stored_.lookup(tensor)) return known;
  const llvm::SaveAndRestore deeper(depth_, depth_ + 1);
  if (depth_ > kMaxNesting) throw Refusal{op->getLoc(), "at most 16 layouts may feed each other"};
  if (auto scatter = dyn_cast<attn::ScatterOp>(op)) {
    const Type element = scatter.getType().getElementType();
    scatter.getInputMutable().set(
        fresh(scatter.getInput(), attn::isByte(element) ? host_.getF32Type() : element));
  } else if (isLeaf(tensor)) {
    for (OpOperand& operand : op->getOpOperands()) {
      // Scales and a tail are found where the codes are, not through a layout of their own.
      const unsigned number = operand.getOperandNumber();
      const Type element = number == 1 ? host_.getF32Type() : typeOf(tensor).getElementType();
      operand.set(number > 0 && isView(operand.get()) ? fresh(operand.get(), element)
                                                      : stored(operand.get()));
    }
  } else {
    const Value computed = fresh(tensor, typeOf(tensor).getElementType());
    return stored_[tensor] = computed;
  }
  op->moveBefore(&*host_.getInsertionPoint());
  return stored_[tensor] = tensor;
}

/// The result of a fused op, with the elements of `tensor`.
Value Writer::fresh(Value tensor, Type element) {
  const attn::TensorType type = typeOf(tensor).withElementType(element);
  if (type.getRank() == 3 && !element.isF32())
    throw Refusal{tensor.getLoc(), "a computed tensor of rank 3 can be moved only as f32"};
  const Expr e = reader_.element(tensor);
  // A statistic that is already in memory can be the output itself, once.
  if (type.getRank() == 3 && e->kind == Node::Kind::Statistic && e->pass->product &&
      e->pass->rank == nullptr && rowsOf(e->pass->domain) == type && e == statisticOf(*e->pass)) {
    const Value statistic = tensorOf(e);
    if (!llvm::is_contained(host_.getInsertionPoint()->getOperands(), statistic)) return statistic;
  }
  return materialize(type, e, tensor.getLoc());
}

/// The node for the statistic of a pass, at the plain indices.
Expr Writer::statisticOf(const RowPass& pass) {
  const RowPass* alone =
      pool_.pass({pass.reduction, pass.domain, pass.product, pass.score, pass.rank});
  return pool_.make({.kind = Node::Kind::Statistic,
                     .type = host_.getF32Type(),
                     .operands = plainIndices(pool_, rowsOf(pass.domain), kColumn),
                     .pass = alone});
}

/// Adds to each difference with an LSE that is read from memory what its rounding has lost, if a
/// bias may have left it no bits for the count of keys. The epilogue's `own` gets that anyway.
Expr Writer::withResiduals(Expr e, Expr own) {
  if (!e->usesAny(kStatistics) || shares_.contains(e)) return e;
  auto residualOf = [&](Expr x) -> Expr {
    if (x->is(Op::MaxNumF) && x->operands[1]->equals(-FLT_MAX)) x = x->operands[0];
    const bool isLse = x->kind == Node::Kind::Statistic && x != own && x->pass->product &&
                       x->pass->reduction == attn::Reduction::Softmax;
    return isLse && mayHideByBias(tensorOf(x).getDefiningOp<attn::AttentionOp>().getScore())
               ? lostBy(x)
               : nullptr;
  };
  return pool_.rewrite(
      e, [](Expr) { return nullptr; },
      [&](Expr x) -> Expr {
        if (!x->is(Op::SubF)) return nullptr;
        Expr gap = pool_.make(*x);
        for (auto [side, op] : llvm::zip(x->operands, std::array{Op::AddF, Op::SubF}))
          if (const Expr residual = residualOf(side)) gap = pool_.scalar(op, {gap, residual});
        return gap;
      });
}

/// The logarithm of what its row's weights add up to. That pass skips rows whose LSE is precise.
Expr Writer::lostBy(Expr lse) {
  using Real = arith::CmpFPredicate;
  const RowPass& pass = *lse->pass;
  const Expr plain = statisticOf(pass), zero = pool_.real(0);
  const Expr isCoarse =
      pool_.scalar(Op::OrI, {pool_.compare(Real::OLT, plain, pool_.real(-kPreciseLse)),
                             pool_.compare(Real::OGT, plain, pool_.real(kPreciseLse))});
  const Expr floored = pool_.scalar(Op::MaxNumF, {plain, pool_.real(-FLT_MAX)});
  const Expr share = pool_.scalar(
      Op::Select,
      {isCoarse, pool_.scalar(Op::Exp, pool_.scalar(Op::SubF, {pass.score, floored})), zero});
  shares_.insert(share);
  Node sum = *lse;
  sum.pass = pool_.pass({attn::Reduction::Sum, pass.domain, pass.product, share});
  const Expr total = pool_.make(sum);
  return pool_.scalar(Op::Detach, pool_.scalar(Op::Select, {pool_.compare(Real::OGT, total, zero),
                                                            pool_.scalar(Op::Log, total), zero}));
}

/// The output of an attention that can take all of `e` as its epilogue, if there is one.
Expr Writer::ownOutput(attn::TensorType type, Expr e) {
  Exprs candidates;
  llvm::SmallPtrSet<const RowPass*, 4> neededWhole;
  llvm::SetVector<Expr> roots;
  roots.insert(e);
  for (size_t n = 0; n < roots.size(); ++n)
    for (const Expr node : nodesOf(roots[n])) {
      if (overColumns(node)) roots.insert(node->pass->score);
      if (node->kind != Node::Kind::Output) continue;
      if (n == 0 && node->pass->output.getShape() == type.getShape() &&
          node->operands == plainIndices(pool_, type, kColumn) && !outputs_.contains(node->pass))
        candidates.push_back(node);
      else
        neededWhole.insert(node->pass);
    }
  llvm::erase_if(candidates, [&](Expr node) { return neededWhole.contains(node->pass); });
  return candidates.empty() ? nullptr : candidates.back();
}

Value Writer::materialize(attn::TensorType type, Expr e, Location location) {
  if (e->usesAny(kScores))
    throw Refusal{location, "it needs the whole score matrix in memory; scores must end in a "
                            "reduction along the keys, or a matmul with the values"};
  if (const Expr own = ownOutput(type, e)) return attention(*own->pass, type, own, e).getOut();
  return rows(type, e, location);
}

/// The tensor in memory that a node reads.
Value Writer::tensorOf(Expr node) {
  if (node->value) return stored(node->value);
  const RowPass& pass = *node->pass;
  const bool isOutput = node->kind == Node::Kind::Output;
  if (const Value known = (isOutput ? outputs_ : statistics_).lookup(&pass)) return known;
  if (!isOutput) {
    const Value tensor = pass.rank != nullptr ? kthLargest(pass)
                         : pass.product
                             ? attention(pass, {}, nullptr, pool_.real(0)).getStatistic()
                             : rows(rowsOf(pass.domain), statisticOf(pass), host_.getLoc());
    return statistics_[&pass] = tensor;
  }
  // A softmax's output is a mean of values, so their type holds it. Any other may be too large.
  const bool isMean = pass.reduction == attn::Reduction::Softmax && pass.weight->equals(1);
  const attn::TensorType type =
      isMean ? pass.output.withElementType(operandTypeOf(pass.product)) : pass.output;
  Node plain = *node;
  plain.operands = plainIndices(pool_, type, kColumn);
  const Expr own = pool_.make(plain);
  const Value tensor = attention(pass, type, own, own).getOut();
  return outputs_[&pass] = tensor;
}

/// The view that `e` reads row for row, and what multiplies each of its heads.
std::optional<Writer::Operand> Writer::asView(attn::TensorType type, Expr e, Role role, Value key) {
  Factors varying, steady;
  for (const Factor factor : factorsOf(pool_, e))
    (factor.value->usesAny(kQuery | kColumn | kScores | kStatistics) ? varying : steady)
        .push_back(factor);
  const Expr rest = productOf(pool_, varying);
  if (rest->kind != Node::Kind::Element || (!isView(rest->value) && rest->value != key))
    return std::nullopt;
  const attn::TensorType own = typeOf(rest->value);
  if (own.getRank() != 4) return std::nullopt;
  const attn::Dim heads = type.getDim(attn::kHead), fewer = own.getDim(attn::kHead);
  const int64_t group = role == Role::Query ? 1 : std::max<int64_t>(heads.factor / fewer.factor, 1);
  SmallVector<attn::Dim> shape(own.getShape());
  shape[attn::kHead].factor *= group;
  if (rest->value == key)
    shape.back().factor = std::min(shape.back().factor, type.getShape().back().factor);
  Exprs indices = plainIndices(pool_, own, kColumn);
  indices[attn::kHead] = pool_.scalar(Op::DivUI, {indices[attn::kHead], pool_.integer(group)});
  if (own.getElementType() != type.getElementType() || type.getShape() != ArrayRef(shape) ||
      rest->operands != indices)
    return std::nullopt;
  return Operand{stored(rest->value), productOf(pool_, steady)};
}

Writer::Operand Writer::operand(Value tensor, Role role, Type element, Value key) {
  const Location location = tensor.getLoc();
  if (const Type own = typeOf(tensor).getElementType();
      attn::isHalf(own) && attn::isHalf(element) && own != element)
    throw Refusal{location, "queries, keys and values must be all f16 or all bf16; cast them"};
  const attn::Dim width = typeOf(tensor).getDim(attn::kColumn);
  if (!width.isStatic() || width.factor > (role == Role::Values ? kMaxHeadSize : kMaxLatentSize))
    throw Refusal{location, "a head size must be a number up to 512, not " + width.str()};
  if (const std::optional<Operand> view =
          asView(typeOf(tensor).withElementType(element), reader_.element(tensor), role, key))
    return *view;

  while (isa_and_present<attn::CastOp>(tensor.getDefiningOp()) ||
         (role != Role::Query && tensor.getDefiningOp<attn::RepeatHeadsOp>()))
    tensor = tensor.getDefiningOp()->getOperand(0);
  const attn::TensorType type = typeOf(tensor).withElementType(element);
  const Expr e = reader_.element(tensor);
  Factors varying, uniform;
  for (const Factor factor : factorsOf(pool_, e))
    (role != Role::Values && isUniform(factor) ? uniform : varying).push_back(factor);
  const Expr rest = productOf(pool_, varying);
  if ((rest->kind == Node::Kind::Element || rest->kind == Node::Kind::Lookup) &&
      rest->value.getType() == type && rest->operands == plainIndices(pool_, type, kColumn))
    return {stored(rest->value), productOf(pool_, uniform)};
  if (!operands_.contains({tensor, element})) {
    const Value computed = materialize(type, e, location);
    operands_[{tensor, element}] = computed;
  }
  return {operands_[{tensor, element}], pool_.real(1)};
}

attn::AttentionOp Writer::attention(const RowPass& pass, attn::TensorType type, Expr output,
                                    Expr epilogue) {
  attn::MatmulOp product = pass.product;
  const Location location = named("", product.getLoc());
  const llvm::SaveAndRestore deeper(depth_, depth_ + 1);
  if (depth_ > kMaxNesting) throw Refusal{location, "at most 16 passes may feed each other"};
  const Type element = operandTypeOf(product);
  const Operand query = operand(product.getA(), Role::Query, element);
  const Operand key = operand(product.getB(), Role::Key, element);
  Value value;
  if (pass.values) {
    const Operand values = operand(pass.values, Role::Values, element, key.tensor);
    value = values.tensor;
    Expr scaled = pool_.scalar(Op::MulF, {output, values.factor});
    if (values.factor->usesAny(kBatch)) { // an empty request's scale may be anything
      const Expr isZero = pool_.compare(arith::CmpFPredicate::OEQ, output, pool_.real(0));
      scaled = pool_.scalar(Op::Select, {isZero, pool_.real(0), scaled});
    }
    epilogue = pool_.replace(epilogue, output, scaled);
    if (const int64_t width = typeOf(key.tensor).getDim(attn::kColumn).factor;
        width > kMaxHeadSize && value != key.tensor)
      throw Refusal{location, "a head size must be a number up to 512, not " +
                                  std::to_string(width) +
                                  ", unless the values are the keys' leading columns"};
  }

  const Expr s = pool_.make({.kind = Node::Kind::Product,
                             .type = host_.getF32Type(),
                             .operands = plainIndices(pool_, pass.domain, kKey),
                             .value = product.getResult()});
  const Expr scaled =
      pool_.scalar(Op::MulF, {s, pool_.scalar(Op::MulF, {query.factor, key.factor})});
  const bool sums = pass.reduction == attn::Reduction::Sum;
  const Expr written = withResiduals(pass.score);
  const Checked checked =
      pass.reduction == attn::Reduction::Softmax ? splitCheck(written) : Checked{nullptr, written};
  const Masked score =
      splitMask(pool_, pool_.replace(checked.rest, s, scaled), sums ? 0 : -INFINITY);
  const Expr weight =
      pass.weight != nullptr ? pool_.replace(withResiduals(pass.weight), s, scaled) : pool_.real(1);

  auto indices = [&](Arguments leading, Use last, StringRef name) {
    leading.append({{pool_.index(kBatch), "b"},
                    {pool_.index(kHead), "h"},
                    {pool_.index(kQuery), "i"},
                    {pool_.index(last), name}});
    return leading;
  };
  std::array<Region, 5> regions;
  const Expr statistic = statisticOf(pass);
  fill(regions[0], indices({{s, "s"}}, kKey, "j"), score.rest, 1, location);
  fill(regions[1], indices({}, kKey, "j"), score.mask, 1, location);
  fill(regions[2], indices({{s, "s"}}, kKey, "j"), weight, 1, location);
  fill(regions[3], indices({{output, "o"}, {statistic, "statistic"}}, kColumn, "c"),
       withResiduals(epilogue, statistic), 2, location);
  if (!exact_ && !element.isF32()) approximate(regions[0]), approximate(regions[2]);
  if (checked.holds != nullptr)
    fill(regions[4], indices({}, kKey, "j"), checked.holds, 1, location);

  SmallVector<Type> results{rowsOf(pass.domain)};
  if (value) results.insert(results.begin(), type);
  auto op =
      attn::AttentionOp::create(host_, named(value ? "attended" : "statistic", location), results,
                                pass.reduction, query.tensor, key.tensor, {}, value, Attribute());
  for (auto [target, source] : llvm::zip(op->getRegions(), regions)) target.takeBody(source);
  statistics_.try_emplace(statistic->pass, op.getStatistic());
  return op;
}

Value Writer::rows(attn::TensorType type, Expr e, Location location) {
  const llvm::SaveAndRestore deeper(depth_, depth_ + 1);
  auto checkWidth = [&](attn::Dim width) {
    if (!width.isStatic() || width.factor > kMaxRowWidth || depth_ > kMaxNesting)
      throw Refusal{location,
                    "work on whole rows takes up to 1,024 columns, a fixed number, and 16 levels"};
    return width.factor;
  };
  if (type.getRank() == 4) checkWidth(type.getDim(attn::kColumn));

  // Reductions of this kernel's own rows join it, each after those that it uses.
  llvm::SetVector<Expr> own;
  auto gather = [&](auto& self, Expr root) -> void {
    for (const Expr node : nodesOf(root))
      if (overColumns(node) && !own.contains(node) && rowsOf(node->pass->domain) == rowsOf(type) &&
          node == statisticOf(*node->pass)) {
        self(self, node->pass->score);
        own.insert(node);
      }
  };
  gather(gather, e);

  Arguments arguments{{pool_.index(kBatch), "b"},
                      {pool_.index(kHead), "h"},
                      {pool_.index(kQuery), "i"},
                      {pool_.index(kColumn), "c"}};
  std::deque<Region> regions;
  SmallVector<int64_t> extents;
  for (const Expr node : own) {
    const int64_t width = checkWidth(node->pass->domain.getDim(attn::kColumn));
    extents.push_back(node->pass->reduction == attn::Reduction::Sum ? width : -width);
    fill(regions.emplace_back(), arguments, withResiduals(node->pass->score), 8, location);
    arguments.emplace_back(node, "reduced");
  }
  fill(regions.emplace_back(), arguments, withResiduals(e), 8, location);
  auto op = attn::RowsOp::create(host_, location, type, extents, regions.size());
  for (auto [target, source] : llvm::zip(op.getBodies(), regions)) target.takeBody(source);
  return op;
}

Value Writer::create(Builder& b, Expr node, ValueRange operands, int64_t run) {
  if (node->kind == Node::Kind::Constant)
    return arith::ConstantOp::create(b, cast<TypedAttr>(node->attribute));
  if (node->kind == Node::Kind::Outer) return node->value;
  if (node->kind == Node::Kind::Scalar) {
    Operation* op = createScalarOp(b, *node, operands);
    // Quotients of scores and activations are rounded anyway; those of indices must stay exact.
    if (!exact_ && node->is(Op::DivF) &&
        node->operands[1]->usesAny(kScores | kStatistics | kTensors) &&
        node->usesAny(kScores | kStatistics | kColumn))
      cast<arith::DivFOp>(op).setFastmath(arith::FastMathFlags::arcp);
    if (exact_ && node->is(Op::MulF)) op->setAttr(attn::kExact, b.getUnitAttr());
    return op->getResult(0);
  }
  if (node->kind == Node::Kind::Index || node->kind == Node::Kind::Product)
    throw Refusal{b.getLoc(), "it needs the whole score matrix in memory"};
  const Value table = tensorOf(node);
  const attn::TensorType type = typeOf(table);
  const attn::Dim width = type.getShape().back();
  const bool inRuns = node->kind != Node::Kind::Lookup && node->operands.back()->usesAny(kColumn) &&
                      type.getRank() == 4 && isa<FloatType>(type.getElementType()) &&
                      width.isStatic() && width.factor % 8 == 0 &&
                      keepsItsPlace(node->operands.back());
  return read(b, table, operands, inRuns ? run : 1);
}

Value Writer::read(Builder& b, Value table, ValueRange indices, int64_t run) {
  if (table.getDefiningOp<attn::DequantizeOp>())
    throw Refusal{table.getLoc(), "a dequantized tensor can only be gathered, scaled by head, and "
                                  "multiplied by a matrix"};
  auto gather = table.getDefiningOp<attn::GatherOp>();
  if (!gather) return attn::LookupOp::create(b, table, indices, run);
  const Place place = placeIn(b, gather, {indices[0], indices[1], indices[2]});
  Values moved = place.values();
  llvm::append_range(moved, indices.drop_front(3));
  const Value element = read(b, gather.getSource(), moved, run);
  return b.select(isInside(b, place, gather.getSource().getType()), element, b.f32(0));
}

void Writer::fill(Region& region, const Arguments& arguments, Expr e, int64_t run,
                  Location location) {
  Builder b(named("", location), location.getContext());
  Block* block = b.createBlock(&region);
  DenseMap<Expr, Value> values;
  for (const auto& [node, name] : arguments)
    values[node] =
        block->addArgument(node != nullptr ? node->type : b.getF32Type(), named(name, location));
  auto valueOf = [&](auto& self, Expr node) -> Value {
    if (const Value known = values.lookup(node)) return known;
    const Values operands =
        llvm::map_to_vector(node->operands, [&](Expr x) { return self(self, x); });
    const Value value = create(b, node, operands, run);
    return values[node] = value;
  };
  attn::YieldOp::create(b, valueOf(valueOf, e));
}

} // namespace attnc::fusion
