#include "compiler/interpreter/Lists.h"

#include "compiler/KvSplits.h"
#include "compiler/interpreter/Elementwise.h"
#include "compiler/interpreter/Layouts.h"
#include "compiler/interpreter/Parallel.h"
#include "compiler/interpreter/Rows.h"
#include "compiler/interpreter/Scalars.h"
#include "compiler/interpreter/Sums.h"

#include <llvm/ADT/BitVector.h>

#include <cfloat>
#include <cmath>

using namespace mlir;

namespace attnc::interpreter {
namespace {

using Entry = std::array<int64_t, tile::kListColumns>;

int64_t capacityOf(const Tensor& list) { return std::max<int64_t>(list.view.sizes[0] - 1, 0); }

Box rowOfList(int64_t row) { return {2, {row, 0}, {1, tile::kListColumns}}; }

Entry readEntry(const Tensor& list, int64_t row) {
  Entry entry{};
  std::copy_n(list.read(rowOfList(row)).row<int32_t>(), entry.size(), entry.begin());
  return entry;
}

/// Fills a list from its second row on, and drops what doesn't fit.
class ListWriter {
public:
  explicit ListWriter(const Tensor& list) : list_(list) {}

  [[nodiscard]] bool isFull() const { return count_ >= capacityOf(list_); }
  /// The row of the next entry, whether or not it fits.
  [[nodiscard]] int64_t nextRow() const { return count_ + 1; }

  void add(ArrayRef<int64_t> entry) {
    if (!isFull()) write(nextRow(), entry);
    ++count_;
  }

  /// The rest of the first row is left as garbage, as on a GPU.
  void finish() const {
    if (list_.view.sizes[0] == 0) return;
    list_.write({2, {}, {1, 1}}, Array::ofInteger(std::min(count_, capacityOf(list_))));
  }

private:
  void write(int64_t row, ArrayRef<int64_t> entry) const {
    Array words(DType::I32, 1, std::ssize(entry));
    llvm::transform(entry, words.row<int32_t>(), [](int64_t word) {
      return static_cast<int32_t>(std::min<int64_t>(word, INT32_MAX));
    });
    list_.write({2, {row, 0}, {1, words.columns()}}, words);
  }

  const Tensor& list_;
  int64_t count_ = 0;
};

void listTiles(tile::SchedulerOp op, ArrayRef<RequestTiles> requests, ListWriter& list,
               const Scope& scope) {
  const int64_t batches = std::ssize(requests);
  if (batches == 0) return;
  SmallVector<Array> facts;
  for (Region& fact : op.getFacts())
    facts.push_back(evaluateRegion(fact, Array::iota(0, 1, batches), {1, {}, {batches}}, scope));
  auto order = llvm::to_vector(llvm::seq(batches));
  int64_t total = 0;
  for (const RequestTiles& request : requests) total += request.tiles;
  // A list that is cut off stays in order, so that a wrong request displaces none before it.
  if (total <= capacityOf(scope.tensor(op.getSplits())))
    std::ranges::sort(order, {}, [&](int64_t b) { return std::pair(-requests[b].blocks, b); });
  for (const int64_t b : order)
    for (int64_t n = 0, tiles = requests[b].tiles; n < tiles && !list.isFull(); ++n) {
      SmallVector<int64_t> entry{b, op.getFront() ? n : tiles - 1 - n, n, tiles};
      for (const Array& fact : facts) entry.push_back(fact.row<int32_t>()[b]);
      list.add(entry);
    }
}

void clearSpareRows(tile::SchedulerOp op, int64_t batches, const Scope& scope) {
  const int64_t rows = scope.tensor(op.getPacked().front()).view.sizes[attn::kRow];
  llvm::BitVector spare(rows, true);
  int64_t total = 0;
  if (batches > 0) {
    const Array all = Array::iota(0, 1, batches);
    const Array firsts = evaluateRegion(op.getFirstRow(), all, {1, {}, {batches}}, scope),
                counts = evaluateRegion(op.getRowCount(), all, {1, {}, {batches}}, scope);
    for (int64_t b = 0; b < batches; ++b) {
      const int64_t first = firsts.row<int32_t>()[b], count = std::max(counts.row<int32_t>()[b], 0);
      spare.reset(std::clamp<int64_t>(first, 0, rows), std::clamp<int64_t>(first + count, 0, rows));
      total += count;
    }
    if (total > rows) spare.set();
  }
  for (const Value buffer : op.getPacked())
    for (const unsigned row : spare.set_bits()) {
      Tensor part = scope.tensor(buffer);
      part.view.data = static_cast<std::byte*>(part.view.data) +
                       row * part.view.strides[attn::kRow] * byteSize(part.type);
      part.view.sizes[attn::kRow] = 1;
      fill(part, total > rows ? NAN : 0);
    }
}

void mergeTile(tile::MergeOp op, const Entry& entry, int64_t head, const Scope& scope) {
  const auto [batch, tile, firstRow, splits] = entry;
  const Tensor &outputs = scope.tensor(op.getOutputs()), &shifts = scope.tensor(op.getShifts()),
               &totals = scope.tensor(op.getTotals());
  const int64_t height = outputs.view.sizes[attn::kRow], width = outputs.view.sizes[attn::kColumn];
  const int64_t rows = std::min(scope.integer(op.getRows()), height);
  const int64_t room =
      std::min({outputs.view.sizes[0], shifts.view.sizes[0], totals.view.sizes[0]});
  if (splits < 1 || rows <= 0 || firstRow < 1 || firstRow - 1 + splits > room) return;

  auto ofSplits = [&](const Tensor& tensor) {
    Array all(DType::F32, rows, splits);
    for (int64_t n = 0; n < splits; ++n)
      all.copyColumns(tensor.load({firstRow - 1 + n, head}, rows, 1), {.count = 1, .to = n});
    return all;
  };
  Array logs = ofSplits(shifts), tops(DType::F32, rows, 1);
  const Array sums = ofSplits(totals);
  for (int64_t r = 0; r < rows; ++r) {
    const MutableArrayRef own(logs.row<float>(r), splits);
    const float top = *tops.row<float>(r) = std::max(*llvm::max_element(own), -FLT_MAX);
    for (auto [n, log] : llvm::enumerate(own)) log = log - top + std::log(sums.row<float>(r)[n]);
  }
  const Array rest = logSumExp(logs), shares = softmax(logs);
  const Array lse = applyElementwise({attn::ScalarKind::AddF, DType::F32},
                                     std::array{&std::as_const(tops), &rest});
  Array residual(DType::F32, rows, 1);
  for (int64_t r = 0; r < rows; ++r) {
    const float own = *lse.row<float>(r);
    *residual.row<float>(r) =
        std::isfinite(own) ? *tops.row<float>(r) - own + *rest.row<float>(r) : 0;
  }
  Array mixed(DType::F32, rows, width);
  std::fill_n(mixed.row<float>(), mixed.size(), 0.0F);
  for (int64_t n = 0; n < splits; ++n) {
    const Array part = outputs.load({firstRow - 1 + n, head}, rows, width);
    for (int64_t r = 0; r < rows; ++r)
      if (const float share = shares.row<float>(r)[n]; share != 0)
        for (int64_t c = 0; c < width; ++c) mixed.row<float>(r)[c] += share * part.row<float>(r)[c];
  }

  const Box box{4, {batch, head, tile * height}, {1, 1, rows, width}};
  const Array result = evaluateRegion(op.getEpilogue(),
                                      {mixed, lse, residual, box.positions(0), box.positions(1),
                                       box.positions(2), box.positions(3)},
                                      box, scope);
  for (const Value target : op.getTargets()) {
    auto gather = target.getDefiningOp<attn::GatherOp>();
    Places(gather, box, scope)
        .write(gather.getType().getRank() == 3 ? lse : result, scope.tensor(gather.getSource()));
  }
}

} // namespace

int64_t lengthOfList(const Tensor& list) {
  const int64_t capacity = capacityOf(list);
  return capacity == 0 ? 0 : std::clamp<int64_t>(readEntry(list, 0)[0], 0, capacity);
}

void scheduleTiles(tile::SchedulerOp op, const Scope& scope) {
  const int64_t batches = std::max<int64_t>(scope.integer(op.getBatches()), 0);
  if (batches > kMaxSize) throw Fault("has {} batches; the limit is {}", batches, kMaxSize);
  std::vector<RequestTiles> requests(batches);
  if (batches > 0) {
    const Array all = Array::iota(0, 1, batches);
    const Array tiles = evaluateRegion(op.getTileCount(), all, {1, {}, {batches}}, scope),
                blocks = evaluateRegion(op.getBlockCount(), all, {1, {}, {batches}}, scope);
    for (int64_t b = 0; b < batches; ++b)
      requests[b] = {std::max(tiles.row<int32_t>()[b], 0), std::max(blocks.row<int32_t>()[b], 1)};
  }
  if (!op.getPacked().empty()) clearSpareRows(op, batches, scope);
  const std::vector<int64_t> splits = kvSplitsOf(
      requests, op.getLeast(), op.getMost(), std::max<int64_t>(scope.integer(op.getTarget()), 0));

  ListWriter tiles(scope.tensor(op.getTiles())), splitList(scope.tensor(op.getSplits()));
  if (op.getMost() == 1) listTiles(op, requests, splitList, scope);
  for (int64_t b = 0; op.getMost() > 1 && b < batches; ++b) {
    const int64_t cuts = splits[b];
    for (int64_t tile = requests[b].tiles - 1;
         tile >= 0 && (!splitList.isFull() || (cuts > 1 && !tiles.isFull())); --tile) {
      if (cuts > 1) tiles.add({b, tile, splitList.nextRow(), cuts});
      for (int64_t n = 0; n < cuts; ++n) splitList.add({b, tile, n, cuts});
    }
  }
  tiles.finish();
  splitList.finish();
}

void merge(tile::MergeOp op, const Scope& scope) {
  const Tensor& tiles = scope.tensor(op.getTiles());
  const auto& sizes = scope.tensor(op.getOutputs()).view.sizes;
  const int64_t heads = sizes[attn::kHead], even = scope.integer(op.getEven());
  runInParallel((even > 0 ? sizes[0] / even : lengthOfList(tiles)) * heads, [&]() -> Worker {
    return [&](int64_t step) {
      const int64_t n = step / heads;
      mergeTile(op, even > 0 ? Entry{0, n, n * even + 1, even} : readEntry(tiles, 1 + n),
                step % heads, scope);
    };
  });
}

} // namespace attnc::interpreter
