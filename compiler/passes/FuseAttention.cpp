// FuseAttention. Needs: a canonical graph. Gives: every output comes straight from an
// attn.attention, which holds no score matrix.
//
// From each output, the pass walks back: pointwise ops, a matmul with the values, a softmax,
// pointwise ops and masks, and a matmul of queries and keys.
#include "compiler/passes/Passes.h"
#include "compiler/support/Builder.h"

using namespace mlir;

namespace attnc {
namespace {

/// Pointwise ops and masks between a value and the one tensor that it is computed from.
struct Chain {
  Value source;
  SmallVector<Operation*> ops; ///< in the graph's order, so each follows its inputs
};

InFlightDiagnostic refuse(Value value) { return emitError(value.getLoc(), "can't fuse this: "); }

FailureOr<Chain> traceChain(Value end) {
  Chain chain;
  llvm::SmallPtrSet<Operation*, 8> seen;
  for (SmallVector<std::pair<Value, Value>> pending{{end, end}}; !pending.empty();) {
    const auto [value, user] = pending.pop_back_val();
    Operation* op = value.getDefiningOp();
    if (isa_and_present<attn::MapOp, attn::MaskOp, attn::CastOp>(op)) {
      if (!seen.insert(op).second) continue;
      chain.ops.push_back(op);
      for (const Value input : op->getOperands()) pending.emplace_back(input, value);
    } else if (chain.source && chain.source != value) {
      return refuse(user) << "it combines two tensors; between and after the matmuls, only "
                             "functions of one tensor, its indices and scalars are fused";
    } else {
      chain.source = value;
    }
  }
  llvm::sort(chain.ops, [](Operation* a, Operation* b) { return a->isBeforeInBlock(b); });
  return chain;
}

/// Builds one element of `end`, from the source's element and its four indices. Values stay in
/// f32: a cast to a narrower type in the chain isn't rounded.
Value buildElement(Builder& b, ArrayRef<Operation*> ops, Value source, Value end,
                   ValueRange arguments) {
  const ValueRange indices = arguments.drop_front();
  IRMapping elements;
  elements.map(source, arguments.front());
  for (Operation* op : ops) {
    Values inputs;
    for (const Value input : op->getOperands()) inputs.push_back(elements.lookup(input));
    Value result = inputs.front();
    if (auto mask = dyn_cast<attn::MaskOp>(op)) {
      result = b.select(b.inlineRegion(mask.getBodyRegion(), indices), result, b.f32(-INFINITY));
    } else if (auto map = dyn_cast<attn::MapOp>(op)) {
      IRMapping scalars;
      scalars.map(map.getBody()->getArguments(), inputs);
      for (attn::IndexOp index : map.getOps<attn::IndexOp>())
        scalars.map(index.getResult(), indices[index.getAxis()]);
      result = b.cloneSlice(map.getBody()->back().getOperand(0), *map.getBody(), scalars);
    }
    elements.map(op->getResult(0), result);
  }
  return elements.lookup(end);
}

/// The tensor in memory that a matmul's operand reads.
FailureOr<Value> traceOperand(Value operand, StringRef role, bool mayRepeat) {
  while (Operation* op = operand.getDefiningOp()) {
    auto cast = dyn_cast<attn::CastOp>(op);
    if (!(mayRepeat && isa<attn::RepeatHeadsOp>(op)) && !(cast && cast.getTo().isF32()))
      return refuse(operand) << "the " << role << " must be an input of the graph"
                             << (mayRepeat ? ", with its heads repeated or not" : "")
                             << "; compute it beforehand";
    operand = op->getOperand(0);
  }
  const auto type = cast<attn::TensorType>(operand.getType());
  if (!attn::isHalf(type.getElementType()))
    return refuse(operand) << "the " << role << " must be f16 or bf16, not "
                           << type.getElementType();
  const attn::Dim width = type.getDim(attn::kColumn);
  if (!width.isStatic() || width.factor > kMaxHeadSize)
    return refuse(operand) << "the " << role << "'s head size must be a number up to "
                           << kMaxHeadSize << ", not " << width.str();
  return operand;
}

Value skipCasts(Value value) {
  while (auto cast = value.getDefiningOp<attn::CastOp>()) value = cast.getInput();
  return value;
}

/// One attention, as found in the graph.
struct Match {
  Value query, key, value;
  Value scores;                    ///< what the softmax takes
  SmallVector<attn::MaskOp> masks; ///< those that nothing but masks follows
  Value unmasked;
  Chain score, epilogue;
};

LogicalResult matchScores(Match& match) {
  match.unmasked = match.scores;
  while (auto mask = match.unmasked.getDefiningOp<attn::MaskOp>()) {
    match.masks.push_back(mask);
    match.unmasked = skipCasts(mask.getInput());
  }
  FailureOr<Chain> score = traceChain(match.unmasked);
  if (failed(score)) return failure();
  match.score = std::move(*score);
  auto product = match.score.source.getDefiningOp<attn::MatmulOp>();
  if (!product || !product.getTransposeB())
    return refuse(match.score.source) << "scores must come from `attn.matmul %q, %k transpose_b`";
  const FailureOr<Value> query = traceOperand(product.getA(), "query", false);
  const FailureOr<Value> key = failed(query) ? query : traceOperand(product.getB(), "key", true);
  if (failed(key)) return failure();
  match.query = *query;
  match.key = *key;
  return success();
}

FailureOr<Match> matchAttention(Value output) {
  Match match;
  FailureOr<Chain> epilogue = traceChain(output);
  if (failed(epilogue)) return failure();
  match.epilogue = std::move(*epilogue);
  auto product = match.epilogue.source.getDefiningOp<attn::MatmulOp>();
  if (!product || product.getTransposeB())
    return refuse(match.epilogue.source)
           << "an output must be a softmax times the values, or the logsumexp of the same scores; "
              "anything else would need the whole score matrix in memory";
  if (!isa<FloatType>(cast<attn::TensorType>(output.getType()).getElementType()))
    return refuse(output) << "an output must be f16, bf16 or f32";
  const Value weights = skipCasts(product.getA());
  auto softmax = weights.getDefiningOp<attn::SoftmaxOp>();
  if (!softmax) return refuse(weights) << "the values must be weighted by an attn.softmax";
  match.scores = skipCasts(softmax.getInput());
  if (failed(matchScores(match))) return failure();
  const FailureOr<Value> value = traceOperand(product.getB(), "value", true);
  if (failed(value)) return failure();
  match.value = *value;

  auto elementOf = [](Value v) { return cast<attn::TensorType>(v.getType()).getElementType(); };
  for (const Value other : {match.key, match.value})
    if (elementOf(other) != elementOf(match.query))
      return refuse(other) << "queries, keys and values must have one type, not "
                           << elementOf(match.query) << " and " << elementOf(other);
  return match;
}

void buildRegion(Builder& b, Region& region, StringRef element, StringRef last,
                 function_ref<Value(ValueRange)> body) {
  const Builder::Guard guard(b);
  Block* block = b.enter(region, {"b", "h", "i", last});
  if (!element.empty()) block->insertArgument(0U, b.getF32Type(), named(element, b.getLoc()));
  attn::YieldOp::create(b, body(block->getArguments()));
}

void fuse(const Match& match, OpOperand& output) {
  OpOperand* lse = nullptr;
  for (OpOperand& other : output.getOwner()->getOpOperands())
    if (auto op = other.get().getDefiningOp<attn::LogSumExpOp>())
      if (skipCasts(op.getInput()) == match.scores) lse = &other;

  Builder b(named("", match.epilogue.source.getLoc()), output.getOwner());
  auto op = b.make<attn::AttentionOp>("attended", output.get().getType(),
                                      lse != nullptr ? lse->get().getType() : Type(), match.query,
                                      match.key, match.value, Attribute());
  buildRegion(b, op.getScore(), "s", "j", [&](ValueRange arguments) {
    return buildElement(b, match.score.ops, match.score.source, match.unmasked, arguments);
  });
  buildRegion(b, op.getMask(), "", "j", [&](ValueRange indices) {
    Value visible = b.boolean(true);
    for (attn::MaskOp mask : match.masks)
      visible = b.both(b.inlineRegion(mask.getBodyRegion(), indices), visible);
    return visible;
  });
  buildRegion(b, op.getEpilogue(), "o", "c", [&](ValueRange arguments) {
    return buildElement(b, match.epilogue.ops, match.epilogue.source, output.get(), arguments);
  });
  output.set(op.getOut());
  if (lse != nullptr) lse->set(op.getLse());
}

} // namespace

LogicalResult fuseAttention(attn::GraphOp graph, const LoweringOptions&) {
  Operation* end = graph.getBody()->getTerminator();
  for (OpOperand& output : end->getOpOperands()) {
    if (isa_and_present<attn::LogSumExpOp, attn::AttentionOp>(output.get().getDefiningOp()))
      continue;
    const FailureOr<Match> match = matchAttention(output.get());
    if (failed(match)) return failure();
    fuse(*match, output);
  }
  for (const Value output : end->getOperands())
    if (output.getDefiningOp<attn::LogSumExpOp>())
      return refuse(output) << "a logsumexp comes with the attention of the same scores, once for "
                               "each; return that too";
  simplify(graph);
  return success();
}

} // namespace attnc
