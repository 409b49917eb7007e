// The file as a whole.
#include "compiler/emit/Emit.h"

#include "compiler/emit/Kernels.h"
#include "compiler/emit/LaunchComment.h"
#include "compiler/emit/Statements.h"
#include "compiler/emit/Templates.h"
#include "compiler/passes/Pipeline.h"

#include <map>

using namespace mlir;

namespace attnc {
namespace {

template <typename... Ops> bool hasAny(attn::GraphOp graph) {
  return graph.walk([](Operation* op) { return WalkResult(failure(isa<Ops...>(op))); })
      .wasInterrupted();
}

bool multipliesBytes(attn::GraphOp graph) {
  auto isNarrow = [](Operation* op) {
    return WalkResult(failure(isa<tile::MatmulOp, tile::MatmulAsyncOp>(op) &&
                              attn::isByte(tile::matrixOf(op->getOperand(0)).elementType)));
  };
  return graph.walk(isNarrow).wasInterrupted();
}

bool keepsCodes(attn::GraphOp graph) {
  auto isCoded = [](tile::CopyOp copy) {
    return WalkResult(failure(isa<tile::CodeType>(copy.getMatrix().getElementType())));
  };
  return graph.walk(isCoded).wasInterrupted();
}

/// Kernels, after the primitives that they need.
std::string section(attn::GraphOp graph, const Gpu& gpu, uint64_t warps, const Source& kernels) {
  std::string text =
      fmt::format("constexpr int kRoleWarps = {}; // warps that share each tile\n", warps);
  auto add = [&](std::string_view part) { text += fmt::format("\n{}", part); };
  add(templates::tiles);
  add(templates::memory);
  const bool narrow = multipliesBytes(graph) || hasAny<tile::WidenOp, tile::TransposeOp>(graph);
  if (narrow || hasAny<attn::LookupOp, tile::SummaryOp, tile::SeekOp, tile::SeekOnOp, tile::LeastOp,
                       attn::GatherOp, tile::LookupOp>(graph))
    add(templates::tables);
  if (hasAny<tile::LookupOp>(graph)) add(templates::biases);
  if (warps > 1) add(templates::tma);
  add(warps > 1 ? templates::hopper : templates::ampere);
  if (warps > 1) add(wgmmaWrappers(graph));
  if (const std::optional<Type> products = graph.getProducts(); products && warps == 1) {
    add(fmt::format("constexpr bool kRoundsToTf32 = {};\n", products->isTF32()));
    add(templates::floats);
  }
  if (hasAny<tile::ClearOp, tile::AtomicAddOp, tile::ConvertOp>(graph)) add(templates::sums);
  if (hasAny<tile::AddOp, tile::CollectOp, tile::WritePartOp>(graph)) add(templates::tiled);
  if (hasAny<tile::SignalOp, tile::CountOp, tile::AwaitCountOp>(graph)) add(templates::counts);
  if (hasAny<tile::TabulateOp, tile::RowOp>(graph)) add(templates::statistics);
  if (warps > 1 && hasAny<tile::WriteOp, tile::FenceOp, tile::ResidueOp>(graph))
    add(templates::sharing);
  if (warps == 1 && hasAny<tile::WritePartOp>(graph)) add(templates::exchange);
  if (narrow || hasAny<attn::GatherOp>(graph)) {
    add(fmt::format("constexpr int kCapability = {}; // of the target\n", gpu.capability));
    add(templates::codes);
  }
  if (narrow) add(templates::narrow);
  if (warps > 1 && hasAny<tile::PromoteOp, tile::AddOuterOp>(graph)) add(templates::accumulation);
  if (hasAny<attn::GatherOp>(graph)) {
    add(templates::layouts);
    add(templates::gathering);
    if (warps == 1 && keepsCodes(graph)) add(templates::coded);
    if (warps > 1 && narrow) add(templates::transposing);
  }
  if (hasAny<tile::StoreScoresOp, tile::SelectOp, tile::StoreKthOp, tile::StoreSelectedOp,
             tile::BarrierOp>(graph))
    add(templates::selection);
  if (hasAny<tile::SchedulerOp>(graph)) add(templates::lists);
  if (hasAny<tile::FoldOp, tile::MergeOp>(graph)) add(templates::folding);
  if (hasAny<tile::SplitOp, tile::PlanOp, tile::MergeOp>(graph)) {
    add(templates::splits);
    add(templates::plans);
    add(templates::merging);
  }
  auto clears = [](auto op) { return !op.getPacked().empty(); };
  if (llvm::any_of(graph.getOps<tile::SchedulerOp>(), clears) ||
      llvm::any_of(graph.getOps<tile::MergeOp>(), clears))
    add(templates::spare);
  add(fmt::format("// ---- {:-<92}\n", "The kernels "));
  add(kernels.text());
  return text;
}

/// What the kernels call, and so what no name in them may hide, as a draft of them shows.
std::optional<Source::Vocabulary> vocabularyOf(attn::GraphOp graph, const Gpu& gpu) {
  Planner planner(graph);
  Source draft;
  for (Operation* op : launchesOf(graph))
    if (auto summary = dyn_cast<tile::SummaryOp>(op))
      planner.addStep(summary, "", /*isDependentLaunch=*/false);
    else if (failed(emitKernel(draft, planner, op, "", gpu)))
      return std::nullopt;
  Source::Vocabulary vocabulary;
  draft.addWordsTo(vocabulary);
  return vocabulary;
}

} // namespace

std::optional<EmittedCode> emitGraph(attn::GraphOp graph, const Gpu& gpu) {
  if (stageOf(graph) != Stage::Scheduled) {
    graph.emitOpError("must be scheduled before it is emitted");
    return std::nullopt;
  }
  Planner planner(graph);
  if (failed(planner.verifyOutputs())) return std::nullopt;
  const std::optional<Source::Vocabulary> vocabulary = vocabularyOf(graph, gpu);
  if (!vocabulary) return std::nullopt;
  // Tiles lie otherwise in a warp than in a warpgroup, so each has primitives of its own.
  std::map<uint64_t, Source> sections;
  for (const tile::KernelOp kernel : graph.getOps<tile::KernelOp>())
    sections.try_emplace(roleWarps(kernel), *vocabulary);
  Source& first = sections[roleWarps(*graph.getOps<tile::KernelOp>().begin())];
  StringRef own =
      graph.getName(); // A long one is cut short, but a profile must still tell the passes apart.
  const char* direction = own.consume_back("_backward") ? "Backward" : "";
  const std::string stem = "attnc_" + identifier(own) + direction;
  llvm::StringMap<int> counts;
  for (Operation* op : launchesOf(graph)) {
    const StringRef kind = op->getName().stripDialect();
    const int count = ++counts[kind];
    const std::string name =
        fmt::format("{}_{}{}", stem, kind.str(), count == 1 ? "" : std::to_string(count));
    auto kernel = dyn_cast<tile::KernelOp>(op);
    if (auto summary = dyn_cast<tile::SummaryOp>(op))
      emitSummaryKernel(first, planner, summary, name, gpu);
    else if (failed(
                 emitKernel(kernel ? sections[roleWarps(kernel)] : first, planner, op, name, gpu)))
      return std::nullopt;
  }
  emitCopyKernels(first, planner.plan());

  std::string cuda = launchComment(planner.plan(), gpu);
  for (const auto& [warps, kernels] : sections) {
    const std::string text = section(graph, gpu, warps, kernels);
    cuda += sections.size() == 1 ? "\n" + text
                                 : fmt::format("\nnamespace {0} {{\n\n{1}\n}} // namespace {0}\n",
                                               warps == 1 ? "byWarps" : "byWarpgroups", text);
  }
  return EmittedCode{cuda, std::move(planner.plan())};
}

} // namespace attnc
