#include "compiler/schedule/Attribute.h"

#include "compiler/Error.h"
#include "compiler/Signature.h"
#include "compiler/analysis/MaskBounds.h"

using namespace mlir;

namespace attnc {
namespace {

// What a symbol with no hint is taken to be.
constexpr int64_t kLikelyBatch = 2, kLikelyHeads = 32, kLikelyLength = 4096;

} // namespace

std::optional<ChosenSchedule> readSchedule(Operation* op, Attribute attribute) {
  std::string fault = "it isn't a #tile.schedule with every field; run choose-schedule first";
  if (const auto chosen = dyn_cast_if_present<tile::ScheduleAttr>(attribute)) {
    try {
      FixedFields fields;
      fields.parse(chosen.getFields());
      if (const std::optional<Schedule> schedule = fields.whole())
        return ChosenSchedule{*schedule, &findGpu(chosen.getGpu())};
    } catch (const Error& error) {
      fault = error.what();
    }
  }
  op->emitError("bad schedule: ") << fault;
  return std::nullopt;
}

LogicalResult verifyTarget(Operation* op, const Gpu& scheduled, const Gpu& target) {
  if (scheduled.family == target.family) return success();
  return op->emitError() << "this IR is scheduled for the " << StringRef(scheduled.name)
                         << ", which has other instructions than the " << StringRef(target.name)
                         << "; name that GPU, or start from a dump before choose-schedule";
}

std::optional<Problem> problemOf(attn::AttentionOp op) {
  const attn::TensorType query = op.getQuery().getType(), value = op.getValue().getType();
  for (const Value operand : op.getOperands()) {
    const auto type = cast<attn::TensorType>(operand.getType());
    const attn::Dim width = type.getDim(attn::kColumn);
    if (isa<BlockArgument>(operand) && attn::isHalf(type.getElementType()) &&
        type.getElementType() == query.getElementType() && width.isStatic() &&
        width.factor <= kMaxHeadSize)
      continue;
    op.emitOpError() << "needs inputs of the graph, all f16 or all bf16, with head sizes up to "
                     << kMaxHeadSize;
    return std::nullopt;
  }
  auto graph = op->getParentOfType<attn::GraphOp>();
  auto likely = [&](attn::Dim dim, int64_t otherwise) {
    if (dim.isStatic()) return dim.factor;
    const std::optional<int64_t> hint = graph.getHint(dim.symbol);
    return hint ? std::min(*hint * dim.factor, kMaxSize) : otherwise;
  };
  return Problem{
      .keySize = static_cast<int>(query.getDim(attn::kColumn).factor),
      .valueSize = static_cast<int>(value.getDim(attn::kColumn).factor),
      .triangular = MaskBounds(op.getMask()).boundsKeys(),
      .heads = likely(query.getDim(attn::kBatch), kLikelyBatch) *
               likely(query.getDim(attn::kHead), kLikelyHeads),
      .queries = likely(query.getDim(attn::kRow), kLikelyLength),
      .keys = likely(value.getDim(attn::kRow), kLikelyLength),
  };
}

} // namespace attnc
