#include "compiler/tiling/KeyBlocks.h"

#include "compiler/Signature.h"
#include "compiler/analysis/FiniteMasks.h"
#include "compiler/support/PackedRows.h"

#include <mlir/Dialect/Utils/StaticValueUtils.h>

using namespace mlir;

namespace attnc {
namespace {

constexpr size_t kMostTests = 3;
constexpr int64_t kStagger = 8;

} // namespace

KeyBlocks::KeyBlocks(ItemKernel& kernel, attn::AttentionOp op, Value keys, int64_t blockSize,
                     Value sweeps, std::optional<KeyChunks> chunks)
    : kernel_(kernel), b_(kernel.b), region_(op.getMask()), mask_(region_), keys_(keys),
      blockSize_(blockSize), hidesWithZeros_(op.getReduction() == attn::Reduction::Sum) {
  MaskBounds::Reach reach = mask_.reach(b_, kernel.rows, keys);
  if (kernel.splits) {
    const KeyRange own = chunks ? chunkSplit(op, *chunks) : evenSplit();
    reach.some = {reach.some.begin ? b_.max(reach.some.begin, own.begin) : own.begin,
                  b_.min(reach.some.end, own.end)};
  }
  // A list is padded at its end, and a loop that skips nothing else is faster.
  const bool isList = isChosen(op.getKey());
  if (isList && mask_.hasRemainder()) reach.some.end = endOfShown(reach.some);
  maySkip_ = !isList;
  visible_ = reach.all;
  // With no key in reach, the loop's one block is the one outside.
  const Value size = b_.i32(blockSize), first = reach.some.begin ? reach.some.begin : b_.i32(0);
  reach_ = {first, reach.some.end};
  Value any = b_.less(first, reach.some.end);
  if (kernel.isListed() && !op.getGradient())
    any = b_.both(b_.less(kernel.rows.first, kernel.length), any);
  outside_ = setName(b_.add(b_.div(keys, size), 1), "outside");
  begin_ = setName(b_.select(any, b_.div(first, size), outside_), "firstBlock");
  iterationsEnd_ =
      setName(b_.select(any, b_.ceilDiv(reach.some.end, size), b_.add(outside_, 1)), "endBlock");
  const Value count = b_.sub(iterationsEnd_, begin_), last = b_.add(iterationsEnd_, -1);
  count_ = count, sweeps_ = sweeps;
  if (!isOneInteger(sweeps)) {
    // Items that end alike and begin apart, as under a causal mask, would drift further apart with
    // each sweep, and each fetch its own blocks from memory. From the end, they stay in step.
    if (op.getGradient() && mask_.hasBegin() && !mask_.endFollowsRow()) last_ = last;
    period_ = last_ ? sweeps : setName(count, "blocks");
    iterationsEnd_ = b_.add(begin_, b_.mul(count, sweeps));
    return;
  }

  // The lazy softmax wants a row's largest scores first. With nothing to go by, those are at the
  // first keys, where models keep their sinks. Where positions matter, they are on the diagonal,
  // which is also where a row is surest to see anything; so start there and go down.
  Region& score = op.getScore();
  const bool positional =
      dependsOn(score.front().back().getOperand(0), score.getArguments().back());
  if (op.getReduction() != attn::Reduction::Softmax || isList ||
      op->getParentOfType<attn::GraphOp>().getBatchInvariant() ||
      !(positional || mask_.hasBegin() || mask_.hasRemainder()))
    return;
  Value start = last;
  if (!mask_.endFollowsRow()) {
    start = b_.max(b_.min(b_.div(kernel.rows.last, size), last), begin_);
    wrap_ = setName(count, "blocks");
  }
  mirror_ = setName(b_.add(start, begin_), "mirror");
}

KeyRange KeyBlocks::ofBatch(Builder& b, attn::AttentionOp op, Value batch, Value rows, Value keys) {
  const Value zero = b.i32(0);
  const MaskBounds mask(op.getMask());
  if (!mask.hasPlainBounds()) return {zero, keys};
  const KeyRange some = mask.reach(b, {batch, zero, zero, b.add(rows, -1), kMaxSize}, keys).some;
  return {some.begin ? some.begin : zero, some.end};
}

Value KeyBlocks::endOfShown(KeyRange keys) {
  const Value size = b_.i32(blockSize_), end = b_.ceilDiv(b_.max(keys.end, b_.i32(0)), size);
  const Value first = keys.begin ? b_.min(b_.div(keys.begin, size), end) : b_.i32(0);
  auto hidden = b_.make<tile::SeekOp>("hidden", b_.getI32Type(), b_.i32(0), b_.sub(end, first));
  {
    const Builder::Guard guard(b_);
    const Value back = b_.enter(hidden.getBodyRegion(), {"back"})->getArgument(0);
    tile::YieldOp::create(b_, judgeByMask(b_.mul(b_.sub(b_.add(end, -1), back), size)).visited);
  }
  return setName(b_.min(b_.mul(b_.sub(end, hidden), size), keys.end), "shownEnd");
}

KeyRange KeyBlocks::chunkSplit(attn::AttentionOp op, KeyChunks chunks) {
  const Value first = ofBatch(b_, op, kernel_.rows.batch, kernel_.length, keys_).begin;
  const Value chunk = b_.add(chunks.chunkOf(b_, first), kernel_.split);
  const Value isWhole = b_.equal(kernel_.splits, b_.i32(1));
  return {setName(b_.select(isWhole, b_.i32(0), chunks.startOf(b_, chunk)), "splitBegin"),
          setName(b_.select(isWhole, keys_, chunks.startOf(b_, b_.add(chunk, 1))), "splitEnd")};
}

/// This item's share of the blocks that its whole tile reaches.
KeyRange KeyBlocks::evenSplit() {
  const KeyRange all = mask_.reach(b_, kernel_.tileRows, keys_).some;
  const Value size = b_.i32(blockSize_), first = all.begin ? b_.div(all.begin, size) : b_.i32(0);
  const Value count = b_.max(b_.sub(b_.ceilDiv(all.end, size), first), b_.i32(0));
  const Value each = b_.div(count, kernel_.splits);
  const Value longer = b_.sub(count, b_.mul(each, kernel_.splits));
  auto startOf = [&](Value split) {
    return b_.mul(b_.add(b_.add(b_.mul(split, each), b_.min(split, longer)), first), size);
  };
  return {setName(startOf(kernel_.split), "splitBegin"),
          setName(startOf(b_.add(kernel_.split, 1)), "splitEnd")};
}

void KeyBlocks::skipFaint(attn::AttentionOp op, const Problem& problem, int64_t group) {
  if (const Value exponent = maskedExponentOf(op); exponent && !problem.chosen)
    faint_.emplace(kernel_, op, exponent, problem, blockSize_, group);
}

void KeyBlocks::alternate(int64_t ctas, Value drifts) {
  const Value wave = last_ ? kernel_.goInWaves(ctas, drifts) : Value();
  if (!wave) return;
  const Value goesUp = b_.equal(b_.rem(wave, b_.i32(2)), b_.i32(1));
  way_ = setName(b_.select(goesUp, b_.i32(1), b_.i32(-1)), "way");
  last_ = setName(b_.select(goesUp, begin_, last_), "startBlock");
}

void KeyBlocks::stagger() {
  if (mask_.hasRemainder() || faint_ || (mask_.hasBegin() && !last_))
    return; // those are apart already
  const Value tile = b_.div(kernel_.rows.first, b_.i32(kernel_.rows.count));
  lead_ = setName(
      b_.min(b_.rem(tile, b_.i32(kStagger)), b_.sub(b_.add(iterationsEnd_, -1), begin_)), "lead");
}

Value KeyBlocks::wrapped(Value index, Value period) {
  return lead_ ? b_.select(b_.less(index, period), index, b_.sub(index, period)) : index;
}

void KeyBlocks::hideSpareRows() {
  const Value step = b_.i32(kernel_.rows.count);
  const Value hasSpare = b_.both(b_.less(b_.i32(0), b_.rem(kernel_.length, step)),
                                 b_.less(b_.sub(kernel_.length, step), kernel_.rows.first));
  visible_.end = b_.select(setName(hasSpare, "hasSpareRows"), b_.i32(0), visible_.end);
  hidesSpareRows_ = true;
}

Values KeyBlocks::boundsFor(Value source) {
  RowRange rows = kernel_.rows;
  rows.first = b_.i32(0);
  rows.last = b_.add(kernel_.length, -1);
  const KeyRange some = mask_.reach(b_, rows, keys_).some;
  return {some.begin && !PackedRows::of(source) ? some.begin : b_.i32(0), some.end};
}

Value KeyBlocks::keyOf(Value index) {
  Value block = lead_ ? b_.add(begin_, wrapped(b_.sub(index, begin_), count_)) : index;
  if (period_) {
    const Value done = b_.sub(index, begin_);
    const Value steps = last_ ? wrapped(b_.div(done, period_), count_) : b_.rem(done, period_);
    block = way_    ? b_.add(last_, b_.mul(steps, way_))
            : last_ ? b_.sub(last_, steps)
                    : b_.add(begin_, steps);
  }
  if (mirror_) block = b_.sub(mirror_, index);
  if (wrap_) block = b_.select(b_.less(block, begin_), b_.add(block, wrap_), block);
  // A schedule runs the iteration after the last where it finds none to visit.
  if (mask_.hasRemainder() || faint_)
    block = b_.select(b_.less(index, iterationsEnd_), block, outside_);
  return b_.make<arith::MulIOp>("key", block, b_.i32(blockSize_));
}

Iteration KeyBlocks::iterationOf(Value index) {
  Iteration iteration{setName(b_.equal(index, begin_), "isFirst")};
  if (!period_) return iteration;
  const Value done = b_.sub(index, begin_);
  iteration.sweep =
      setName(last_ ? b_.rem(done, period_) : wrapped(b_.div(done, period_), sweeps_), "sweep");
  return iteration;
}

KeyBlocks::Verdict KeyBlocks::judgeByMask(Value key) {
  const Value lastKey = b_.add(key, blockSize_ - 1);
  Verdict verdict{b_.boolean(true)};
  for (const Interval holds : mask_.termsOver(b_, kernel_.rows, {key, lastKey, blockSize_})) {
    if (maySkip_) verdict.visited = setName(b_.both(holds.high, verdict.visited), "isVisited");
    verdict.whole.push_back(holds.low);
  }
  return verdict;
}

KeyBlocks::Verdict KeyBlocks::judge(Value key, Value head) {
  Verdict verdict = judgeByMask(key);
  if (faint_)
    verdict.visited =
        setName(b_.both(faint_->mayWeigh(key, head ? head : kernel_.rows.head), verdict.visited),
                "isVisited");
  return verdict;
}

/// Hides what lies outside each row's bounds, or past the last key.
Value KeyBlocks::applyBounds(Value scores, Value key) {
  const Value rows = kernel_.rowIndices();
  auto bound = [&](StringRef name, Value KeyRange::* side) -> Value {
    auto relative = [&](ValueRange x) {
      const Value own = mask_.ofRow(b_, kernel_.rows.batch, kernel_.rows.head, x[0], keys_).*side;
      const bool mayBeSpare = hidesSpareRows_ && side == &KeyRange::end;
      return b_.sub(mayBeSpare ? b_.select(b_.less(x[0], kernel_.length), own, b_.i32(0)) : own,
                    key);
    };
    return b_.map(name, rows, relative).getResult();
  };
  const Value begins = mask_.hasBegin() ? bound("begins", &KeyRange::begin) : Value();
  return b_.make<tile::KeepColumnsOp>("scores", scores, begins, bound("ends", &KeyRange::end),
                                      hidesWithZeros_);
}

Value KeyBlocks::applyTerms(Value scores, Value key, size_t first, size_t end) {
  const Value columns = b_.make<tile::IotaOp>(
      "columns", b_.tileType(1, tile::matrixOf(scores).columns, b_.getI32Type()), key);
  const ValueRange terms = mask_.remainder().slice(first, end - first);
  const RegionMap::Pairs tables =
      kernel_.lookUpTiles(region_, terms, key, tile::matrixOf(scores).columns);
  Values inputs{scores, kernel_.rowIndices(), columns};
  llvm::append_range(inputs, llvm::make_second_range(tables));
  auto hide = [&](ValueRange x) {
    IRMapping at;
    at.map(region_.getArguments(), Values{kernel_.rows.batch, kernel_.rows.head, x[1], x[2]});
    for (auto [lookup, element] : llvm::zip(llvm::make_first_range(tables), x.drop_front(3)))
      at.map(lookup, fromLookedUp(b_, element, lookup.getType()));
    Value visible = b_.boolean(true);
    for (const Value term : terms)
      visible = b_.both(b_.cloneSlice(term, region_.front(), at), visible);
    return b_.select(visible, x[0], b_.f32(hidesWithZeros_ ? 0 : -INFINITY));
  };
  return b_.map("scores", inputs, hide).getResult();
}

Value KeyBlocks::isCut(Value key, int64_t count) {
  const Value cut = b_.compare(Builder::Predicate::sge, b_.add(key, count - 1), visible_.end);
  return setName(visible_.begin ? b_.either(cut, b_.less(key, visible_.begin)) : cut, "isCut");
}

Value KeyBlocks::mayHide(Value key, int64_t count, const Verdict& verdict) {
  Value hides = isCut(key, count);
  for (const Value whole : verdict.whole)
    hides = setName(b_.either(hides, b_.negate(whole)), "mayHide");
  return hides;
}

Value KeyBlocks::mayShow(Value key) {
  return judgeByMask(b_.mul(b_.div(key, b_.i32(blockSize_)), blockSize_)).visited;
}

Value KeyBlocks::applyWholeMask(Value scores, Value key) {
  scores = applyBounds(scores, key);
  return mask_.hasRemainder() ? applyTerms(scores, key, 0, mask_.remainder().size()) : scores;
}

Values KeyBlocks::applyMask(Values scores, Value key, const Verdict& verdict) {
  scores = b_.branch(isCut(key, tile::matrixOf(scores[0]).columns), scores, [&] {
    return llvm::map_to_vector(scores, [&](Value tile) { return applyBounds(tile, key); });
  });
  // Terms tend to cut different blocks, so each has its own test, unless they are many.
  const size_t terms = verdict.whole.size(), together = llvm::divideCeil(terms, kMostTests);
  for (size_t first = 0; first < terms; first += together) {
    const size_t end = std::min(first + together, terms);
    Value whole = b_.boolean(true);
    for (size_t term = first; term < end; ++term) whole = b_.both(verdict.whole[term], whole);
    scores = b_.branch(setName(b_.negate(whole), "isMixed"), scores, [&] {
      return llvm::map_to_vector(scores,
                                 [&](Value tile) { return applyTerms(tile, key, first, end); });
    });
  }
  return scores;
}

} // namespace attnc
