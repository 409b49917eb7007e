#include "compiler/emit/Planner.h"

#include "compiler/KvSplits.h"
#include "compiler/support/GraphSignature.h"
#include "compiler/support/Places.h"
#include "dialect/attn/ScalarOps.h"

#include <llvm/ADT/SetVector.h>
#include <mlir/IR/Matchers.h>

using namespace mlir;

namespace attnc {
namespace {

constexpr int64_t kClearingCtas = 32; // beside a tile scheduler
using Op = Expression::Op;
using Kind = attn::ScalarKind;

constexpr size_t kMaxTerms = 1024;
constexpr int kMaxNesting = 128;
constexpr int kMaxHeld = Expression::kMaxDepth - 4; // which leaves some for a grid around it
constexpr int64_t kCounterBytes = 16;
// As templates/ has them. In a merge, a warp takes some columns of one row.
constexpr int kSchedulerThreads = 256, kMergeThreads = 128, kMergeColumns = 32;
constexpr int kMergeBlocksPerProcessor = 4; // which fit beside the kernel before it
constexpr int kFillBlocksPerProcessor = 4;
constexpr double kTiledRows = 64, kTiledColumns = 16; // to which a tiled buffer is padded

/// Whether a kernel moves a tensor's rows in aligned runs.
bool isMovedInRuns(Value tensor, bool isBuffer) {
  return llvm::any_of(tensor.getUses(), [&](OpOperand& use) {
    Operation* user = use.getOwner();
    if (auto lookup = dyn_cast<attn::LookupOp>(user)) return lookup.getRun() > 1;
    if (isa<attn::GatherOp, attn::DequantizeOp>(user))
      return use.getOperandNumber() == 0 && isMovedInRuns(user->getResult(0), isBuffer);
    return isa<tile::TensorMapOp, tile::CopyOp, tile::WidenOp, tile::TransposeOp>(user) ||
           (isBuffer && isa<tile::StoreOp>(user));
  });
}

std::optional<Op> hostOp(Operation* op) {
  if (!op->getResult(0).getType().isInteger(32) && !op->getResult(0).getType().isF32())
    return std::nullopt;
  switch (attn::scalarKindOf(op).value_or(Kind::Constant)) {
  case Kind::AddI: return Op::Add;
  case Kind::SubI: return Op::Subtract;
  case Kind::MulI:
  case Kind::MulF: return Op::Multiply;
  case Kind::DivUI:
  case Kind::FloorDivSI: return Op::FloorDivide;
  case Kind::CeilDivSI: return Op::CeilDivide;
  case Kind::MinSI: return Op::Min;
  case Kind::MaxSI:
  case Kind::MaxNumF: return Op::Max;
  default: return std::nullopt;
  }
}

} // namespace

Planner::Planner(attn::GraphOp graph) : graph_(graph), plan_{.signature = signatureOf(graph)} {}

LogicalResult Planner::verifyOutputs() const {
  Operation* end = attn::GraphOp(graph_).getBody()->getTerminator();
  for (const Value output : end->getOperands())
    if (!output.getDefiningOp<tile::BufferOp>() || llvm::count(end->getOperands(), output) != 1)
      return end->emitOpError("must return each result of an attention once, and nothing else");
  if (llvm::count_if(*end->getBlock(), llvm::IsaPred<tile::BufferOp, tile::SummaryOp>) >
      static_cast<int64_t>(Temporary::kMost + end->getNumOperands()))
    return end->emitOpError() << "needs more than " << Temporary::kMost
                              << " temporary tensors; split the graph";
  for (tile::BufferOp buffer : end->getBlock()->getOps<tile::BufferOp>()) {
    const std::optional<Expression> times =
        buffer.getTimes() ? expressionOf(buffer.getTimes()) : Expression();
    if (!times ||
        llvm::is_contained(llvm::map_range(times->terms, [](auto term) { return term.op; }),
                           Op::Processors))
      return buffer.emitOpError(
          "has a size that doesn't follow from the graph's by +, -, *, /, min and max");
  }
  return success();
}

bool Planner::append(Value value, Expression& expression, Ends& ends, int depth) const {
  std::vector<Expression::Term>& terms = expression.terms;
  if (depth >= kMaxNesting || terms.size() > kMaxTerms) return false;
  auto push = [&](Op op, double number = 0) {
    terms.push_back({op, number});
    return true;
  };
  if (ends.contains(value)) return push(Op::Again, static_cast<double>(terms.size() - ends[value]));
  if (auto input = dyn_cast<BlockArgument>(value)) return push(Op::Scalar, signatureIndexOf(input));
  if (APFloat real(0.0F); matchPattern(value, m_ConstantFloat(&real)))
    return real.isFinite() && push(Op::Constant, real.convertToFloat());
  if (APInt whole; matchPattern(value, m_ConstantInt(&whole)))
    return push(Op::Constant, static_cast<double>(whole.getSExtValue()));
  Operation* op = value.getDefiningOp();
  if (isa<tile::ProcessorsOp>(op)) return push(Op::Processors);
  if (auto dim = dyn_cast<attn::DimOp>(op)) {
    const SmallVector<StringAttr> symbols = attn::GraphOp(graph_).getSymbols();
    return push(Op::Symbol,
                static_cast<double>(llvm::find(symbols, dim.getSymbolAttr()) - symbols.begin()));
  }
  const std::optional<Op> binary = hostOp(op);
  if (!binary || !append(op->getOperand(0), expression, ends, depth + 1) ||
      !append(op->getOperand(1), expression, ends, depth + 1))
    return false;
  ends[value] = terms.size();
  return push(*binary);
}

std::optional<Expression> Planner::expressionOf(Value value) const {
  Expression expression;
  Ends ends;
  if (!append(value, expression, ends, 0)) return std::nullopt;
  int held = 0;
  for (const Expression::Term term : expression.terms)
    if ((held += term.op >= Op::Add ? -1 : 1) > kMaxHeld) return std::nullopt;
  return expression;
}

Captures Planner::capturesOf(Operation* kernel) const {
  llvm::SetVector<Value> used;
  auto note = [&](Operation* op) {
    for (Value operand : op->getOperands())
      if (operand.getParentBlock() == kernel->getBlock() || operand.getDefiningOp<attn::DimOp>())
        used.insert(operand);
  };
  kernel->walk<WalkOrder::PreOrder>([&](Operation* op) {
    if (!isa<tile::KernelOp>(op)) note(op); // only the host needs the grid
  });
  Captures captures;
  SmallVector<Value> scalars;
  llvm::SmallDenseMap<StringAttr, Value> dims;
  for (size_t n = 0; n < used.size(); ++n) {
    const Value value = used[n];
    if (matchPattern(value, m_Constant())) continue;
    if (auto dim = value.getDefiningOp<attn::DimOp>())
      if (const auto [first, isNew] = dims.try_emplace(dim.getSymbolAttr(), value); !isNew) {
        captures.aliases.emplace_back(value, first->second);
        continue;
      }
    if (isView(value)) {
      captures.recomputed.push_back(value.getDefiningOp());
      value.getDefiningOp()->walk<WalkOrder::PreOrder>(note);
    } else if (!attn::isScalar(value.getType())) {
      captures.parameters.push_back(value);
      if (auto map = value.getDefiningOp<tile::TensorMapOp>(); map && isView(map.getTensor()))
        used.insert(map.getTensor());
    } else if (expressionOf(value)) {
      scalars.push_back(value);
    } else {
      captures.recomputed.push_back(value.getDefiningOp());
      used.insert_range(value.getDefiningOp()->getOperands());
    }
  }
  // Tensors first, then scalars, so that the parameters pack well and read well.
  llvm::append_range(captures.parameters, scalars);
  llvm::sort(captures.recomputed, [](Operation* a, Operation* b) { return a->isBeforeInBlock(b); });
  return captures;
}

Expression Planner::sizeOf(attn::Dim dim) const {
  Expression size{{{Op::Constant, static_cast<double>(dim.factor)}}};
  if (dim.isStatic()) return size;
  const SmallVector<StringAttr> symbols = attn::GraphOp(graph_).getSymbols();
  size.terms.push_back(
      {Op::Symbol, static_cast<double>(llvm::find(symbols, dim.symbol) - symbols.begin())});
  if (dim.factor == 1)
    size.terms.erase(size.terms.begin());
  else
    size.terms.push_back({Op::Multiply});
  return size;
}

Expression Planner::firstSizeOf(Value buffer) const {
  const attn::Dim dim = cast<attn::TensorType>(buffer.getType()).getDim(0);
  const Value times = buffer.getDefiningOp<tile::BufferOp>().getTimes();
  if (!times) return sizeOf(dim);
  Expression size = expressionOf(times).value_or(Expression());
  if (dim.isOne()) return size;
  llvm::append_range(size.terms, sizeOf(dim).terms);
  size.terms.push_back({Op::Multiply});
  return size;
}

/// A summary has the cells of its table, and for each a least and a greatest value.
int Planner::addTemporary(Value value) {
  const auto [place, isNew] =
      temporaries_.try_emplace(value, plan_.signature.tensors.size() + plan_.temporaries.size());
  if (!isNew) return place->second;
  auto summary = value.getDefiningOp<tile::SummaryOp>();
  const auto type =
      summary ? summary.getTable().getType() : cast<attn::TensorType>(value.getType());
  Temporary temporary{dtypeOf(summary ? boundTypeOf(type) : type.getElementType()), {}};
  for (auto [axis, dim] : llvm::enumerate(type.getShape())) {
    Expression& size = temporary.sizes.emplace_back(sizeOf(dim));
    if (auto buffer = value.getDefiningOp<tile::BufferOp>();
        buffer && buffer.getTiled() && axis >= attn::kRow) {
      const Expression::Term step{Op::Constant, axis == attn::kRow ? kTiledRows : kTiledColumns};
      size.terms.insert(size.terms.end(), {step, {Op::CeilDivide}, step, {Op::Multiply}});
    }
    if (summary && summary.getCell()[axis] > 1)
      size.terms.insert(
          size.terms.end(),
          {{Op::Constant, static_cast<double>(summary.getCell()[axis])}, {Op::CeilDivide}});
  }
  if (summary) temporary.sizes.push_back(sizeOf({2}));
  if (auto buffer = value.getDefiningOp<tile::BufferOp>(); buffer && buffer.getTimes())
    temporary.sizes.front() = firstSizeOf(value);
  plan_.temporaries.push_back(std::move(temporary));
  return place->second;
}

int Planner::tensorIndex(Value tensor) {
  if (auto summary = tensor.getDefiningOp<tile::SummaryOp>())
    return isComputed(summary) ? addTemporary(tensor) : tensorIndex(summary.getTable());
  const OperandRange outputs = graph_.getBody()->getTerminator()->getOperands();
  const auto input = dyn_cast<BlockArgument>(tensor);
  const auto fromEnd = static_cast<int>(outputs.end() - llvm::find(outputs, tensor));
  if (!input && fromEnd == 0) return addTemporary(tensor);
  const int index =
      input ? signatureIndexOf(input) : static_cast<int>(plan_.signature.tensors.size()) - fromEnd;

  const auto type = cast<attn::TensorType>(tensor.getType());
  if (type.getRank() == 4 && isMovedInRuns(tensor, /*isBuffer=*/!input) &&
      llvm::none_of(plan_.stagings, [&](const Staging& s) { return s.tensor == index; }))
    plan_.stagings.push_back(
        {index, "attnc_copy" + std::to_string(type.getElementType().getIntOrFloatBitWidth())});
  return index;
}

Parameter Planner::parameterOf(Value value) {
  if (auto map = value.getDefiningOp<tile::TensorMapOp>())
    return {.kind = map.getPacked() ? Parameter::Kind::PackedMap : Parameter::Kind::TensorMap,
            .tensor = tensorIndex(tile::storageOf(map)),
            .boxRows = static_cast<int>(map.getRows())};
  if (isa<attn::TensorType, tile::SummaryType>(value.getType()))
    return {.kind = Parameter::Kind::View, .tensor = tensorIndex(value)};
  if (isa<tile::CounterType>(value.getType())) {
    const auto [place, isNew] = workspaceOffsets_.try_emplace(value, plan_.workspaceBytes);
    plan_.workspaceBytes += isNew ? kCounterBytes : 0;
    return {.kind = Parameter::Kind::Workspace, .offset = place->second};
  }
  return {.kind = value.getType().isF32() ? Parameter::Kind::Float32 : Parameter::Kind::Int32,
          .value = expressionOf(value).value_or(Expression())};
}

void Planner::addStep(tile::SummaryOp summary, const std::string& name, bool isDependentLaunch) {
  Step step{.kernel = name,
            .grid = sizeOf({1}),
            .threads = kSummaryThreads,
            .isDependentLaunch = isDependentLaunch,
            .overlaps = isDependentLaunch && summary->hasAttr(kOverlaps),
            .parameters = {parameterOf(summary.getTable()), parameterOf(summary)}};
  step.parameters[0].name = "table";
  step.parameters[1].name = "summary";
  for (const Expression& size : ArrayRef(plan_.temporaries.back().sizes).drop_back()) {
    llvm::append_range(step.grid.terms, size.terms);
    step.grid.terms.push_back({Op::Multiply});
  }
  if (const int cells = cellsAtOnce(summary); cells > 1)
    step.grid.terms.insert(step.grid.terms.end(),
                           {{Op::Constant, static_cast<double>(cells)}, {Op::CeilDivide}});
  plan_.steps.push_back(std::move(step));
}

std::optional<Expression> Planner::gridOf(tile::MergeOp merge) const {
  std::optional<Expression> grid = expressionOf(merge.getRows());
  Expression tiles = firstSizeOf(merge.getMerges());
  tiles.terms.insert(tiles.terms.end(), {{Op::Constant, 1}, {Op::Subtract}});
  if (!merge.getPacked().empty()) {
    llvm::append_range(tiles.terms, sizeOf(typeOf(merge.getPacked()[0]).getDim(attn::kRow)).terms);
    tiles.terms.insert(tiles.terms.end(),
                       {{Op::Constant, tile::kMergedRows}, {Op::CeilDivide}, {Op::Max}});
  }
  const attn::TensorType outputs = merge.getOutputs().getType();
  const int64_t parts = llvm::divideCeilSigned(outputs.getDim(attn::kColumn).factor, kMergeColumns);
  for (const Expression& factor : {tiles, sizeOf(outputs.getDim(attn::kHead)), sizeOf({parts})}) {
    if (!grid) return grid;
    llvm::append_range(grid->terms, factor.terms);
    grid->terms.push_back({Op::Multiply});
  }
  if (grid)
    grid->terms.insert(grid->terms.end(), {{Op::Constant, kMergeThreads / 32.0},
                                           {Op::CeilDivide},
                                           {Op::Processors},
                                           {Op::Constant, kMergeBlocksPerProcessor},
                                           {Op::Multiply},
                                           {Op::Min}});
  return grid;
}

LogicalResult Planner::addStep(Operation* op, const std::string& name, const Gpu& gpu,
                               ArrayRef<Value> parameters, ArrayRef<std::string> parameterNames) {
  Step step{.kernel = name,
            .threads = kSchedulerThreads,
            .isDependentLaunch = gpu.family == Family::Hopper};
  std::optional<Expression> grid = sizeOf({1});
  if (auto merge = dyn_cast<tile::MergeOp>(op)) {
    grid = gridOf(merge);
    step.threads = kMergeThreads;
  } else if (auto scheduler = dyn_cast<tile::SchedulerOp>(op);
             scheduler && !scheduler.getPacked().empty()) {
    grid = sizeOf({1 + kClearingCtas});
  } else if (auto split = dyn_cast<tile::SplitOp>(op); split && split.getMany()) {
    grid = expressionOf(split.getBatches());
    if (grid)
      grid->terms.insert(grid->terms.end(), {{Op::Constant, kPlannedBatches},
                                             {Op::Subtract},
                                             {Op::Constant, 0},
                                             {Op::Max},
                                             {Op::Constant, 1},
                                             {Op::Min}});
  } else if (isa<tile::ClearOp, tile::ConvertOp, tile::WidenOp, tile::TransposeOp>(op)) {
    grid = Expression{{{Op::Processors}, {Op::Constant, kFillBlocksPerProcessor}, {Op::Multiply}}};
  } else if (auto kernel = dyn_cast<tile::KernelOp>(op)) {
    grid = expressionOf(kernel.getGrid());
    step.threads = static_cast<int>(kernel.getThreads());
    step.sharedBytes = static_cast<int>(kernel.getSharedBytes().value_or(0));
    step.isDependentLaunch = !kernel.getOps<tile::StartOp>().empty();
  }
  if (!grid)
    return op->emitOpError("has a grid that a plan can't express: use +, -, *, /, min and max");
  step.grid = *grid;
  step.listsWork = isa<tile::SplitOp>(op);
  step.overlaps = step.isDependentLaunch && op->hasAttr(kOverlaps);
  for (auto [value, parameterName] : llvm::zip(parameters, parameterNames)) {
    step.parameters.push_back(parameterOf(value));
    step.parameters.back().name = parameterName;
  }
  plan_.steps.push_back(std::move(step));
  return success();
}

} // namespace attnc
