// Work items that the device lists, since only it knows the lengths. Each is a KV split: part of
// the keys of one tile of rows. The host knows a bound on their number.
//
// A lone request needs no balancing against others, and a tile scheduler would take much of its
// time. Its lists are therefore empty, and each of its tiles has a number of splits that the host
// decides.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

/// As tile.scheduler takes them. With `most` 1 nothing is split, and `blocksOf`, if there is one,
/// only orders the batches.
struct Splitting {
  int64_t least = 1, most = 1;
  Value target;     ///< null for splits of `least` blocks
  Value mostBlocks; ///< that a tile can have
  std::function<Value(Value batch, Value rows)> blocksOf;
};

class WorkList {
public:
  /// Emits the tile scheduler. Each of `batches` has `lengthOf` rows: up to `rows`, or with
  /// `ragged`, that many in all.
  WorkList(Builder& host, Value batches, Value rows, bool ragged, int64_t step,
           llvm::function_ref<Value(Value)> lengthOf, const Splitting& splitting);

  /// Has the tile scheduler zero the rows of `buffer` that a scatter with a length leaves out, if
  /// it can. That costs no launch, and no pass over the other rows.
  bool clearsAround(attn::ScatterOp scatter, Value buffer);

  void markFront() { scheduler_.setFront(true); }

  struct Entry {
    Value batch, tile, split, splits;
  };
  Entry entry(Builder& b, Value index) const;

  Value tiles, splits; ///< the two lists
  Value mostSplits;
  Value mergedEvenly; ///< as tile.merge takes it

private:
  tile::SchedulerOp scheduler_;
  attn::ScatterOp packer_; ///< the first that the tile scheduler clears around
  Value evenCuts_; ///< of each tile of a lone request, and else 0; null if there is always a tile
                   ///< scheduler
};

} // namespace attnc
