// The graph's body: binds the arguments, launches the kernels, and evaluates what they leave.
#include "compiler/interpreter/Interpreter.h"

#include "compiler/interpreter/Sums.h"

#include "compiler/interpreter/Launch.h"
#include "compiler/interpreter/Lists.h"
#include "compiler/interpreter/Merge.h"
#include "compiler/interpreter/Narrow.h"
#include "compiler/interpreter/Reference.h"
#include "compiler/interpreter/Task.h"

#include <deque>

using namespace mlir;

namespace attnc {
namespace interpreter {
namespace {

/// Few, so that a persistent kernel's blocks each get several items.
constexpr int64_t kProcessors = 3;

class Host : public Task {
public:
  Host(attn::GraphOp graph, const Scope& root, const Arguments& arguments)
      : Task(*graph.getBody(), root), graph_(graph) {
    const TensorView* view = arguments.tensors.data();
    const double* scalar = arguments.scalars.data();
    for (const BlockArgument input : graph.getBody()->getArguments()) {
      if (isa<attn::TensorType>(input.getType()))
        scope_.bind(input, wrap(input, *view++));
      else if (input.getType().isF32())
        scope_.bind(input, Array::ofFloat(static_cast<float>(*scalar++)));
      else
        scope_.bind(input, Array::ofInteger(static_cast<int64_t>(*scalar++)));
    }
    for (const Value output : graph.getBody()->back().getOperands())
      outputs_.push_back({output, wrap(output, *view++)});
  }

private:
  bool execute(Operation* op) override {
    if (auto kernel = dyn_cast<tile::KernelOp>(op))
      launch(kernel, scope_);
    else if (auto buffer = dyn_cast<tile::BufferOp>(op))
      scope_.bind(buffer, storageFor(buffer));
    else if (auto lists = dyn_cast<tile::SchedulerOp>(op))
      scheduleTiles(lists, scope_);
    else if (auto rule = dyn_cast<tile::SplitOp>(op))
      split(rule, scope_);
    else if (auto splits = dyn_cast<tile::MergeOp>(op))
      merge(splits, scope_);
    else if (auto move = dyn_cast<attn::ScatterOp>(op))
      scatter(move);
    else if (auto zeros = dyn_cast<tile::ClearOp>(op))
      fill(scope_.tensor(zeros.getBuffer()), 0);
    else if (auto codes = dyn_cast<tile::WidenOp>(op))
      copyTensor(scope_.tensor(codes.getSource()), scope_.tensor(codes.getTarget()));
    else if (auto transpose = dyn_cast<tile::TransposeOp>(op))
      transposeBlocks(scope_.tensor(transpose.getSource()), scope_.tensor(transpose.getTarget()));
    else if (auto sums = dyn_cast<tile::ConvertOp>(op))
      convertSums(scope_.tensor(sums.getTarget()), scope_.tensor(sums.getSums()),
                  sums.getLargest() ? &scope_.tensor(sums.getLargest()) : nullptr);
    else if (auto terms = dyn_cast<attn::ScatterAddOp>(op))
      scatterAdd(terms);
    else if (auto summary = dyn_cast<tile::SummaryOp>(op))
      scope_.bind(summary,
                  &summaries_.emplace_back(scope_.tensor(summary.getTable()), summary.getCell()));
    else if (auto count = dyn_cast<tile::ProcessorsOp>(op))
      scope_.bind(count, Array::ofInteger(kProcessors));
    else if (isa<attn::ReturnOp>(op))
      evaluateTensors(graph_, outputs_, scope_);
    else if (isa<attn::AttnDialect>(op->getDialect()))
      evaluateIfNeededWhole(op);
    else if (!isa<tile::CounterOp, tile::TensorMapOp>(op))
      throw Fault("can't be interpreted in a graph's body");
    return true;
  }

  void scatterAdd(attn::ScatterAddOp op) {
    const Tensor* target = storageFor(op);
    evaluateScatterAdd(op, *target, scope_);
    scope_.bind(op, target);
  }

  void scatter(attn::ScatterOp op) {
    const Tensor* target = op.getTarget() ? &scope_.tensor(op.getTarget()) : storageFor(op);
    if (op.getZeros()) fill(*target, 0);
    evaluateScatter(op, *target, scope_);
    scope_.bind(op, target);
  }

  /// A tensor is left to be evaluated piece by piece, unless something reads it at any index.
  void evaluateIfNeededWhole(Operation* op) {
    for (const Value result : op->getResults()) {
      auto needsWhole = [&](Operation* user) {
        if (isa<attn::GatherOp>(user)) return !isa<attn::DequantizeOp>(op);
        if (isa<tile::TileDialect>(user->getDialect())) return !isa<attn::GatherOp>(op);
        return isa<attn::LookupOp, attn::DequantizeOp>(user);
      };
      if (llvm::none_of(result.getUsers(), needsWhole)) continue;
      const Tensor* tensor = storageFor(result);
      evaluateTensors(graph_, Output{result, tensor}, scope_);
      scope_.bind(result, tensor);
    }
  }

  const Tensor* wrap(Value value, const TensorView& view) {
    const auto type = cast<attn::TensorType>(value.getType());
    return &tensors_.emplace_back(
        Tensor{elementTypeOf(type), static_cast<int>(type.getRank()), view});
  }

  /// The caller's memory for an output, which then needs no more work. Otherwise new memory, whose
  /// floats are NaN.
  const Tensor* storageFor(Value value) {
    auto* output = llvm::find_if(outputs_, [&](const Output& each) { return each.value == value; });
    if (output != outputs_.end()) {
      const Tensor* target = output->target;
      outputs_.erase(output);
      return target;
    }
    Box box = scope_.boxOf(value);
    if (auto buffer = value.getDefiningOp<tile::BufferOp>(); buffer && buffer.getTimes()) {
      box.sizes[0] *= scope_.integer(buffer.getTimes());
      if (box.sizes[0] < 0 || box.sizes[0] > kMaxSize)
        throw Fault("has a size of {}; it must be 0 to {}", box.sizes[0], kMaxSize);
    }
    const int64_t bytes =
        checkFits(value.getDefiningOp(), box, elementTypeOf(value.getType()), heldBytes_);
    heldBytes_ += bytes;
    TensorView view{memory_.emplace_back(bytes, std::byte{0xff}).data(), box.sizes};
    int64_t stride = 1;
    for (int axis = box.rank - 1; axis >= 0 && bytes != 0; stride *= box.sizes[axis--])
      view.strides[axis] = stride;
    return wrap(value, view);
  }

  attn::GraphOp graph_;
  SmallVector<Output> outputs_; ///< those that attn.return must still write
  std::deque<Tensor> tensors_;
  std::deque<Summary> summaries_;
  std::deque<std::vector<std::byte>> memory_;
  int64_t heldBytes_ = 0;
};

void checkCounts(attn::GraphOp graph, size_t symbols, const Arguments& arguments) {
  Block& body = *graph.getBody();
  const size_t inputs = llvm::count_if(body.getArgumentTypes(), llvm::IsaPred<attn::TensorType>);
  const size_t tensors = inputs + body.back().getNumOperands();
  const size_t scalars = body.getNumArguments() - inputs;
  if (arguments.symbols.size() != symbols || arguments.tensors.size() != tensors ||
      arguments.scalars.size() != scalars)
    throw errorAt(
        graph,
        fmt::format("takes {} symbols, {} tensors and {} scalars", symbols, tensors, scalars), {},
        Error::Kind::InvalidArgument);
}

} // namespace
} // namespace interpreter

void interpretGraph(attn::GraphOp graph, const Arguments& arguments) {
  using namespace interpreter;
  const SmallVector<StringAttr> names = graph.getSymbols();
  checkCounts(graph, names.size(), arguments);
  Symbols symbols;
  for (auto [name, value] : llvm::zip_equal(names, arguments.symbols)) symbols[name] = value;
  const Scope root(symbols);
  try {
    Host(graph, root, arguments).run();
  } catch (const std::bad_alloc&) {
    throw errorAt(graph, "ran out of memory on the CPU; use smaller sizes", {},
                  Error::Kind::InvalidArgument);
  }
}

} // namespace attnc
