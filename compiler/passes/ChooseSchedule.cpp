// ChooseSchedule. Needs: fused attentions. Gives: each has a whole schedule that fits the GPU,
// or is joined to a gradient that has, and takes the codes that the GPU can multiply. Refuses a
// fixed field that no kernel takes.
#include "compiler/Refuse.h"
#include "compiler/analysis/FusedPasses.h"
#include "compiler/choose/Attribute.h"
#include "compiler/choose/Choice.h"
#include "compiler/choose/Narrowing.h"
#include "compiler/choose/PerKernel.h"
#include "compiler/choose/Selections.h"
#include "compiler/passes/Passes.h"

#include <llvm/ADT/ScopeExit.h>

using namespace mlir;

namespace attnc {
namespace {

struct Chosen {
  Problem problem;
  Schedule schedule;
  bool hasSoftmax = false;
};

/// Why a kernel does nothing with what is fixed of a field, or null.
const char* whyUnused(const Chosen& kernel, const FixedFields& fixed, const ScheduleField& field) {
  const auto& [problem, schedule, hasSoftmax] = kernel;
  const int value = field.get(schedule);
  const std::string_view name = field.name;
  if (!fixed.allows(field, value)) {
    if (name == "splits") return "only a forward softmax of 16-bit queries can have its keys split";
    if (name != "loop") return "it contradicts another field";
    if (!problem.gradient) return "this is a forward pass";
    return isBackward(static_cast<Loop>(fixed.values(field).back()))
               ? "too few gradients here can share a kernel; a deterministic dQ never does"
               : "this is a backward pass";
  }
  if (fixed.isComplete()) return nullptr;
  if (name == "lazyMaximum" && !hasSoftmax) return "there is no running maximum here";
  if (name == "lazyMaximum" && value != 0 && problem.invariant)
    return "a batch-invariant softmax seeks its maximum in every block";
  if (schedule.family == Family::Ampere && convertsCodes(problem, schedule) &&
      ((name == "stages" && value != 1) || (name == "spareSlot" && value != 0)))
    return "codes that are converted on their way in have one stage";
  if (value == field.get(Schedule())) return nullptr; // it asks for nothing
  if (name == "packedHeads" && problem.group == 1) return "no heads share their keys";
  if (((name == "splitBlocks" && !problem.folds) || name == "splitFill") && schedule.splits == 1)
    return "the keys aren't split";
  return nullptr;
}

/// Throws Error unless each of the fields is taken by one of the kernels. A complete schedule, as
/// tuning files and dumps hold them, must name fields that its kernel has no use for.
void refuseUnused(const FixedFields& fixed, ArrayRef<Chosen> kernels) {
  for (const ScheduleField& field : scheduleFields()) {
    const auto takes = [&](const Chosen& kernel) { return !whyUnused(kernel, fixed, field); };
    if (fixed.values(field).empty() || llvm::any_of(kernels, takes)) continue;
    refuse("no kernel takes {}: {}; leave it out", fixed.entryOf(field),
           kernels.empty() ? "the graph has no attention" : whyUnused(kernels[0], fixed, field));
  }
}

LogicalResult verifyAllUsed(attn::GraphOp graph, const LoweringOptions& options,
                            ArrayRef<Chosen> kernels) {
  const std::vector<std::string> parts = partsOf(options.schedule);
  for (size_t part = 0; part < parts.size(); ++part) {
    if (StringRef(parts[part]).trim().empty()) continue;
    if (part >= std::max<size_t>(kernels.size(), 1))
      return graph.emitError() << "the schedule has a part " << part + 1 << ", but only "
                               << kernels.size()
                               << (kernels.size() == 1 ? " kernel takes" : " kernels take")
                               << " one; drop it";
    if (options.skipsUnusedFields) continue;
    try {
      FixedFields fixed;
      fixed.parse(parts[part]);
      refuseUnused(fixed, parts.size() == 1 ? kernels : kernels.drop_front(part).take_front());
    } catch (const Error& error) {
      return graph.emitError() << (parts.size() == 1
                                       ? ""
                                       : fmt::format("in part {} of the schedule, ", part + 1))
                               << StringRef(error.what());
    }
  }
  return success();
}

} // namespace

LogicalResult chooseSchedules(attn::GraphOp graph, const LoweringOptions& options) {
  if (options.gpu == nullptr) return graph.emitError("choosing a schedule needs a GPU's name");
  const Gpu& gpu = *options.gpu;
  // Where there is any attention, the fixed fields are meant for that.
  const bool onlySelects =
      graph.getOps<attn::AttentionOp>().empty() && !graph.getOps<attn::SelectionOp>().empty();
  for (const attn::SelectionOp op : graph.getOps<attn::SelectionOp>())
    if (failed(scheduleSelection(op, gpu, options.schedule, onlySelects))) return failure();
  if (onlySelects) return success();
  // An op that may lead others chooses before them.
  auto ops = llvm::filter_to_vector(graph.getOps<attn::AttentionOp>(), [](attn::AttentionOp op) {
    return FusedPasses(op).fusable() > 0;
  });
  llvm::append_range(ops, graph.getOps<attn::AttentionOp>());
  DenseSet<Operation*> done;
  // Until the end, a joined gradient has a placeholder for a schedule, so no other leader takes it.
  SmallVector<attn::AttentionOp> joined;
  const llvm::scope_exit cleanup([&] {
    for (attn::AttentionOp op : joined) op.removeScheduleAttr();
  });
  SmallVector<Chosen> kernels;
  for (attn::AttentionOp op : ops) {
    if (done.contains(op)) continue;
    const auto earlier = dyn_cast_if_present<tile::ScheduleAttr>(op.getScheduleAttr());
    if (op.getScheduleAttr() && !earlier) return op.emitOpError("needs a #tile.schedule, or none");
    try {
      FixedFields fixed;
      if (earlier) {
        if (failed(verifyTarget(op, findGpu(earlier.getGpu()), gpu))) return failure();
        fixed.parse(earlier.getFields());
      }
      fixed.parse(fieldsFor(options.schedule, kernels.size()));
      narrowOperands(op, gpu, fixed);
      const std::optional<Problem> problem = problemOf(op);
      if (!problem) return failure();
      const Schedule schedule = chooseSchedule(*problem, gpu, fixed);
      kernels.push_back({*problem, schedule, op.getReduction() == attn::Reduction::Softmax});
      if (earlier && options.schedule.empty()) refuseUnused(fixed, kernels.back());
      for (attn::AttentionOp member : FusedPasses(op, fusedGradients(schedule.loop)).members()) {
        done.insert(member);
        if (member != op)
          joined.emplace_back(member).setScheduleAttr(UnitAttr::get(op.getContext()));
      }
      op.setScheduleAttr(tile::ScheduleAttr::get(
          op.getContext(), gpu.name,
          toString(schedule, problem->cached || problem->ragged || problem->gradient)));
    } catch (const Error& error) {
      const auto [reason, note] = StringRef(error.what()).split("\nnote: ");
      InFlightDiagnostic diagnostic = op.emitError(reason);
      if (earlier)
        diagnostic.attachNote() << "fields that you delete from the schedule are chosen anew";
      else if (!note.empty())
        diagnostic.attachNote() << note.str();
      return diagnostic;
    }
  }
  return verifyAllUsed(graph, options, kernels);
}

} // namespace attnc
