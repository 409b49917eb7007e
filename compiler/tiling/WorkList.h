// Work items that the device lists, since only it knows the lengths. Each is a tile of rows, or
// with KV splits, part of its keys. The host knows a bound on their number.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

using OfBatch = std::function<Value(Value batch, Value rows)>;

/// As tile.split takes them. With no `finestOf` nothing is split, and `blocksOf`, if there is one,
/// only orders the batches.
struct Splitting {
  OfBatch blocksOf, finestOf;
  Value mostSplits; ///< that a tile can have
  int64_t workers = 0;
  bool folds = false; ///< a split is one chunk of keys; see KeyChunks
};

class WorkList {
public:
  struct Sizes {
    Value batches, heads, rows; ///< with `ragged`, the rows of all batches together
    bool ragged;
    int64_t step;
  };
  /// Emits the tile scheduler.
  WorkList(Builder& host, Sizes sizes, std::function<Value(Value)> lengthOf,
           const Splitting& splitting);

  /// Has the tile scheduler, or the merge, zero the rows of `buffer` that a scatter with a length
  /// leaves out, if it can. That costs no launch, and no pass over the other rows.
  bool clearsAround(attn::ScatterOp scatter, Value buffer);

  void markFront() { scheduler_.setFront(true); }

  struct Entry {
    Value batch, tile;
    Value split, splits, partial; ///< null where nothing is split
  };
  Entry entry(Builder& b, Value index) const;

  /// Emits the merge of the partial results, with no epilogue yet.
  tile::MergeOp merge(Builder& host, mlir::ValueRange partials, mlir::ValueRange targets) const;

  Value items, mostItems, mostPartials;

private:
  void listSplits(Builder& host, const Splitting& splitting);
  void describeRows(Builder& b, mlir::Region& first, mlir::Region& count) const;

  Sizes sizes_;
  std::function<Value(Value)> lengthOf_;
  tile::SchedulerOp scheduler_; ///< or else
  tile::SplitOp split_;
  attn::ScatterOp packer_; ///< the first that is cleared around
  Values cleared_;
};

} // namespace attnc
