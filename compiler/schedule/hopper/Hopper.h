// What the producer and the consumers of a Hopper kernel agree on.
//
// The loop's matmuls are of two kinds. A *head* multiplies a resident operand by a streamed one,
// and starts a round. A *tail* adds to an accumulator, and ends it. The consumers rotate the loop,
// so that each round's tails are issued with the next round's heads:
//
//     heads(0)  middle(0) | tails(0) heads(1)  middle(1) | ... | tails(last) heads(next item)
//
// So each ring carries the heads' operands for round 0, then, in turn, the tails' for a round and
// the heads' for the next. The item's number travels with its first resident operand. After the
// last item come empty slots, whose product is discarded. Where rounds are filtered, the producer
// finds them, and the first operand of each says which it is, and whether it continues an item.
//
// With `inOrder` the loop isn't rotated, and all streamed operands count as the heads'.
#pragma once

#include "compiler/choose/HopperSpec.h"
#include "compiler/schedule/Band.h"
#include "compiler/schedule/WorkOrder.h"
#include "compiler/support/Places.h"

namespace attnc {

/// A loaded operand, and its way through shared memory.
struct Channel {
  tile::LoadOp load;
  tile::SharedType type; ///< of what one slot holds
  Value source;          ///< a descriptor, or a gather whose rows the copy engine can't take
  Value ring;

  [[nodiscard]] std::string name(llvm::StringRef suffix = "") const {
    return (nameOf(load->getResult(0)) + suffix).str();
  }
};

struct HopperPlan {
  const KernelParts& parts;
  const Schedule& schedule;
  const WorkOrder& order;
  llvm::SmallVector<tile::MatmulOp> heads, tails;
  llvm::SmallVector<Channel> resident, early, late; ///< `early` feed heads, and `late` tails
  Value grid, counter;                              ///< no counter where the items are equal
  Value scratch, relayRing;
  llvm::DenseMap<Value, Value> storeDescriptors{0}; ///< by tensor
  /// With `inOrder`: maps over a block's columns, which the producer works out, and their ring.
  llvm::SmallVector<tile::MapOp> columnValues;
  Value columnRing, shareRing;

  /// Whether the heads add the values by column to their products, so that no thread reads them.
  [[nodiscard]] bool addsColumns() const {
    return llvm::any_of(heads, [](tile::MatmulOp head) { return head.getAddend(); });
  }

  /// Whether resident operands are released by the last heads that read them, which only a counted
  /// loop knows in time.
  [[nodiscard]] bool releasesAtLastHeads() const { return !residentsComeEarly() && !parts.filter; }

  /// Whether gathered rows are found a round early. That takes registers which the consumers miss,
  /// so it is left to rows that go one by one, and to a relay, whose ring can't hide a look-up.
  [[nodiscard]] bool findsAhead(const Channel& channel) const {
    return ((schedule.loop == Loop::SharedP || schedule.loop == Loop::DkDvSplit) &&
            !isBackward(schedule.loop)) ||
           isView(channel.source);
  }

  /// Whether an item's resident operands can arrive while the previous item still runs.
  [[nodiscard]] bool residentsComeEarly() const {
    return schedule.queryInRegisters != 0 || schedule.queryBuffers > 1;
  }
};

/// One port for each of the streamed operands' rings, by ring.
llvm::DenseMap<Value, Value> openStreams(Builder& b, const HopperPlan& plan);

/// Clones the ops after the loop, with stores by the copy engine where the schedule has them.
/// Leaves out what takes the loop's result `foreign`.
void cloneEnding(Builder& b, const HopperPlan& plan, Band& band, Value instance,
                 Value foreign = {});

/// These fill the body of a role, where `b` stands.
void buildProducer(Builder& b, const HopperPlan& plan);
void buildConsumer(Builder& b, const HopperPlan& plan, Value instance);
/// With `inOrder`: alone, with `relay`, and with `adder`, its two roles.
void buildWhole(Builder& b, const HopperPlan& plan, Value instance);
void buildDivided(Builder& b, const HopperPlan& plan, Value instance);
void buildStaggered(Builder& b, const HopperPlan& plan, Value instance);
void buildAdder(Builder& b, const HopperPlan& plan);
/// With `relay`, for the instance that has the output's first columns, and then for the other.
void buildRelay(Builder& b, const HopperPlan& plan, bool leads);

/// For `inOrder`, finds the values by column, and reports crossings that two consumers can't share.
mlir::LogicalResult planInOrder(HopperPlan& plan);
mlir::LogicalResult verifyStaggered(const HopperPlan& plan);
mlir::LogicalResult verifyDivided(const HopperPlan& plan);

/// Reports a kernel whose consumers can't relay. Otherwise gives the bytes that they pass at once.
std::optional<int64_t> relayBytes(const HopperPlan& plan);

} // namespace attnc
