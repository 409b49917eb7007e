// ChooseSchedule. Needs: fused attentions. Gives: each has a whole schedule that fits the GPU,
// or is joined to a gradient that has, and takes the codes that the GPU can multiply.
#include "compiler/analysis/Joint.h"
#include "compiler/passes/Passes.h"
#include "compiler/schedule/Attribute.h"
#include "compiler/schedule/Choice.h"
#include "compiler/schedule/Narrowing.h"
#include "compiler/schedule/PerKernel.h"

using namespace mlir;

namespace attnc {

LogicalResult chooseSchedules(attn::GraphOp graph, const LoweringOptions& options) {
  if (options.gpu == nullptr) return graph.emitError("choosing a schedule needs a GPU's name");
  const Gpu& gpu = *options.gpu;
  // An op that may lead others chooses before them.
  auto ops = llvm::filter_to_vector(graph.getOps<attn::AttentionOp>(),
                                    [](attn::AttentionOp op) { return Joint(op).partners() > 0; });
  llvm::append_range(ops, graph.getOps<attn::AttentionOp>());
  DenseSet<Operation*> done;
  size_t kernels = 0;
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
      fixed.parse(fieldsFor(options.schedule, kernels++));
      narrowOperands(op, gpu, fixed);
      const std::optional<Problem> problem = problemOf(op);
      if (!problem) return failure();
      const Schedule schedule = chooseSchedule(*problem, gpu, fixed);
      done.insert_range(Joint(op, schedule.joins).members());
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
  const std::vector<std::string> parts = partsOf(options.schedule);
  for (size_t part = std::max<size_t>(kernels, 1); part < parts.size(); ++part)
    if (!StringRef(parts[part]).trim().empty())
      return graph.emitError() << "the schedule has a part " << part + 1 << ", but only " << kernels
                               << " kernels take one; drop it";
  return success();
}

} // namespace attnc
