#include "compiler/explain/Explanation.h"

#include "compiler/choose/Narrowing.h"

#include "compiler/analysis/FusedPasses.h"
#include "compiler/choose/Attribute.h"
#include "compiler/choose/PerKernel.h"
#include "compiler/cost/Prediction.h"
#include "compiler/explain/Tiles.h"
#include "compiler/passes/Pipeline.h"
#include "compiler/support/GraphSignature.h"
#include "compiler/support/Text.h"

#include <fmt/ranges.h>
#include <llvm/ADT/SetVector.h>

using namespace mlir;

namespace attnc {
namespace {

bool isTensor(Value value) { return isa<attn::TensorType>(value.getType()); }

/// These copy nothing, fused or not.
bool isLayout(Operation* op) {
  return isa_and_present<attn::RepeatHeadsOp, attn::GatherOp, attn::DequantizeOp, attn::SliceOp>(
      op);
}

std::string labelOf(Value tensor) {
  while (isLayout(tensor.getDefiningOp())) tensor = tensor.getDefiningOp()->getOperand(0);
  const std::string name = nameOf(tensor).empty() ? "(unnamed)" : nameOf(tensor).str();
  const auto result = dyn_cast<OpResult>(tensor);
  return result && result.getResultNumber() > 0
             ? fmt::format("{}#{}", name, result.getResultNumber())
             : name;
}

/// The ops of a region that differ from one score to the next.
int opsByScore(Region& region) {
  const std::array<Value, 2> own{region.getArgument(0), region.getArguments().back()};
  return static_cast<int>(llvm::count_if(region.front().without_terminator(), [&](Operation& op) {
    return op.getNumResults() == 1 && dependsOn(op.getResult(0), own);
  }));
}

class Explainer {
public:
  Explainer(Explanation& result, const Gpu& gpu) : result_(result), gpu_(gpu) {
    DialectRegistry registry;
    tile::registerDialects(registry);
    context_.appendDialectRegistry(registry);
    context_.loadAllAvailableDialects();
  }

  void readFused(const std::string& ir, const std::string& schedule) {
    const OwningOpRef<ModuleOp> module = parse(ir);
    attn::GraphOp graph = graphOf(*module);
    setSizes(graph);
    // In choose-schedule's order, since an op is fused only with those that have no schedule yet.
    auto ops = llvm::filter_to_vector(graph.getOps<attn::AttentionOp>(), [](attn::AttentionOp op) {
      return FusedPasses(op).fusable() > 0;
    });
    llvm::append_range(ops, graph.getOps<attn::AttentionOp>());
    DenseSet<Operation*> done;
    DenseMap<Operation*, Traffic> kernels;
    for (const attn::AttentionOp op : ops)
      if (!done.contains(op)) kernels[op] = addAttention(op, schedule, done);
    for (Operation& op : *graph.getBody()) {
      auto scatter = dyn_cast<attn::ScatterOp>(op);
      if (scatter && scatter.getInput().getDefiningOp<attn::AttentionOp>()) continue;
      if (kernels.contains(&op)) {
        result_.fused.push_back(kernels[&op]);
      } else if (!done.contains(&op) && movesData(op)) {
        result_.fused.push_back(trafficOf(&op));
        if (!scatter || !scatter.getInput().getDefiningOp<attn::RowsOp>()) // else that one's store
          result_.rowKernels.push_back(result_.fused.back());
      }
    }
    predictTime(result_, gpu_);
  }

  /// After readFused, which settles the sizes.
  void readUnfused(const std::string& ir) {
    const OwningOpRef<ModuleOp> module = parse(ir);
    for (Operation& op : *graphOf(*module).getBody())
      if (movesData(op)) result_.unfused.push_back(trafficOf(&op));
  }

private:
  OwningOpRef<ModuleOp> parse(const std::string& ir) {
    llvm::SourceMgr sources;
    sources.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBufferCopy(ir), SMLoc());
    OwningOpRef<ModuleOp> module = parseGraph(sources, context_);
    if (!module) throw Error(Error::Kind::Internal, "attnc can't read back the IR that it printed");
    return module;
  }

  /// A symbol with no hint is what the choice of schedule takes it for, or else the largest size.
  void setSizes(attn::GraphOp graph) {
    for (const StringAttr symbol : graph.getSymbols())
      if (const std::optional<int64_t> hint = graph.getHint(symbol)) symbols_[symbol] = *hint;
    auto assume = [&](attn::Dim dim, int64_t size) {
      if (dim.symbol && symbols_.try_emplace(dim.symbol, llvm::divideCeil(size, dim.factor)).second)
        result_.assumed.push_back(dim.symbol.str());
    };
    int64_t largest = 1;
    for (attn::AttentionOp op : graph.getOps<attn::AttentionOp>()) {
      const Problem problem = *problemOf(op);
      const attn::TensorType query = op.getQuery().getType();
      const attn::Dim batch = query.getDim(attn::kBatch), head = query.getDim(attn::kHead);
      assume(query.getDim(attn::kRow), problem.queries);
      assume(op.getKey().getType().getDim(attn::kRow), problem.keys);
      const bool knowsHeads = head.isStatic() || symbols_.contains(head.symbol);
      assume(batch, knowsHeads ? problem.heads / std::max<int64_t>(sizeOf(head), 1) : 1);
      assume(head, problem.heads / std::max<int64_t>(sizeOf(batch), 1));
      largest = std::max({largest, problem.queries, problem.keys});
    }
    for (const StringAttr symbol : graph.getSymbols()) assume({1, symbol}, largest);
    for (const auto& [symbol, size] : symbols_) result_.sizes[symbol.str()] = size;
  }

  [[nodiscard]] int64_t sizeOf(attn::Dim dim) const {
    return std::min(dim.factor * (dim.symbol ? symbols_.lookup(dim.symbol) : 1), kMaxSize);
  }

  [[nodiscard]] double elementsOf(Value tensor, size_t axes = kMaxRank) const {
    double count = 1;
    for (const attn::Dim dim : typeOf(tensor).getShape().take_front(axes)) count *= sizeOf(dim);
    return count;
  }

  /// In memory: a view costs what it reads.
  [[nodiscard]] double bytesOf(Value tensor) const {
    Operation* op = tensor.getDefiningOp();
    if (!isLayout(op))
      return elementsOf(tensor) * byteSize(dtypeOf(typeOf(tensor).getElementType()));
    double bytes = 0;
    for (const Value source : op->getOperands()) bytes += bytesOf(source);
    return isa<attn::GatherOp, attn::SliceOp>(op)
               ? bytes * elementsOf(tensor) / std::max(elementsOf(op->getOperand(0)), 1.0)
               : bytes;
  }

  static bool movesData(Operation& op) {
    return !isLayout(&op) && llvm::any_of(op.getResults(), isTensor);
  }

  /// Of ops that run as one kernel. It reads only `keyShare` of the tensors in `keys`.
  Traffic trafficOf(ArrayRef<Operation*> ops, ValueRange keys = {}, double keyShare = 1) const {
    Traffic traffic{ops[0]->getName().getStringRef().str()};
    llvm::SetVector<Value> reads;
    for (Operation* op : ops) {
      auto scatter = dyn_cast<attn::ScatterOp>(op);
      if (scatter)
        reads.insert(scatter.getInput());
      else if (!isa<attn::ScatterAddOp>(op))
        reads.insert_range(llvm::make_filter_range(op->getOperands(), isTensor));
      op->walk([&](attn::LookupOp lookup) {
        reads.insert(lookup.getTable());
        if (isa<attn::RowsOp>(op) && dependsOn(lookup, lookup->getBlock()->getArguments().back()))
          traffic.lookups += elementsOf(op->getResult(0));
      });
      for (const Value result : op->getResults()) {
        traffic.writes.push_back(labelOf(result));
        if (llvm::any_of(result.getUsers(), llvm::IsaPred<attn::ScatterAddOp>)) continue;
        traffic.bytes += bytesOf(result) * (scatter ? elementsOf(scatter.getInput(), 3) /
                                                          std::max(elementsOf(result, 3), 1.0)
                                                    : 1);
      }
    }
    for (const Value tensor : reads) {
      traffic.reads.push_back(labelOf(tensor));
      traffic.bytes += bytesOf(tensor) * (llvm::is_contained(keys, tensor) ? keyShare : 1);
    }
    return traffic;
  }

  Traffic addAttention(attn::AttentionOp op, const std::string& schedule,
                       DenseSet<Operation*>& done) {
    FixedFields fixed;
    if (const auto earlier = dyn_cast_if_present<tile::ScheduleAttr>(op.getScheduleAttr()))
      fixed.parse(earlier.getFields());
    fixed.parse(fieldsFor(schedule, result_.attentions.size()));
    narrowOperands(op, gpu_, fixed);
    const attn::TensorType query = op.getQuery().getType();
    AttentionFacts facts{.rowsOf = labelOf(op.getQuery()),
                         .columnsOf = labelOf(op.getKey()),
                         .problem = *problemOf(op),
                         .fixed = fixed,
                         .batch = sizeOf(query.getDim(attn::kBatch)),
                         .heads = sizeOf(query.getDim(attn::kHead)),
                         .rows = sizeOf(query.getDim(attn::kRow)),
                         .columns = sizeOf(op.getKey().getType().getDim(attn::kRow))};
    facts.schedule = chooseSchedule(facts.problem, gpu_, fixed);
    facts.candidates = candidatesFor(facts.problem, gpu_, fixed);
    facts.tiles = judgeTiles(op, symbols_, facts);

    SmallVector<Operation*> members;
    double depth = facts.problem.keySize + facts.problem.dpSize;
    for (attn::AttentionOp member :
         FusedPasses(op, fusedGradients(facts.schedule.loop)).members()) {
      members.push_back(member);
      facts.scoreOps =
          std::max(facts.scoreOps, opsByScore(member.getScore()) + opsByScore(member.getWeight()));
      if (member.getValue()) depth += widthOf(member.getOut());
    }
    done.insert_range(members);
    op.setScheduleAttr(tile::ScheduleAttr::get(&context_, gpu_.name, toString(facts.schedule)));
    Values keys{op.getKey()};
    if (op.getValue()) keys.push_back(op.getValue());
    Traffic traffic = trafficOf(members, keys, facts.tiles.keyShare);
    facts.name = fmt::to_string(fmt::join(traffic.writes, ", "));
    facts.bytes = traffic.bytes;

    const double visited = facts.tiles.visitedShare() * static_cast<double>(facts.columns);
    facts.flops =
        2 * depth * visited * facts.batch * facts.heads * facts.problem.summedHeads * facts.rows;
    result_.attentions.push_back(std::move(facts));
    return traffic;
  }

  Explanation& result_;
  const Gpu& gpu_;
  MLIRContext context_{MLIRContext::Threading::DISABLED};
  interpreter::Symbols symbols_;
};

} // namespace

Explanation explain(std::string_view text, std::string_view fileName, const Gpu& gpu,
                    const std::string& schedule) {
  Explanation result;
  Program program = Program::parse(text, fileName);
  const Stage given = program.stage();
  result.passes.push_back({"input", "The graph as it was read.", program.print()});
  auto record = [&](std::string_view name, std::string_view ir) {
    const Pass* pass =
        llvm::find_if(pipeline(), [&](const Pass& p) { return p.name == StringRef(name); });
    result.passes.push_back({std::string(name), pass->summary.str(), std::string(ir)});
  };
  program.lower(Stage::Fused, {&gpu, schedule, record});
  const std::string fused = result.passes.back().ir;
  program.lower(Stage::Scheduled, {&gpu, schedule, record});

  Explainer explainer(result, gpu);
  if (given <= Stage::Fused) explainer.readFused(fused, schedule);
  if (given == Stage::Graph) explainer.readUnfused(result.passes.front().ir);
  return result;
}

Explanation explainTime(Program program, const Gpu& gpu, const std::string& schedule) {
  program.lower(Stage::Fused, {&gpu, schedule});
  Explanation result;
  Explainer(result, gpu).readFused(program.print(), schedule);
  return result;
}

} // namespace attnc
