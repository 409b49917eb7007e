// A fused dQ has kernels around its own that only move memory: preprocessing finds delta and clears
// the sums, and postprocessing rounds them. Alone they leave the tensor cores idle for up to a
// sixth of a backward pass. So the consumers do most of their tiles between work items, while they
// wait for the next keys anyway: they preprocess heads that are yet to start, and postprocess
// earlier ones. The two kernels keep the first heads and the last.
//
// A *unit* is the query heads that an item adds to. Each work index that a CTA takes brings some
// *pairs* of tiles with it, and an item waits only for those that came with lower indices, which
// running CTAs hold. Postprocessing never waits: a pair of an unfinished unit is left to the
// kernel.
#pragma once

#include "compiler/schedule/WorkOrder.h"

namespace attnc {

class Interleaving {
public:
  /// Where the kernel has such neighbours, cuts their work down, and emits each one's share at
  /// `host`, which stands before the kernel. Then `finish` must follow.
  static std::optional<Interleaving> of(Builder& host, const KernelParts& parts,
                                        const WorkOrder& order, Value ctas);

  /// Waits until the item's unit is preprocessed. What it reads of that must go by the result.
  Item awaitUnit(Builder& b, Item item) const;
  /// For each of the `adders` instances that add to the sums, after an item's last terms.
  void signalAdded(Builder& b, Value batch, Value head) const;
  /// One of two consumers' share of the pairs that come with a work index.
  void runPairs(Builder& b, Value workIndex, Value instance, int adders) const;

  /// Drops the kernels' old bodies.
  void finish();

private:
  enum Count : std::uint8_t { kPreprocessed, kAdded, kPostprocessed };

  Interleaving(const KernelParts& parts, Value sums, tile::KernelOp post);
  void share(Builder& host, const WorkOrder& order);
  void cutKernels(Builder& host) const;

  [[nodiscard]] Value placeOf(Builder& b, Count count, Value index) const;
  [[nodiscard]] Value unitOf(Builder& b, Value batch, Value head) const;
  [[nodiscard]] std::array<Item, 2> pairAt(Builder& b, Value index) const;
  void preprocess(Builder& b, Value index) const;

  tile::ItemsOp items_, tiles_; ///< of the attention, and of postprocessing
  Value sums_;
  llvm::SmallVector<tile::ItemsOp> pre_;

  // What the host works out. Rates are in sixteenths of a pair for each work index.
  Value ctas_, counts_, units_, itemsPerUnit_, pairsPerHead_, pairsPerUnit_, allPairs_;
  Value ahead_, preRate_; ///< the pairs that the first kernel keeps
  Value lag_, postRate_, postEnd_;
};

} // namespace attnc
