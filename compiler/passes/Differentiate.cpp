// Differentiate. Needs: a fused graph. Gives: its backward pass, as a fused graph that keeps of the
// forward's ops only those whose results it needs and isn't given.
#include "compiler/gradient/Sink.h"
#include "compiler/passes/Passes.h"

using namespace mlir;

namespace attnc {
namespace {

using gradient::Tape;

Value inputNamed(attn::GraphOp graph, const std::string& name) {
  for (auto [input, own] : llvm::zip(graph.getBody()->getArguments(),
                                     graph.getInputNames().getAsValueRange<StringAttr>())) {
    if (own != name) continue;
    const auto type = dyn_cast<attn::TensorType>(input.getType());
    if (type && (attn::isHalf(type.getElementType()) || type.getElementType().isF32()))
      return input;
    throw Refusal{graph.getLoc(), "'" + name + "' isn't a tensor of f16, bf16 or f32"};
  }
  throw Refusal{graph.getLoc(), "the graph has no input named '" + name + "'"};
}

void prepare(attn::GraphOp graph) {
  for (Operation* op : llvm::to_vector(llvm::make_pointer_range(*graph.getBody()))) {
    auto scatter = dyn_cast<attn::ScatterOp>(op);
    auto attention = dyn_cast<attn::AttentionOp>(op);
    if (isa<attn::DequantizeOp>(op) || (scatter && scatter.getTarget()))
      throw Refusal{op->getLoc(), "gradients through a cache, FP8 or INT8 aren't supported"};
    if (isa<attn::ScatterAddOp>(op) || (attention && attention.getGradient()))
      throw Refusal{op->getLoc(), "this is a backward pass; second derivatives aren't supported"};
    if (scatter) scatter.setZeros(true); // since a table's gradient sums over all rows
    if (auto rows = dyn_cast<attn::RowsOp>(op)) gradient::separateReductions(rows);
  }
  simplify(graph);
  for (const attn::AttentionOp op : llvm::to_vector(graph.getOps<attn::AttentionOp>()))
    gradient::separateEpilogue(op);
  simplify(graph);
}

Value addInput(attn::GraphOp graph, const Twine& name, Type type) {
  mlir::Builder b(graph.getContext());
  auto extended = [&](ArrayAttr list, Attribute last) {
    SmallVector<Attribute> items(list.getValue());
    items.push_back(last);
    return b.getArrayAttr(items);
  };
  graph.setInputNamesAttr(extended(graph.getInputNames(), b.getStringAttr(name)));
  graph.setInputTraitsAttr(extended(graph.getInputTraits(), b.getDictionaryAttr({})));
  return graph.getBody()->addArgument(type, named(name.str(), graph.getLoc()));
}

Value resultFor(Tape& tape, Value input) {
  const attn::TensorType type = typeOf(input);
  if (tape.hasGradient(input)) return tape.gradient(input, type.getElementType());
  // The input is unused, or only compared.
  return gradient::zeros(tape.host, type);
}

void sweep(attn::GraphOp graph, std::span<const std::string> names) {
  llvm::SetVector<Value> wanted;
  for (const std::string& name : names)
    if (!wanted.insert(inputNamed(graph, name)))
      throw Refusal{graph.getLoc(), "'" + name + "' is named twice"};
  if (wanted.empty()) throw Refusal{graph.getLoc(), "name at least one input"};
  prepare(graph);

  Operation* end = graph.getBody()->getTerminator();
  const Values outputs(end->getOperands());
  const SmallVector<StringRef> outputNames(graph.getOutputNames().getAsValueRange<StringAttr>());
  const auto forward = llvm::to_vector(llvm::make_pointer_range(*graph.getBody()));
  DenseSet<Operation*> totals; // whose gradients their attentions take
  for (const attn::AttentionOp op : graph.getOps<attn::AttentionOp>())
    if (const std::optional<gradient::SinkKey> sink = gradient::SinkKey::of(op))
      totals.insert(sink->returnedTotal());
  Tape tape(graph, wanted.getArrayRef());
  Values saved;
  for (auto [output, name] : llvm::zip(outputs, outputNames))
    saved.push_back(addInput(graph, name, output.getType()));
  for (auto [output, name] : llvm::zip(outputs, outputNames)) {
    const Value upstream = addInput(graph, "d_" + name, output.getType());
    if (tape.isActive(output)) tape.add(output, upstream);
  }

  for (Operation* op : llvm::reverse(forward)) {
    auto attention = dyn_cast<attn::AttentionOp>(op);
    if (totals.contains(op) || llvm::none_of(op->getResults(), [&](Value x) {
          return tape.hasGradient(isa<attn::GatherOp>(op) ? x : gradient::Sequences::stored(x));
        }))
      continue;
    tape.host.setLoc(op->getLoc());
    if (auto rows = dyn_cast<attn::RowsOp>(op))
      gradient::differentiate(tape, rows);
    else if (attention)
      gradient::differentiate(tape, attention);
    else if (isa<attn::SelectionOp>(op))
      throw Refusal{op->getLoc(), "a top-k's gradient isn't supported; detach its values"};
    else if (!isa<attn::ScatterOp>(op) ||
             gradient::Sequences::stored(op->getOperand(0)) != op->getResult(0))
      throw Refusal{op->getLoc(), "gradients of gathered rows pass only through an attention"};
  }

  const Values results = llvm::map_to_vector(wanted, [&](Value x) { return resultFor(tape, x); });
  for (auto [output, input] : llvm::zip(outputs, saved)) Value(output).replaceAllUsesWith(input);
  end->setOperands(results);
  SmallVector<Attribute> resultNames;
  for (const std::string& name : names) resultNames.push_back(tape.host.getStringAttr("d_" + name));
  graph.setOutputNamesAttr(tape.host.getArrayAttr(resultNames));
  graph.setName((graph.getName() + "_backward").str());
}

} // namespace

LogicalResult differentiate(attn::GraphOp graph, std::span<const std::string> inputs,
                            bool deterministic) {
  try {
    sweep(graph, inputs);
  } catch (const Refusal& refusal) {
    return emitError(refusal.location, "can't derive the backward pass: ") << refusal.reason;
  }
  if (deterministic) graph.setDeterministic(true);
  simplify(graph);
  copyRepeatedOutputs(graph);
  return success();
}

} // namespace attnc
