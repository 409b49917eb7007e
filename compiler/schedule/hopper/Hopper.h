// What the producer and the consumers of a Hopper kernel agree on.
//
// An iteration of the main loop has first GEMMs, which multiply a stationary operand by a streamed
// one (Q K^T), then the softmax, and then second GEMMs, which add to accumulators (P V).
// Loop::Forward is software-pipelined, so that each iteration's second GEMMs are issued with the
// next one's first:
//
//     QK(0)  softmax(0) | PV(0) QK(1)  softmax(1) | ... | PV(last) QK(next item)
//
// So the rings carry the `early` operands of iteration 0 and then, in turn, the `late` ones of an
// iteration and the early ones of the next. In the other loops all streamed operands are early.
//
// An item's place travels with its first stationary operand. After the last item come empty slots,
// whose product is discarded. Where iterations are filtered, the producer finds them, and the first
// operand of each says which it is, and whether it continues an item. For an Interleaving, an
// item's first such operand also gives its work index.
#pragma once

#include "compiler/choose/HopperSpec.h"
#include "compiler/schedule/Band.h"
#include "compiler/schedule/WorkOrder.h"
#include "compiler/schedule/hopper/Interleaving.h"
#include "compiler/support/PackedRows.h"

namespace attnc {

/// A loaded operand, and its way through shared memory.
struct Channel {
  tile::LoadOp load;
  tile::SharedType type; ///< of what one slot holds
  Value source;          ///< a tensor map, or a gather whose rows TMA can't take
  Value ring;
  std::optional<PackedRows> packed; ///< where the map is of whole sequences

  /// Whether the producer finds its rows, a few at a time.
  [[nodiscard]] bool gathers() const { return !packed && isView(tile::LoadOp(load).getSource()); }
  /// Whether its rows pass through the producer's registers, to be converted or transposed.
  [[nodiscard]] bool passesThrough() const {
    tile::LoadOp op = load;
    return op.getTransposed() || isDequantized(op.getSource());
  }
  [[nodiscard]] std::string name(llvm::StringRef suffix = "") const {
    return (nameOf(load->getResult(0)) + suffix).str();
  }
};

struct HopperPlan {
  const KernelParts& parts;
  const Schedule& schedule;
  const WorkOrder& order;
  llvm::SmallVector<tile::MatmulOp> firstGemms, secondGemms;
  llvm::SmallVector<Channel> stationary, early, late;
  Value grid, counter; ///< no counter where the items are equal
  Value scratch;
  llvm::DenseMap<Value, Value> storeMaps{0}; ///< by tensor
  /// A gradient's LSE, delta and the like: maps over a block's columns, which the producer works
  /// out.
  llvm::SmallVector<tile::MapOp> rowStatistics;
  Value statisticsRing;
  Value pRing, dsRing; ///< from one consumer to the other, and to whoever multiplies for dQ
  std::optional<Interleaving> interleaving;

  /// Whether the first GEMMs add the row statistics to their products, so that no thread reads
  /// them.
  [[nodiscard]] bool addsStatistics() const {
    return llvm::any_of(firstGemms, [](tile::MatmulOp gemm) { return gemm.getAddend(); });
  }

  /// Whether stationary operands are released by the last GEMMs that read them, which only a
  /// counted loop knows in time.
  [[nodiscard]] bool releasesAtLastUse() const { return !stationaryComeEarly() && !parts.filter; }

  /// Whether gathered rows are found an iteration early. That takes registers which the consumers
  /// miss, so it is left to rows that go one by one, and to Loop::SharedP, whose ring can't hide a
  /// look-up.
  [[nodiscard]] bool findsAhead(const Channel& channel) const {
    return schedule.loop == Loop::SharedP || isView(channel.source);
  }

  /// Whether an item's stationary operands can arrive while the previous item still runs.
  [[nodiscard]] bool stationaryComeEarly() const {
    return schedule.queryInRegisters != 0 || schedule.queryBuffers > 1;
  }
};

/// What a producer copies so many rows of a tensor from: a tensor map, or a gather whose rows TMA
/// can't take.
Value sourceOf(Builder& host, Value tensor, int64_t rows);

/// One port for each of the streamed operands' rings, by ring.
llvm::DenseMap<Value, Value> openStreams(Builder& b, const HopperPlan& plan);

/// These fill the body of a role, where `b` stands.
void buildProducer(Builder& b, const HopperPlan& plan);
void buildForward(Builder& b, const HopperPlan& plan, Value instance);
/// For the instance that has the output's first columns, and then for the other.
void buildSharedP(Builder& b, const HopperPlan& plan, Value instance, bool leads);
/// Loop::Gradient, DkDv and DkDvDq.
void buildGradients(Builder& b, const HopperPlan& plan, Value instance);
void buildDkDvSplit(Builder& b, const HopperPlan& plan, Value instance);
/// The two roles of Loop::DkDvDqWarpgroup.
void buildBesideDq(Builder& b, const HopperPlan& plan, Value instance);
void buildDqWarpgroup(Builder& b, const HopperPlan& plan);

/// Finds the row statistics, and reports a kernel that its backward loop can't take.
mlir::LogicalResult planBackward(HopperPlan& plan);
mlir::LogicalResult verifyBesideDq(const HopperPlan& plan);
mlir::LogicalResult verifyDkDvSplit(const HopperPlan& plan);

/// Reports a kernel that Loop::SharedP can't take. Otherwise gives the bytes passed on at once.
std::optional<int64_t> sharedPBytes(const HopperPlan& plan);

} // namespace attnc
