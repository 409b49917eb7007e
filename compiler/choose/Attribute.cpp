#include "compiler/choose/Attribute.h"

#include "compiler/choose/Narrowing.h"

#include "compiler/analysis/FiniteMasks.h"
#include "compiler/analysis/FusedPasses.h"

#include "compiler/Error.h"
#include "compiler/Signature.h"
#include "compiler/analysis/MaskBounds.h"
#include "compiler/support/PackedRows.h"

#include <mlir/IR/Matchers.h>

#include <numeric>

using namespace mlir;

namespace attnc {
namespace {

// What a symbol with no hint is taken to be.
constexpr int64_t kLikelyTokens = 16384, kLikelyHeads = 32, kLikelyLength = 4096;

/// Look-ups are what takes registers: each has an address and a value in flight for every column.
void addRegionCosts(Problem& problem, attn::AttentionOp op, const MaskBounds& mask) {
  constexpr int kMostRegisters = 4;
  auto varies = [](Operation& inner) {
    const ValueRange arguments = inner.getBlock()->getArguments();
    return inner.getNumResults() == 1 &&
           dependsOn(
               inner.getResult(0),
               {arguments.back(), arguments.size() > 4 ? arguments.front() : arguments.back()});
  };
  auto readsTables = [&](Region& region) {
    return llvm::any_of(region.getOps<attn::LookupOp>(),
                        [&](Operation* lookup) { return varies(*lookup); });
  };
  auto isSpecial = [](Operation& inner) {
    return isa<arith::DivFOp>(inner) ||
           (isa<math::MathDialect>(inner.getDialect()) && !isa<math::AbsFOp, math::AbsIOp>(inner));
  };
  int special = op.getReduction() == attn::Reduction::Softmax ? 1 : 0, plain = 0;
  for (Region* region : {&op.getScore(), &op.getWeight()})
    for (Operation& inner : region->front())
      if (varies(inner)) (isSpecial(inner) ? special : plain) += 1;
  if (problem.byteKeys &&
      op.getReduction() == attn::Reduction::Softmax) // as the tiler takes them off
    for (Value x = yielded(op.getScore()); isUniformlyScaled(x) && plain > 1; --plain)
      x = x.getDefiningOp()->getOperand(0);
  problem.scoreCost = std::clamp(special + (plain - 1) / 8.0, 1.0, 4.0);
  if (problem.scoreCost > 1 || mask.hasRemainder()) problem.scoreRegisters = 1;
  if (readsTables(op.getScore()) || (mask.hasRemainder() && readsTables(op.getMask())) ||
      problem.weighted)
    problem.scoreRegisters = kMostRegisters;
  // A list is read only in the few blocks that have padding, or a fault.
  auto readsList = [](Region& region) {
    return llvm::all_of(region.getOps<attn::LookupOp>(), [&](attn::LookupOp lookup) {
      return lookup.getType().isInteger() &&
             !dependsOn(lookup, region.getArguments().drop_back().back());
    });
  };
  if (problem.chosen && !problem.weighted && special <= 1 && readsList(op.getScore()) &&
      readsList(op.getMask()))
    problem.scoreRegisters = 0;
  if (problem.weighted && !op.getWeight().getArgument(0).use_empty()) problem.scoreRegisters += 8;
  auto isByScore = [](attn::LookupOp lookup) {
    return isa<FloatType>(lookup.getType()) ||
           dependsOn(lookup, lookup->getBlock()->getArguments().take_back(2));
  };
  problem.biased =
      problem.gradient && (llvm::count_if(op.getScore().getOps<attn::LookupOp>(), isByScore) > 2 ||
                           !op.getScore().getArguments().drop_back().back().use_empty());
  if (readsTables(op.getEpilogue())) problem.epilogueRegisters = kMostRegisters;
}

/// Beside 8-bit queries and keys, values are 16-bit, or e4m3 like them under a plain softmax.
bool fitsQueries(attn::AttentionOp op, Value operand) {
  const Type type = typeOf(operand).getElementType(), own = typeOf(op.getQuery()).getElementType();
  if (attn::isHalf(own) || own.isF32()) return type == own;
  if (!attn::isMultipliable(own) || op.getGradient() || op.getValue() == op.getKey()) return false;
  if (llvm::any_of(op.getOperands(), isGather))
    return isGather(op.getKey()) && isGather(op.getValue()) && type == own && isa<FloatType>(own) &&
           takesByteWeights(op);
  if (operand != op.getValue()) return type == own;
  return attn::isHalf(type) || (type == own && isa<FloatType>(own) && takesByteWeights(op));
}

Problem::Codes codesOf(Value tensor) {
  const tile::CodeType code = tensor ? tile::codeOf(tensor) : nullptr;
  if (!code || !tile::canStayCodes(tensor)) return {};
  return {static_cast<int>(code.getBits()), static_cast<int>(code.getGroup()),
          static_cast<int>(code.getRowBytes())};
}

void addLayouts(Problem& problem, attn::AttentionOp op) {
  const attn::TensorType query = op.getQuery().getType();
  int64_t group = query.getDim(attn::kHead).factor;
  for (const auto shared : {op.getKey(), op.getValue()}) {
    if (!shared) continue;
    group = std::gcd(group, op.getSummedHeads() * query.getDim(attn::kHead).factor /
                                shared.getType().getDim(attn::kHead).factor);
    problem.dequantized |= isDequantized(shared) && !problem.byteKeys;
  }
  if (group * query.getDim(attn::kRow).factor <= kMaxSize) problem.group = static_cast<int>(group);
  problem.keyCodes = codesOf(op.getKey());
  problem.valueCodes = codesOf(op.getValue());
  problem.sharesValues = op.getValue() == op.getKey();
  problem.cached = isView(op.getKey()) || (problem.gradient && isView(op.getQuery()));
  problem.chosen = isChosen(op.getKey());
  problem.gathered = llvm::any_of(op.getOperands(), isGathered);
  problem.packedKeys = PackedRows::of(op.getKey()).has_value();
  problem.ragged = !raggedUsers(op).empty();
  problem.mergeable =
      op.getValue() && problem.canGather() && op.getReduction() == attn::Reduction::Softmax;
  for (Operation* user : op->getUsers())
    if (auto scatter = dyn_cast<attn::ScatterOp>(user)) {
      problem.scattered |= scatter.getInput() != op.getStatistic() &&
                           (scatter.getTarget() || !PackedRows::of(scatter));
      problem.mergeable &= !scatter.getTarget();
    }
}

} // namespace

std::optional<ChosenSchedule> readSchedule(Operation* op, Attribute attribute, int64_t columns,
                                           int64_t dvColumns) {
  std::string fault = "it isn't a #tile.schedule with every field; run choose-schedule first";
  if (const auto chosen = dyn_cast_if_present<tile::ScheduleAttr>(attribute)) {
    try {
      FixedFields fields;
      fields.parse(chosen.getFields());
      if (std::optional<Schedule> schedule = fields.schedule()) {
        schedule->splitColumns(columns, dvColumns);
        return ChosenSchedule{*schedule, &findGpu(chosen.getGpu())};
      }
    } catch (const Error& error) {
      fault = error.what();
    }
  }
  op->emitError("bad schedule: ") << fault;
  return std::nullopt;
}

const Gpu* gpuOf(tile::KernelOp kernel) {
  try {
    return &findGpu(kernel.getSchedule().getGpu());
  } catch (const Error& error) {
    kernel.emitError("bad schedule: ") << error.what();
    return nullptr;
  }
}

LogicalResult verifyTarget(Operation* op, const Gpu& scheduled, const Gpu& target) {
  if (scheduled.family == target.family) return success();
  return op->emitError() << "this IR is scheduled for the " << StringRef(scheduled.name)
                         << ", which has other instructions than the " << StringRef(target.name)
                         << "; name that GPU, or start from a dump before choose-schedule";
}

std::optional<Problem> problemOf(attn::AttentionOp op) {
  const attn::TensorType query = op.getQuery().getType(), key = op.getKey().getType();
  const bool isLatent = !op.getValue() || op.getValue() == op.getKey() || op.getGradient();
  const int64_t widest = isLatent ? kMaxLatentSize : kMaxHeadSize;
  const int64_t valueSize =
      op.getValue() ? cast<attn::TensorType>(op.getOut().getType()).getDim(attn::kColumn).factor
                    : 0;
  for (const Value operand : op.getOperands()) {
    const auto type = cast<attn::TensorType>(operand.getType());
    const attn::Dim width = type.getDim(attn::kColumn);
    if (fitsQueries(op, operand) && width.isStatic() && width.factor <= widest &&
        (valueSize <= kMaxHeadSize || op.getGradient()))
      continue;
    op.emitOpError()
        << "needs operands that are all f16, all bf16 or all f32, with head sizes up to "
        << kMaxHeadSize;
    return std::nullopt;
  }
  auto graph = op->getParentOfType<attn::GraphOp>();
  auto likely = [&](attn::Dim dim, int64_t otherwise) {
    if (dim.isStatic()) return dim.factor;
    const std::optional<int64_t> hint = graph.getHint(dim.symbol);
    return hint ? std::min(*hint * dim.factor, kMaxSize) : otherwise;
  };
  const MaskBounds mask(op.getMask());
  // The only size that a batch has to itself is its number of queries, unless those are ragged.
  // A softmax that folds has the same bits under all the schedules that hints could lead to.
  const bool invariant = graph.getBatchInvariant();
  const bool folds = invariant && op.getValue() && op.getReduction() == attn::Reduction::Softmax;
  const int64_t queries = invariant && !folds && !raggedUsers(op).empty()
                              ? kLikelyLength
                              : likely(query.getDim(attn::kRow), kLikelyLength);
  const int64_t batch = std::clamp<int64_t>(kLikelyTokens / std::max<int64_t>(queries, 1), 1, 16);
  const FusedPasses fused(op);
  Problem problem{
      .keySize = static_cast<int>(widthOf(op.getQuery())),
      .valueSize = static_cast<int>(valueSize),
      .dpSize = op.getDp().empty() ? 0 : static_cast<int>(widthOf(op.getDp()[0])),
      .triangular = mask.boundsKeys(),
      .sliding = mask.beginFollowsRow(),
      .sparse = (mask.hasRemainder() || maskedExponentOf(op)) && !isChosen(op.getKey()),
      .weighted =
          op.getValue() && !matchPattern(op.getWeight().front().back().getOperand(0), m_OneFloat()),
      .heads = likely(query.getDim(attn::kBatch), batch) *
               likely(query.getDim(attn::kHead), kLikelyHeads),
      .queries = queries,
      .keys = likely(key.getDim(attn::kRow), kLikelyLength),
      .floats = query.getElementType().isF32(),
      .byteKeys = attn::isByte(query.getElementType()),
      .floatKeys = isa<Float8E4M3FNType>(query.getElementType()),
      .byteValues = op.getValue() && attn::isByte(typeOf(op.getValue()).getElementType()),
      .gradient = op.getGradient(),
      .summedHeads = static_cast<int>(op.getSummedHeads()),
      .fusable = fused.fusable(),
      .factored = fused.isFactored(),
      .addsTerms = static_cast<bool>(FusedPasses(fused.dq ? fused.dq : op).terms),
  };
  if (invariant) {
    problem.heads = batch * kLikelyHeads;
    problem.keys = kLikelyLength;
    problem.invariant = true;
    problem.folds = folds;
  }
  addLayouts(problem, op);
  problem.mergeable &= !fused.maximum;
  addRegionCosts(problem, op, mask);
  return problem;
}

} // namespace attnc
