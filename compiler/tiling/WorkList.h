// Work items that the device lists, since only it knows the lengths. Each is a piece of the keys of
// one tile of rows. The host knows a bound on their number.
//
// A lone request needs no balancing against others, and a deal would take much of its time. Its
// lists are therefore empty, and each of its tiles has a number of pieces that the host decides.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

/// As tile.deal takes them. With `most` 1 nothing is split, and the rest go unused.
struct Splitting {
  int64_t least = 1, most = 1;
  Value target;     ///< null for pieces of `least` blocks
  Value mostBlocks; ///< that a tile can have
  std::function<Value(Value batch, Value rows)> blocksOf;
};

class WorkList {
public:
  /// Emits the deal. Each of `batches` has `lengthOf` rows: up to `rows`, or with `ragged`, that
  /// many in all.
  WorkList(Builder& host, Value batches, Value rows, bool ragged, int64_t step,
           llvm::function_ref<Value(Value)> lengthOf, const Splitting& splitting);

  /// Has the deal zero the rows of `buffer` that a scatter with a length leaves out, if it can.
  /// That costs no launch, and no pass over the other rows.
  bool clearsAround(attn::ScatterOp scatter, Value buffer);

  struct Entry {
    Value batch, tile, piece, pieces;
  };
  Entry entry(Builder& b, Value index) const;

  Value tiles, pieces; ///< the two lists
  Value mostPieces;
  Value mergedEvenly; ///< as tile.merge takes it

private:
  tile::DealOp deal_;
  attn::ScatterOp packer_; ///< the first that the deal clears around
  Value evenCuts_; ///< of each tile of a lone request, and else 0; null if there is always a deal
};

} // namespace attnc
