// Each tile op as a call to its primitive.
#include "compiler/emit/Statements.h"
#include "compiler/support/Names.h"

#include <llvm/ADT/TypeSwitch.h>
#include <mlir/Dialect/Utils/StaticValueUtils.h>

using namespace mlir;
using namespace attnc::tile;

namespace attnc {
namespace {

std::string matrixArguments(Type type) {
  const Matrix matrix = matrixOf(type);
  return fmt::format("{}, {}, {}", cppType(matrix.elementType), matrix.rows, matrix.columns);
}

class TileEmitter {
public:
  TileEmitter(Source& out, Operation* op) : out_(out), op_(op) {}

  // ---- Tiles in registers ----

  void emit(FillOp op) { define("filled<{}>({})", cppType(op.getType()), out_[op.getValue()]); }
  void emit(IotaOp op) {
    define("iota<{}{}>({})", cppType(op.getType()), op.getWide() ? ", 8" : "", out_[op.getFirst()]);
  }
  void emit(ResidueOp) { define("residueOf({})", operands()); }
  void emit(RestoreOp) { define("restored({})", operands()); }
  void emit(RowMaxOp op) {
    define("rowMax{}({})", op.getPropagateNan() ? "<true>" : "", operands());
  }
  void emit(RowSumOp) { define("rowSum({})", operands()); }
  void emit(AnyOp) { define("anyOf({})", operands()); }
  void emit(MostOp) { define("mostOf({})", operands()); }

  void emit(MapOp op) {
    const std::string name = out_.declare(op.getResult());
    std::string call = fmt::format("map<{}>(", cppType(op.getResult().getType()));
    if (op.getSums()) {
      out_.bind(op.getSums(), out_.fresh("sums"));
      out_.line("auto {} = {};", out_[op.getSums()], out_[op.getAddend()]);
      call =
          fmt::format("mapAndSum<{}>({}, ", cppType(op.getResult().getType()), out_[op.getSums()]);
    }
    emitLambda(out_, fmt::format("const auto {} = {}", name, call), *op.getBody(),
               fmt::format(", {});", out_.list(op.getInputs())));
  }

  void emit(KeepColumnsOp op) {
    std::string text = out_[op.getInput()];
    const char* hidden = op.getZeros() ? "0" : "-infinity()";
    if (op.getBegin())
      text = fmt::format("keepFrom({}, {}, {})", text, out_[op.getBegin()], hidden);
    if (op.getEnd()) text = fmt::format("keepBefore({}, {}, {})", text, out_[op.getEnd()], hidden);
    define("{}", text);
  }

  void emit(SliceOp op) {
    const Matrix result = matrixOf(op.getType());
    if (isa<SharedType>(op.getType()))
      define("{}.slice<{}, {}>({})", out_[op.getInput()], result.rows, result.columns, operands(1));
    else
      define("columnsOf<{}, {}>({})", cppType(op.getType()), out_[op.getColumn()],
             out_[op.getInput()]);
  }

  // ---- Tables ----

  void emit(attn::LookupOp op) {
    const ValueRange at = op.getIndices();
    // A list's first row holds its length alone.
    if (llvm::any_of(op.getTable().getUsers(), llvm::IsaPred<SchedulerOp>) && at.size() == 2 &&
        op.getTable().getDefiningOp<BufferOp>() && !getConstantIntValue(at[0]) &&
        getConstantIntValue(at[1]))
      define("lookUpListed<{}>({}, {})", *getConstantIntValue(at[1]), out_[op.getTable()],
             out_[at[0]]);
    else if (op.getRun() == 1)
      define("lookUp({})", operands());
    else
      define("lookUpInRun<{}, {}>({})", op.getRun(), widthOf(op.getTable()), operands());
  }

  void emit(LookupOp op) {
    define("lookUpTile<{}, {}, {}>({}){}", cppType(op.getType()), op.getRowAxis(),
           op.getColumnAxis(), operands(), op.getRaw() ? "" : ".arranged()");
  }
  void emit(ArrangeOp) { define("{}", method("arranged")); }

  void emit(RangeOp op) {
    auto summary = op.getSummary().getDefiningOp<SummaryOp>();
    const std::string bounds = out_.fresh(nameOf(op.getLow()));
    const std::string range =
        fmt::format("rangeOf<{}>({}, {{{}}}, {{{}}})", fmt::join(summary.getCell(), ", "),
                    out_[summary], out_.list(op.getFirst()), out_.list(op.getLast()));
    out_.line("const auto {} = {};", bounds,
              op.getLow().getType().isF32() ? fmt::format("fromRanks({})", range) : range);
    out_.bind(op.getLow(), bounds + ".low");
    out_.bind(op.getHigh(), bounds + ".high");
  }

  void emit(LeastOp op) {
    emitLambda(out_, fmt::format("const float {} = leastOf({}, ", out_.declare(op), operands()),
               *op.getBody(), ");");
  }

  void emit(SeekOp op) {
    emitLambda(out_, fmt::format("const int {} = seek({}, ", out_.declare(op), operands()),
               *op.getBody(), ");");
  }

  void emit(SeekOnOp op) {
    const std::string name = out_.fresh(nameOf(op.getNext()));
    emitLambda(out_, fmt::format("const Search {} = seekOn({}, ", name, operands()), *op.getBody(),
               ");");
    for (auto [result, field] :
         llvm::zip(op.getResults(), std::array{".next", ".tested", ".passed"}))
      out_.bind(result, name + field);
  }

  // ---- Counts ----

  void emit(SignalOp op) { out_.line("signalCount<{}>({});", op.getReleases(), operands()); }
  void emit(CountOp) { define("countAt({})", operands()); }
  void emit(AwaitCountOp) { define("awaitCount({})", operands()); }

  // ---- Matmuls ----

  void emit(MatmulOp op) {
    const std::string zeros =
        op.getAddend() ? "" : fmt::format(", filled<{}>(0)", cppType(op.getType()));
    define("multiply<{}{}>({}{})", op.getTransposeB(), op.getMirrored() ? ", true" : "", operands(),
           zeros);
  }
  void emit(MatmulAsyncOp op) {
    const std::string a =
        op.getTransposeA() ? fmt::format("flipped({})", out_[op.getA()]) : out_[op.getA()];
    define("multiplyAsync<{}>({}, {})", op.getTransposeB(), a, operands(1));
  }
  void emit(WaitOp op) { define("waitFor<{}>({})", op.getLeaving(), operands()); }

  // ---- CTAs and the ping-pong ----

  void emit(CtaOp) { define("int(blockIdx.x)"); }
  void emit(NextWorkOp op) {
    auto role = op->getParentOfType<RoleOp>();
    define("nextWorkIndex{}({})", role && !role.getSolo() ? "Together" : "", operands());
  }
  void emit(StartOp op) { emitStart(out_, op->getParentOp(), op.getHolds()); }
  void emit(PingPongOp op) {
    auto role = op->getParentOfType<RoleOp>();
    out_.line("const PingPong<{}> {}({});", role.getCount(), out_.declare(op, "pingPong"),
              out_[role.getBody()->getArgument(0)]);
  }
  void emit(PingPongWaitOp) { out_.line("{}.wait();", operands()); }
  void emit(PingPongSignalOp) { out_.line("{}.signal();", operands()); }

  // ---- Rings ----

  void emit(RingOp op) {
    const std::string name = out_.declare(op, "ring");
    const std::string place =
        fmt::format("{}, {}, {}", op.getDepth(), op.getBytes(), op.getOffset().value_or(0));
    if (op.getLockstep()) {
      out_.line("using {} = LockstepPort<{}, {}>;", name, place,
                op->getParentOfType<KernelOp>().getThreads());
      return;
    }
    const uint64_t control = op.getControlOffset().value_or(0);
    const bool byWarpgroup = llvm::any_of(op->getUsers(), [](Operation* open) {
      return !open->getParentOfType<RoleOp>().getSolo() &&
             llvm::any_of(open->getUsers(), llvm::IsaPred<PublishOp>);
    });
    const char* writers = byWarpgroup ? ", kRoleWarps" : "";
    out_.line("using {} = Port<{}, {}{}>;", name, place, control, writers);
    out_.line("setUpRing<{}, {}, {}{}>();", op.getBanks() * op.getDepth(), control, op.getReaders(),
              writers);
  }
  void emit(OpenOp op) {
    out_.line("{} {}{{{}}};", out_[op.getRing()], out_.declare(op, "port"), out_[op.getBank()]);
  }
  void emit(AcquireOp op) { define("{}", method(op.getDeferred() ? "upcoming" : "acquire")); }
  void emit(PublishOp op) {
    if (op.getConverged()) out_.line("__syncwarp();");
    out_.line("{};", method("publish"));
  }
  void emit(FenceOp) { out_.line("fenceForMatmuls();"); }
  void emit(ReleaseOp op) {
    out_.line("{};", method(op.getElect() ? "releaseByElection" : "release"));
  }
  void emit(PostOp) { out_.line("{};", method("post")); }
  void emit(AwaitOp op) {
    const bool lockstep = ringOf(op.getPort()).getLockstep();
    define("{}", method(op.getCovered() ? "next"
                        : lockstep      ? fmt::format("await<{}>", op.getLeaving())
                                        : "await"));
  }
  void emit(FetchOp op) {
    const std::string message = out_.fresh(nameOf(op.getFirst()));
    out_.line("const Message {} = {};", message, method("fetch"));
    for (const OpResult word : op->getResults())
      out_.bind(word, fmt::format("{}.words[{}]", message, word.getResultNumber()));
  }
  void emit(PutOp) { out_.line("{};", method("put")); }
  void emit(GetOp op) {
    for (const Value tile : op.getTiles())
      out_.line("{} {};", cppType(tile.getType()), out_.declare(tile, "passed"));
    out_.line("{}.get({}, {});", out_[op.getPort()], out_[op.getSlot()], out_.list(op.getTiles()));
  }
  void emit(WriteOp) { out_.line("writeTiles({});", operands()); }
  void emit(WritePartOp op) {
    out_.line("writePart({}.view<Shared<{}>>({}), {});", out_[op.getPort()],
              matrixArguments(op.getMatrix()), out_[op.getSlot()], operands(2));
  }
  void emit(TabulateOp op) {
    emitLambda(out_,
               fmt::format("tabulate{}<{}, {}>({}, ", carriesAddends(op.getPort()) ? "Addend" : "",
                           op.getRow().getColumns(), op.getIndex(), operands()),
               *op.getBody(), ");");
  }
  void emit(RowOp op) {
    if (carriesAddends(op.getPort())) return define("addendIn<{}>({})", op.getIndex(), operands());
    define("tabulated<{}, {}>({})", cppType(op.getType()), op.getIndex(), operands());
  }
  void emit(ViewOp op) {
    define("{}", method(fmt::format("view<Shared<{}>>", matrixArguments(op.getType()))));
  }

  // ---- Moving data ----

  void emit(CopyOp op) {
    const bool lockstep = ringOf(op.getPort()).getLockstep();
    const std::string width = lockstep ? fmt::format(", {}", widthOf(op.getSource())) : "";
    out_.line("{};", method(fmt::format("copy<{}{}>", matrixArguments(op.getMatrix()), width)));
  }
  void emit(PrefetchOp op) {
    const Value tensor = storageOf(op.getSource());
    out_.line("prefetchRows<{}, {}>({});", cppType(typeOf(tensor).getElementType()),
              widthOf(tensor), operands());
  }
  void emit(ReadOp op) {
    define("{}Registers({})", op.getStrided() ? "stridedTo" : "to", operands());
  }
  void emit(SplitFloatsOp op) {
    define("splitFloats<{}>({})", op->getParentOfType<KernelOp>().getThreads(), operands());
  }
  void emit(UnstrideOp) { define("unstrided({})", operands()); }
  void emit(StoreOp op) {
    const bool matrix = op.getTarget().getType().getRank() == 4;
    out_.line("store{}{}({}, {});", op.getWide() ? "Wide" : "",
              matrix ? fmt::format("<{}>", widthOf(op.getTarget())) : "",
              out_.list(op->getOperands().slice(1, matrix ? 5 : 4)), out_[op.getValue()]);
  }
  void emit(ScratchOp op) {
    out_.line("const u32 {} = sharedBase() + {};", out_.declare(op, "scratch"),
              op.getOffset().value_or(0));
  }
  void emit(StoreAsyncOp op) {
    out_.line("storeAsync({}, {}, {} + {} * {});", out_.list(op->getOperands().slice(1, 5)),
              out_[op.getValue()], out_[op.getScratch()], out_.operand(op.getBank()),
              op.getScratch().getDefiningOp<ScratchOp>().getBytes());
  }
  void emit(FinishStoresOp) { out_.line("finishStores();"); }

private:
  template <typename... Args> void define(fmt::format_string<Args...> format, Args&&... args) {
    const std::string text = fmt::format(format, std::forward<Args>(args)...);
    out_.line("const auto {} = {};", out_.declare(op_->getResult(0)), text);
  }
  [[nodiscard]] std::string operands(size_t first = 0) const {
    return out_.list(op_->getOperands().drop_front(first));
  }
  /// A call on the first operand, with the others.
  [[nodiscard]] std::string method(std::string_view name) const {
    return fmt::format("{}.{}({})", out_[op_->getOperand(0)], name, operands(1));
  }

  Source& out_;
  Operation* op_;
};

} // namespace

void emitTileOp(Source& out, Operation* op) {
  llvm::TypeSwitch<Operation*>(op)
      .Case<FillOp, IotaOp, ResidueOp, RestoreOp, RowMaxOp, RowSumOp, AnyOp, MostOp, MapOp,
            KeepColumnsOp, SliceOp, MatmulOp, MatmulAsyncOp, WaitOp, CtaOp, NextWorkOp, StartOp,
            PingPongOp, PingPongWaitOp, PingPongSignalOp, RingOp, OpenOp, AcquireOp, PublishOp,
            FenceOp, ReleaseOp, PostOp, AwaitOp, FetchOp, PutOp, GetOp, WriteOp, WritePartOp,
            TabulateOp, RowOp, ViewOp, CopyOp, PrefetchOp, ReadOp, SplitFloatsOp, UnstrideOp,
            StoreOp, ScratchOp, StoreAsyncOp, FinishStoresOp, attn::LookupOp, LookupOp, ArrangeOp,
            RangeOp, LeastOp, SeekOp, SeekOnOp, SignalOp, CountOp, AwaitCountOp>(
          [&](auto typed) { TileEmitter(out, op).emit(typed); });
}

} // namespace attnc
