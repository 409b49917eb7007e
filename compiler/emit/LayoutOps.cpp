// Gathers, and what goes through them, as calls to their primitives.
#include "compiler/emit/Statements.h"
#include "compiler/support/Builder.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace attnc {
namespace {

/// The warps that make a copy together.
std::string copiers(Operation* op) {
  auto role = op->getParentOfType<tile::RoleOp>();
  if (!role || role.getSolo()) return "1";
  return std::to_string(role.getWarps() > 1 ? role.getWarps() : role.getCount());
}

bool emit(Source& out, attn::DequantizeOp op) {
  const std::string arguments = out.list(op->getOperands());
  const tile::CodeType code = tile::codeOf(op);
  out.line("const auto {} = dequantized<{}, {}{}>({});", out.declare(op, "codes"), code.getBits(),
           code.getGroup(), op.getTail() ? fmt::format(", {}", widthOf(op.getTail())) : "",
           arguments);
  return true;
}

bool emit(Source& out, attn::GatherOp op) {
  const std::string source = out[op.getSource()];
  emitLambda(out, fmt::format("auto {} = gathered({}, ", out.declare(op, "rows"), source),
             *op.getBody(), ");");
  return true;
}

bool emit(Source& out, tile::CopyOp op) {
  if (op.getBounds().empty()) return false;
  const tile::Matrix matrix = tile::matrixOf(op.getMatrix());
  const std::string shape = fmt::format("Shared<{}, {}, {}>, {}", cppType(matrix.elementType),
                                        matrix.rows, matrix.columns, widthOf(op.getSource()));
  const std::string operands = out.list(op->getOperands());
  auto acquire = dyn_cast_if_present<tile::AcquireOp>(op->getPrevNode());
  if (op.getTransposed())
    out.line("copyTransposed<{}, {}>({});", matrix.rows, matrix.columns, operands);
  else if (auto map = op.getSource().getDefiningOp<tile::TensorMapOp>())
    out.line("copyInRuns<{}, {}, {}, {:#05b}, {}>({}, {});", shape, copiers(op), map.getRows(),
             op.getKeeps(), acquire && acquire.getDeferred(), operands, out[map.getTensor()]);
  else if (tile::ringOf(op.getPort()).getLockstep())
    out.line("copyTogether<{}, {}, {}>({});", shape, copiers(op), op.getOnce(), operands);
  else
    out.line("copyForOthers<{}, {}>({});", shape, copiers(op), operands);
  return true;
}

bool emit(Source& out, tile::PrefetchRowsOp op) {
  out.line("prefetchGathered<{}, {}, {}>({});", op.getCount(), widthOf(op.getSource()), copiers(op),
           out.list(op->getOperands()));
  return true;
}

bool emit(Source& out, tile::StoreOp op) {
  const std::optional<tile::StoreWay> way = op.getWay();
  if (!way) return false;
  const int64_t width = widthOf(op.getTarget());
  const std::string function =
      way == tile::StoreWay::Elements
          ? fmt::format("storeElements<{}, {}>", width, op.getWide() ? 8 : 2)
      : way == tile::StoreWay::Codes ? fmt::format("storeCodes<{}>", width)
                                     : fmt::format("storeShuffled<{}>", width);
  out.line("{}({}, {});", function, out.list(op->getOperands().drop_front()), out[op.getValue()]);
  return true;
}

} // namespace

bool emitLayoutOp(Source& out, Operation* op) {
  return llvm::TypeSwitch<Operation*, bool>(op)
      .Case<attn::DequantizeOp, attn::GatherOp, tile::CopyOp, tile::PrefetchRowsOp, tile::StoreOp>(
          [&](auto typed) { return emit(out, typed); })
      .Default(false);
}

} // namespace attnc
