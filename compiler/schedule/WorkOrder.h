// Numbers a kernel's work items in the order in which they should start.
//
// Equal items go head by head, so that neighbours share their streamed operands in L2. Where the
// loop's length varies, heads go in groups whose streamed operands fit in L2 together, and within a
// group the longest go first: under a causal mask the last rows, or in its transpose the first.
// Listed items keep the order of their list, with all the heads of one entry together.
#pragma once

#include "compiler/Gpu.h"
#include "compiler/schedule/KernelParts.h"

namespace attnc {

class WorkOrder {
public:
  /// Emits what the host computes at the builder's position, which is before the kernel.
  WorkOrder(Builder& host, const KernelParts& parts, const Gpu& gpu);

  /// As far as the host knows: of listed items there may be fewer.
  [[nodiscard]] Value total() const { return total_; }
  [[nodiscard]] bool isUneven() const { return groupHeads_ || list_; }

  /// The number of items, in a kernel.
  Value count(Builder& b) const;
  /// Builds `body` for the CTAs that have an item to start on.
  void whenBusy(Builder& b, llvm::function_ref<void()> body) const;

  /// Item number `workIndex`.
  Item item(Builder& b, Value workIndex) const;
  /// The item, or the band, that has `rows` rows from `row` on.
  Item rowsFrom(Builder& b, Value batch, Value head, Value row, int64_t rows) const;

private:
  int64_t step_;
  bool front_;
  Value heads_, rows_, allHeads_, tiles_, total_, groupHeads_, groupItems_, list_;
};

} // namespace attnc
