#include "compiler/choose/Selections.h"

#include "compiler/Refuse.h"
#include "compiler/Signature.h"
#include "compiler/analysis/Separation.h"
#include "compiler/choose/Attribute.h"
#include "compiler/choose/Narrowing.h"
#include "compiler/choose/PerKernel.h"
#include "compiler/support/Places.h"

using namespace mlir;

namespace attnc {
namespace {

constexpr int64_t kLikelyQueries = 4096;

FixedFields fieldsOf(const std::string& fixed, bool takesFields) {
  FixedFields given, own;
  given.parse(fieldsFor(fixed, 0));
  if (takesFields && partsOf(fixed).size() > 1)
    refuse("a graph that only chooses keys takes one schedule; drop its other parts");
  if (!takesFields && !given.allowsHopper()) own.parse("family=ampere");
  return takesFields ? given : own;
}

} // namespace

std::optional<SelectionProblem> problemOf(attn::SelectionOp op) {
  const attn::TensorType query = op.getQuery().getType();
  const Type element = query.getElementType();
  const attn::Dim width = query.getDim(attn::kColumn), rows = query.getDim(attn::kRow);
  if (element != op.getKey().getType().getElementType() || !isa<FloatType>(element) ||
      !(attn::isMultipliable(element) || element.isF32()) || !width.isStatic() ||
      width.factor > kMaxLatentSize) {
    op.emitOpError() << "needs operands that are both f16, bf16 or f32, with a head size up to "
                     << kMaxLatentSize;
    return std::nullopt;
  }
  auto graph = op->getParentOfType<attn::GraphOp>();
  const std::optional<int64_t> hint = rows.isStatic() ? 1 : graph.getHint(rows.symbol);
  return SelectionProblem{
      .keySize = static_cast<int>(width.factor),
      .heads = static_cast<int>(op.getSummedHeads()),
      .heldValues = static_cast<int>(Separation(op.getTerm()).byQuery.size()),
      // The columns' arrangement decides the order in which heads are added.
      .queries = hint && !graph.getBatchInvariant() ? *hint * rows.factor : kLikelyQueries,
      .elementBytes = static_cast<int>(element.getIntOrFloatBitWidth() / 8),
      .dequantized = isDequantized(op.getQuery()) || isDequantized(op.getKey())};
}

LogicalResult scheduleSelection(attn::SelectionOp op, const Gpu& gpu, const std::string& fixed,
                                bool takesFields) {
  const auto earlier = dyn_cast_if_present<tile::ScheduleAttr>(op.getScheduleAttr());
  if (op.getScheduleAttr() && !earlier) return op.emitOpError("needs a #tile.schedule, or none");
  try {
    FixedFields fields = fieldsOf(fixed, takesFields);
    if (earlier) {
      if (failed(verifyTarget(op, findGpu(earlier.getGpu()), gpu))) return failure();
      fields = FixedFields();
      fields.parse(earlier.getFields());
      if (takesFields) fields.parse(fixed);
    }
    std::optional<SelectionProblem> problem = problemOf(op);
    if (problem && familyOf(*problem, gpu, fields) == Family::Hopper) {
      narrowOperands(op);
      problem = problemOf(op);
    }
    if (!problem) return failure();
    op.setScheduleAttr(tile::ScheduleAttr::get(op.getContext(), gpu.name,
                                               toString(chooseSchedule(*problem, gpu, fields))));
    return success();
  } catch (const Error& error) {
    return op.emitError(error.what());
  }
}

} // namespace attnc
