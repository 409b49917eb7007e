// Numbers a kernel's work items in the order in which they should start.
//
// Items go head by head, so that those which run at once share their streamed operands in L2.
// Where the loop's length varies, a head's longest go first: under a causal mask the last rows, or
// in its transpose the first. The last heads then go together, or the longest item of the very last
// would start too late. In a list, each request's items take that order.
// Where batches share a large table, such as a bias, all those of one head go in a row. A kernel
// may also ask for all its heads to go in groups.
//
// The items of Hopper's forward loop may be lower than a CTA's bands together: see TileHeight.h.
#pragma once

#include "compiler/TileHeight.h"
#include "compiler/choose/Schedule.h"
#include "compiler/schedule/KernelParts.h"
#include "compiler/support/IntCode.h"

namespace attnc {

class WorkOrder {
public:
  /// Emits what the host computes at the builder's position, which is before the kernel.
  WorkOrder(Builder& host, const KernelParts& parts, const Schedule& schedule, const Gpu& gpu);

  /// As far as the host knows: of listed items there may be fewer.
  [[nodiscard]] Value total() const { return total_; }
  /// The CTAs that may get an item, of so many `processors`.
  Value gridFor(Builder& host, Value processors) const;
  [[nodiscard]] bool isUneven() const { return leadingHeads_ || together_ || list_; }

  /// Whether heads start in their own order. Then each of the first `inOrder` items lies within
  /// `span` of where it would with no heads going together. Both are for the host.
  [[nodiscard]] bool goesByHeads() const { return !list_ && !batches_; }
  Value inOrder(Builder& host) const;
  Value span(Builder& host) const;

  /// Whether a launch chooses its items' height.
  [[nodiscard]] bool mayBeLower() const { return heightRule_.has_value(); }
  /// The order for a role, which works that height out where `b` stands if it follows from a list.
  [[nodiscard]] WorkOrder inRole(Builder& b) const;

  /// The number of items, in a kernel.
  Value count(Builder& b) const;
  /// Builds `body` for the CTAs that have an item to start on.
  void whenBusy(Builder& b, llvm::function_ref<void()> body) const;

  /// Item number `workIndex`.
  Item item(Builder& b, Value workIndex) const;
  /// The item, or the band, that has `rows` rows from `row` on.
  Item rowsFrom(Builder& b, Value batch, Value head, Value row, int64_t rows) const;

private:
  void countItems(Builder& b);
  Value chosenHeight(Builder& b) const;
  TiledWork<IntCode> workIn(Builder& b) const;
  /// Of `heads` with so many tiles each, those that go one at a time.
  Value leadingHeads(Builder& b, Value heads, Value tiles) const;
  /// Whose turn the `index`-th is, and how many longer tiles that head has.
  struct Turn {
    Value head, rank;
  };
  Turn turnOf(Builder& b, Value index, Value heads, Value tiles, Value leading) const;
  Turn turnInGroups(Builder& b, Value index) const;
  Item listedItem(Builder& b, Value workIndex) const;
  Item rowsFrom(Builder& b, Value batch, Value head, Value row, Value rows) const;

  int64_t step_, blockN_, sharers_ = 1, lastItems_ = 0;
  bool front_, sliding_, hasSplits_ = false, varies_ = false, triangular_ = false;
  std::optional<TileHeightRule> heightRule_;
  Value height_, keys_;
  Value heads_, rows_, allHeads_, tiles_, total_, leadingHeads_, together_, list_;
  Value batches_; ///< only where a head's go together
};

} // namespace attnc
