#include "compiler/tiling/Splitting.h"

#include "compiler/tiling/KeyBlocks.h"

using namespace mlir;

namespace attnc {

Splitting splittingOf(Builder& b, attn::AttentionOp op, const Schedule& schedule, const Gpu& gpu,
                      std::optional<KeyChunks> chunks) {
  const Value keys = b.size(op.getKey().getType().getDim(attn::kRow));
  Splitting how;
  // The last row's keys stand for those of every tile.
  how.blocksOf = [=, &b](Value batch, Value rows) mutable {
    const KeyRange seen = MaskBounds(op.getMask()).ofRow(b, batch, b.i32(0), b.add(rows, -1), keys);
    const Value count = seen.begin ? b.sub(seen.end, seen.begin) : seen.end;
    return b.ceilDiv(b.max(count, b.i32(1)), b.i32(schedule.blockN));
  };
  if (schedule.splits == 1) return how;

  how.workers =
      llvm::divideCeilSigned(int64_t{gpu.processors} * schedule.resident * schedule.splitFill, 100);
  how.folds = chunks.has_value();
  const Value shortest = b.i32(int64_t{schedule.splitBlocks} * schedule.blockN);
  how.mostSplits = b.min(b.fold<arith::CeilDivSIOp>(keys, shortest), b.i32(schedule.splits));
  how.finestOf = [=, &b, blocksOf = how.blocksOf](Value batch, Value rows) {
    const Value most = b.i32(schedule.splits);
    if (!chunks) return b.min(b.div(blocksOf(batch, rows), b.i32(schedule.splitBlocks)), most);
    const KeyRange seen = KeyBlocks::ofBatch(b, op, batch, rows, keys);
    const Value last = chunks->chunkOf(b, b.max(b.add(seen.end, -1), seen.begin));
    const Value count = b.add(b.sub(last, chunks->chunkOf(b, seen.begin)), 1);
    return b.select(b.less(most, count), b.i32(1), count);
  };
  return how;
}

} // namespace attnc
