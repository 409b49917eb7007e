#include "compiler/interpreter/Selection.h"

#include "compiler/interpreter/Floats.h"
#include "compiler/interpreter/Scalars.h"

#include <llvm/ADT/TypeSwitch.h>

#include <numeric>

using namespace mlir;

namespace attnc::interpreter {
namespace {

float scoreOf(const Array& scores, int64_t row, int64_t key) {
  return key < scores.columns() ? scores.row<float>(row)[key] : -kInfinity;
}

/// A row's best keys, the worst of them last. Those past its last count as minus infinity.
std::vector<int32_t> bestOf(const Array& scores, int64_t row, int64_t count, bool sorted) {
  auto beats = [&](int32_t a, int32_t b) {
    const float x = scoreOf(scores, row, a), y = scoreOf(scores, row, b);
    if (std::isnan(x) != std::isnan(y)) return std::isnan(x);
    return x > y || (!(x < y) && a < b);
  };
  std::vector<int32_t> keys(std::max(count, scores.columns()));
  std::iota(keys.begin(), keys.end(), 0);
  std::ranges::nth_element(keys, keys.begin() + count - 1, beats);
  keys.resize(count);
  if (sorted) std::ranges::sort(keys, beats);
  return keys;
}

Array listsOf(const Array& scores, int64_t count, bool sorted) {
  Array lists(DType::I32, scores.rows(), count);
  for (int64_t r = 0; r < scores.rows(); ++r) {
    std::vector<int32_t> keys = bestOf(scores, r, count, sorted);
    if (!sorted) std::ranges::sort(keys);
    std::ranges::copy(keys, lists.row<int32_t>(r));
  }
  return lists;
}

std::array<Array, 2> entriesOf(const Array& scores, const Array& lists) {
  Array values(DType::F32, lists.rows(), lists.columns());
  Array indices(DType::I32, lists.rows(), lists.columns());
  for (int64_t r = 0; r < lists.rows(); ++r)
    for (int64_t c = 0; c < lists.columns(); ++c) {
      const int32_t key = lists.row<int32_t>(r)[c];
      if (key < 0) throw Fault("reads a list that no tile.select has filled");
      values.row<float>(r)[c] = scoreOf(scores, r, key);
      indices.row<int32_t>(r)[c] = key < scores.columns() ? key : -1;
    }
  return {values, indices};
}

/// Whole rows of a buffer.
Box rowsOf(const Tensor& buffer, int64_t first, int64_t count) {
  if (first < 0 || first + count > buffer.view.sizes[0])
    throw Fault("is out of bounds at rows {} to {} of {}", first, first + count - 1,
                buffer.view.sizes[0]);
  return {2, {first, 0}, {count, buffer.view.sizes[1]}};
}

template <typename Op> Box rowsOf(Value buffer, Op op, const Scope& scope) {
  return rowsOf(scope.tensor(buffer), scope.integer(op.getRow()),
                static_cast<int64_t>(op.getRows()));
}

template <typename Op> Array scoresOf(Op op, const Scope& scope) {
  const Box rows = rowsOf(op.getScores(), op, scope);
  const int64_t begin = scope.integer(op.getBegin()), end = scope.integer(op.getEnd());
  if (begin < 0 || end < begin || begin % 4 != 0 || end % 4 != 0)
    throw Fault("reads keys {} up to {}, which must be multiples of 4, in order", begin, end);
  Array scores(DType::F32, rows.rows(), rows.columns());
  std::fill_n(scores.row<float>(), scores.size(), -kInfinity);
  if (const int64_t count = std::min(end, rows.columns()) - begin; count > 0)
    scores.copyColumns(scope.tensor(op.getScores()).read(rows.with(1, begin, count)),
                       {.count = count, .to = begin});
  return scores;
}

template <typename Op> void store(Op op, const Array& rows, const Scope& scope) {
  scope.tensor(op.getTarget())
      .store({scope.integer(op.getBatch()), scope.integer(op.getHead()),
              scope.integer(op.getTargetRow())},
             rows);
}

void run(tile::StoreScoresOp op, const Scope& scope) {
  const Tensor& scores = scope.tensor(op.getScores());
  const Array& tile = scope.array(op.getValue());
  const Box rows = rowsOf(scores, scope.integer(op.getRow()), tile.columns());
  const int64_t key = scope.integer(op.getKey());
  if (key < 0) throw Fault("is out of bounds at key {}", key);
  const int64_t count = std::min(tile.rows(), rows.columns() - key);
  for (int64_t c = 0; c < tile.columns() && count > 0; ++c)
    scores.write(rows.with(0, rows.begin[0] + c, 1).with(1, key, count),
                 tile.slice(0, c, count, 1).reshaped(1, count));
}

void run(tile::SelectOp op, const Scope& scope) {
  const Box rows = rowsOf(op.getChosen(), op, scope);
  if (op.getSpare()) rowsOf(op.getSpare(), op, scope);
  scope.tensor(op.getChosen())
      .write(rows, listsOf(scoresOf(op, scope), rows.columns(), op.getSpare() != nullptr));
}

void run(tile::StoreSelectedOp op, const Scope& scope) {
  const Box rows = rowsOf(op.getChosen(), op, scope);
  const auto [values, indices] =
      entriesOf(scoresOf(op, scope), scope.tensor(op.getChosen()).read(rows));
  const Box target = rows.with(0, scope.integer(op.getTargetRow()), rows.rows());
  const Array elements =
      evaluateRegion(op.getBodyRegion(),
                     {values, indices, target.positions(0), target.positions(1)}, target, scope);
  store(op, elements.rounded(elementTypeOf(op.getTarget().getType())), scope);
}

void run(tile::StoreKthOp op, const Scope& scope) {
  store(op, kthRanked(scoresOf(op, scope), scope.integer(op.getRank())), scope);
}

} // namespace

std::array<Array, 2> topK(const Array& scores, int64_t count, bool sorted) {
  return entriesOf(scores, listsOf(scores, count, sorted));
}

Array kthRanked(const Array& scores, int64_t rank) {
  rank = std::clamp<int64_t>(rank, 1, scores.columns() + 1);
  Array result(DType::F32, scores.rows(), 1);
  for (int64_t r = 0; r < scores.rows(); ++r)
    *result.row<float>(r) = scoreOf(scores, r, bestOf(scores, r, rank, /*sorted=*/false).back());
  return result;
}

void runSelectionOp(Operation* op, const Scope& scope) {
  llvm::TypeSwitch<Operation*>(op)
      .Case<tile::StoreScoresOp, tile::SelectOp, tile::StoreSelectedOp, tile::StoreKthOp>(
          [&](auto typed) { run(typed, scope); });
}

} // namespace attnc::interpreter
