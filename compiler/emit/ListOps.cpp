// Lists of work, and the joining of KV splits, as calls to their primitives.
#include "compiler/emit/Statements.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace attnc {
namespace {

std::string lambdaOf(Source& out, StringRef wanted, Region& region) {
  const std::string name = out.fresh(wanted);
  emitLambda(out, fmt::format("const auto {} = ", name), region.front(), ";");
  return name;
}

/// The arguments that both ways to clear take after the batches.
template <typename Op> std::string clearingOf(Source& out, Op op) {
  const std::string first = lambdaOf(out, "firstOf", op.getFirstRow()),
                    count = lambdaOf(out, "countOf", op.getRowCount());
  return fmt::format("{}.sizes[2], {}, {}, {}", out[op.getPacked().front()], first, count,
                     out.list(op.getPacked()));
}

template <typename Op> std::string requestsOf(Source& out, Op op) {
  const std::string rows = lambdaOf(out, "rowsOf", op.getRowCount()),
                    blocks = lambdaOf(out, "blocksOf", op.getBlockCount()),
                    finest = lambdaOf(out, "finestOf", op.getFinest());
  return fmt::format("requestsOf<{}, {}>({}, {}, {}, {})", op.getStep(), op.getWhole(),
                     out.list(op->getOperands()), rows, blocks, finest);
}

void emit(Source& out, tile::SchedulerOp op) {
  if (!op.getPacked().empty()) {
    out.open("if (blockIdx.x != 0) {{");
    const std::string clearing = clearingOf(out, op);
    out.line("return clearSpareRows({}, {});", out[op.getBatches()], clearing);
    out.close();
  }
  std::vector<std::string> functions{lambdaOf(out, "tilesOf", op.getTileCount()),
                                     lambdaOf(out, "blocksOf", op.getBlockCount())};
  for (Region& fact : op.getFacts()) functions.push_back(lambdaOf(out, "factOf", fact));
  out.line("listTiles<{}>({}, {}, {});", op.getFront(), out[op.getBatches()], out[op.getList()],
           fmt::join(functions, ", "));
}

void emit(Source& out, tile::SplitOp op) { out.line("listSplits({});", requestsOf(out, op)); }

void emit(Source& out, tile::PlanOp op) {
  const std::string requests = requestsOf(out, op), name = out.declare(op.getList(), "plan");
  out.line("const WorkPlan {} = planWork({});", name, requests);
  out.bind(op.getCount(), name + ".count");
}

void emit(Source& out, tile::EntryOp op) {
  const std::string name = out.fresh("entry");
  out.line("const int4 {} = {}.entry({});", name, out[op.getList()], out[op.getIndex()]);
  for (const OpResult word : op->getResults())
    out.bind(word, fmt::format("{}.{}", name, "xyzw"[word.getResultNumber()]));
}

void emit(Source& out, tile::SpillOp op) {
  out.line("Spilled<{}> {};", cppType(op.getType()), out.declare(op, "outer"));
}

void emit(Source& out, tile::FoldOp op) {
  const std::string arguments = out.list(op->getOperands());
  out.line("const auto {} = foldInto({});", out.declare(op, "sums"), arguments);
}

void emit(Source& out, tile::MergeOp op) {
  const std::string clear = out.fresh("clear"), listed = out.fresh("listed");
  out.open("const auto {} = [&](int {}) {{", clear, listed);
  if (!op.getPacked().empty()) {
    const std::string clearing = clearingOf(out, op);
    out.line("clearUnlistedRows({}, {}, {});", out[op.getBatches()], listed, clearing);
  }
  out.close("};");
  const std::string epilogue = lambdaOf(out, "epilogue", op.getEpilogue());
  out.line("mergeSplits<{}, {}, {}>({}, {}, {}{}{});",
           op.getOutputs().getType().getDim(attn::kRow).factor, widthOf(op.getOutputs()),
           op.getFolds(), out.list(op->getOperands().take_front(5)), clear, epilogue,
           op.getTargets().empty() ? "" : ", ", out.list(op.getTargets()));
}

} // namespace

bool emitListOp(Source& out, Operation* op) {
  return llvm::TypeSwitch<Operation*, bool>(op)
      .Case<tile::SchedulerOp, tile::SplitOp, tile::PlanOp, tile::EntryOp, tile::SpillOp,
            tile::FoldOp, tile::MergeOp>([&](auto typed) {
        emit(out, typed);
        return true;
      })
      .Default(false);
}

} // namespace attnc
