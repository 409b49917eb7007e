// Gathers, what goes through them, and lists of work, as calls to their primitives.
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

/// Whether the kernel also copies other shapes of matrix or of run from the same rows.
bool sharesRows(tile::CopyOp copy, Value rows) {
  auto differs = [&](tile::CopyOp other) {
    auto describe = other.getSource().getDefiningOp<tile::DescribeOp>();
    return WalkResult(
        failure((describe ? describe.getTensor() : other.getSource()) == rows &&
                (other.getSource() != copy.getSource() || other.getMatrix() != copy.getMatrix())));
  };
  return copy->getParentOfType<tile::KernelOp>().walk(differs).wasInterrupted();
}

/// A bit for each of the batch, head and row of a gather's places that takes a look-up by row. A
/// gather keeps those for one shape of copy alone, so with several it keeps none.
int lookedUp(tile::CopyOp copy, Value tensor) {
  auto gather = tensor.getDefiningOp<attn::GatherOp>();
  if (!gather || sharesRows(copy, tensor)) return 0;
  auto entries = llvm::to_vector_of<Value>(gather.getBody()->getOps<attn::LookupOp>());
  llvm::erase_if(entries, [&](Value entry) {
    return !dependsOn(entry, gather.getBody()->getArgument(attn::kRow));
  });
  int bits = 0;
  for (auto [axis, index] : llvm::enumerate(attn::placeOf(gather)->getOperands().take_front(3)))
    if (dependsOn(index, entries)) bits |= 1 << axis;
  return bits;
}

bool emit(Source& out, attn::DequantizeOp op) {
  const std::string arguments = out.list(op->getOperands());
  out.line("const auto {} = dequantized<{}, {}>({});", out.declare(op, "codes"),
           op.getBits().value_or(8), op.getScales() ? widthOf(op) / widthOf(op.getScales()) : 0,
           arguments);
  return true;
}

bool emit(Source& out, attn::GatherOp op) {
  const std::string source = out[op.getSource()];
  emitLambda(out, fmt::format("auto {} = gathered({}, ", out.declare(op, "rows"), source),
             *op.getBody(), ");");
  return true;
}

/// A copy of runs that comes straight after its slot's acquire does the waiting for that.
bool acquires(tile::CopyOp op) {
  return !op.getBounds().empty() && op.getSource().getDefiningOp<tile::DescribeOp>() &&
         isa_and_present<tile::AcquireOp>(op->getPrevNode()) &&
         op.getSlot().getDefiningOp() == op->getPrevNode();
}

bool emit(Source& out, tile::AcquireOp op) {
  auto copy = dyn_cast_if_present<tile::CopyOp>(op->getNextNode());
  if (!copy || !acquires(copy)) return false;
  out.line("const auto {} = {}.upcoming();", out.declare(op), out[op.getPort()]);
  return true;
}

bool emit(Source& out, tile::CopyOp op) {
  if (op.getBounds().empty()) return false;
  const tile::Matrix matrix = tile::matrixOf(op.getMatrix());
  const std::string shape = fmt::format("Shared<{}, {}, {}>, {}", cppType(matrix.elementType),
                                        matrix.rows, matrix.columns, widthOf(op.getSource()));
  const std::string operands = out.list(op->getOperands());
  if (auto describe = op.getSource().getDefiningOp<tile::DescribeOp>())
    out.line("copyInRuns<{}, {}, {}, {:#05b}, {}>({}, {});", shape, copiers(op), describe.getRows(),
             lookedUp(op, describe.getTensor()), acquires(op), operands, out[describe.getTensor()]);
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

/// A buffer is aligned, and takes 16 bytes at a time. An input may have any strides.
bool emit(Source& out, tile::StoreOp op) {
  const attn::TensorType target = op.getTarget().getType();
  if (!op.getTarget().getDefiningOp<attn::GatherOp>() || target.getRank() == 3) return false;
  if (!isa<BlockArgument>(tile::storageOf(op.getTarget()))) {
    if (attn::isByte(target.getElementType())) {
      out.line("store{}<{}{}>({}, {});", op.getWide() ? "Codes" : "Elements",
               widthOf(op.getTarget()), op.getWide() ? "" : ", 2",
               out.list(op->getOperands().drop_front()), out[op.getValue()]);
      return true;
    }
    if (op.getWide() || !attn::isHalf(target.getElementType()) ||
        tile::matrixOf(op.getValue()).columns % 32 != 0)
      return false;
    out.line("storeTraded<{}>({}, {});", widthOf(op.getTarget()),
             out.list(op->getOperands().drop_front()), out[op.getValue()]);
    return true;
  }
  out.line("storeElements<{}, {}>({}, {});", widthOf(op.getTarget()), op.getWide() ? 8 : 2,
           out.list(op->getOperands().drop_front()), out[op.getValue()]);
  return true;
}

bool emit(Source& out, tile::DealOp op) {
  if (!op.getPacked().empty()) {
    const std::string first = out.fresh("firstOf"), count = out.fresh("countOf");
    out.open("if (blockIdx.x != 0) {{");
    emitLambda(out, fmt::format("const auto {} = ", first), op.getFirstRow().front(), ";");
    emitLambda(out, fmt::format("const auto {} = ", count), op.getRowCount().front(), ";");
    out.line("return clearSpareRows({}, {}.sizes[2], {}, {}, {});", out[op.getBatches()],
             out[op.getPacked().front()], first, count, out.list(op.getPacked()));
    out.close();
  }
  const std::string tiles = out.fresh("tilesOf"), blocks = out.fresh("blocksOf");
  emitLambda(out, fmt::format("const auto {} = ", tiles), op.getTileCount().front(), ";");
  emitLambda(out, fmt::format("const auto {} = ", blocks), op.getBlockCount().front(), ";");
  out.line("dealPieces<{}, {}>({}, {}, {});", op.getLeast(), op.getMost(),
           out.list(op->getOperands().take_front(4)), tiles, blocks);
  return true;
}

bool emit(Source& out, tile::MergeOp op) {
  const std::string epilogue = out.fresh("epilogue");
  emitLambda(out, fmt::format("const auto {} = ", epilogue), op.getEpilogue().front(), ";");
  out.line("mergePieces<{}, {}>({}, {}{}{});", op.getOutputs().getType().getDim(attn::kRow).factor,
           widthOf(op.getOutputs()), out.list(op->getOperands().take_front(6)), epilogue,
           op.getTargets().empty() ? "" : ", ", out.list(op.getTargets()));
  return true;
}

} // namespace

bool emitLayoutOp(Source& out, Operation* op) {
  return llvm::TypeSwitch<Operation*, bool>(op)
      .Case<attn::DequantizeOp, attn::GatherOp, tile::AcquireOp, tile::CopyOp, tile::PrefetchRowsOp,
            tile::StoreOp, tile::DealOp, tile::MergeOp>(
          [&](auto typed) { return emit(out, typed); })
      .Default(false);
}

} // namespace attnc
