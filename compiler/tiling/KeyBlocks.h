// Which blocks of keys a work item visits, in what order, and how the mask applies to each.
#pragma once

#include "compiler/tiling/FaintBlocks.h"
#include "compiler/tiling/KeyChunks.h"
#include "compiler/tiling/Recurrence.h"

namespace attnc {

class KeyBlocks {
public:
  /// Emits the loop's bounds at the kernel's position. `keys` is their number. The loop runs at
  /// least once, and goes over the blocks `sweeps` times.
  /// With `chunks`, those are the KV splits.
  KeyBlocks(ItemKernel& kernel, attn::AttentionOp op, Value keys, int64_t blockSize, Value sweeps,
            std::optional<KeyChunks> chunks = {});

  /// A range with all the keys that any of a batch's `rows` sees, in any head.
  static KeyRange ofBatch(Builder& b, attn::AttentionOp op, Value batch, Value rows, Value keys);

  /// Also skips the blocks that a finite mask leaves no weight, if the op has one.
  void skipFaint(attn::AttentionOp op, const Problem& problem, int64_t group = 1);

  /// Keeps items in step that sweep their blocks several times, so that they share them in the L2
  /// cache. A wave that starts together goes down from the last block, and so ends one by one,
  /// shortest first. The next starts one by one, longest first, goes up, and ends together.
  /// Where `drifts` is 1, items go head by head instead.
  void alternate(int64_t ctas, Value drifts);

  /// Has neighbouring items that would go in step start a few iterations apart, and wrap round.
  /// Their atomic adds to the same rows would otherwise queue up.
  void stagger();

  [[nodiscard]] Value begin() const { return lead_ ? b_.add(begin_, lead_) : begin_; }
  [[nodiscard]] Value end() const { return lead_ ? b_.add(iterationsEnd_, lead_) : iterationsEnd_; }

  /// Makes the mask hide the item's rows past the last too, for what isn't just stored row by row.
  void hideSpareRows();
  /// Whether the first rows see the most keys. A window is taken to look back, so it is cut short
  /// at the first rows, or with `transposed`, where the rows are the forward's keys, at the last.
  [[nodiscard]] bool favoursFront(bool transposed) const {
    return mask_.hasBegin() && (transposed || !mask_.endFollowsRow());
  }

  /// By the mask's bounds, the keys that any row of the item sees, within its split.
  [[nodiscard]] KeyRange reach() const { return reach_; }
  /// The bounds of a load from the view `source`: the keys that any row of the item's batch and
  /// head sees by the mask's bounds. A packed sequence is read from its start, as a dense one is.
  Values boundsFor(Value source);

  /// The first key of the block that iteration `index` visits.
  Value keyOf(Value index);
  Iteration iterationOf(Value index);

  /// By the terms of the mask that aren't bounds: whether the block can't be skipped, and for each
  /// whether it holds all over the block. `head` is that of the keys, where heads are summed.
  struct Verdict {
    Value visited;
    Values whole;
  };
  Verdict judge(Value key, Value head = {});

  /// Hides scores, which become minus infinity, or for a plain sum zero. Only a block that the mask
  /// may cut pays for it.
  Values applyMask(Values scores, Value key, const Verdict& verdict);
  /// Whether that may hide any of `count` keys.
  Value mayHide(Value key, int64_t count, const Verdict& verdict);

  /// Whether any row may see any key of the block that has `key`.
  Value mayShow(Value key);
  /// As applyMask, with no tests for what can be left out.
  Value applyWholeMask(Value scores, Value key);

private:
  Verdict judgeByMask(Value key);
  /// Of an index below twice the period.
  Value wrapped(Value index, Value period);
  Value endOfShown(KeyRange keys);
  KeyRange evenSplit();
  KeyRange chunkSplit(attn::AttentionOp op, KeyChunks chunks);
  Value isCut(Value key, int64_t count);
  Value applyBounds(Value scores, Value key);
  Value applyTerms(Value scores, Value key, size_t first, size_t end);

  ItemKernel& kernel_;
  Builder& b_;
  mlir::Region& region_;
  MaskBounds mask_;
  Value keys_;
  int64_t blockSize_;
  bool hidesWithZeros_, maySkip_ = true, hidesSpareRows_ = false;
  std::optional<FaintBlocks> faint_;
  KeyRange reach_, visible_;
  Value begin_, iterationsEnd_;
  Value outside_; ///< a block past the tensor's end, which loads as zeros and is hidden
  Value mirror_, wrap_, period_; ///< each null unless the order needs it
  Value lead_;                   ///< of a staggered loop
  Value count_, sweeps_;         ///< of the blocks
  Value last_; ///< from which blocks go down, where each has all its sweeps before the next
  Value way_;  ///< -1 for that, or 1 where they go up instead, from `last_` as the first
};

} // namespace attnc
