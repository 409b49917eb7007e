#include "compiler/interpreter/Lists.h"

#include "compiler/KvSplits.h"
#include "compiler/interpreter/Scalars.h"
#include "compiler/interpreter/Sums.h"

#include <cmath>

using namespace mlir;

namespace attnc::interpreter {
namespace {

int64_t capacityOf(const Tensor& list) { return std::max<int64_t>(list.view.sizes[0] - 1, 0); }

int32_t asWord(int64_t x) { return static_cast<int32_t>(std::min<int64_t>(x, INT32_MAX)); }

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

  /// What is not in the header is left as garbage, as on a GPU.
  void finish() {
    header.front() = std::min(count_, capacityOf(list_));
    if (list_.view.sizes[0] != 0) write(0, header);
  }

  SmallVector<int64_t, 4> header{0};

private:
  void write(int64_t row, ArrayRef<int64_t> entry) const {
    Array words(DType::I32, 1, std::ssize(entry));
    llvm::transform(entry, words.row<int32_t>(), asWord);
    list_.write({2, {row, 0}, {1, words.columns()}}, words);
  }

  const Tensor& list_;
  int64_t count_ = 0;
};

void listTiles(tile::SchedulerOp op, ListWriter& list, const Scope& scope) {
  const std::vector<int64_t> tiles = ofEachBatch(op.getBatches(), op.getTileCount(), 0, scope),
                             blocks = ofEachBatch(op.getBatches(), op.getBlockCount(), 1, scope);
  SmallVector<std::vector<int64_t>> facts;
  for (Region& fact : op.getFacts())
    facts.push_back(ofEachBatch(op.getBatches(), fact, INT32_MIN, scope));
  std::array<uint32_t, 3> sums{};
  for (auto [own, keys] : llvm::zip(tiles, blocks)) {
    const auto count = static_cast<uint32_t>(std::min(own, tile::kMostInHeader));
    const auto seen = static_cast<uint32_t>(count > 0 ? std::min(keys, tile::kMostInHeader) : 0);
    sums = {std::max(sums[0], seen), sums[1] + count * seen, sums[2] + count * count};
  }
  for (const uint32_t sum : sums) list.header.push_back(static_cast<int32_t>(sum));
  auto order = llvm::to_vector(llvm::seq(std::ssize(tiles)));
  // A list that is cut off stays in order, so that a wrong request displaces none before it.
  if (llvm::sum_of(tiles) <= capacityOf(scope.tensor(op.getList())))
    std::ranges::sort(order, {}, [&](int64_t b) { return std::pair(-blocks[b], b); });
  for (const int64_t b : order)
    for (int64_t n = 0; n < tiles[b] && !list.isFull(); ++n) {
      SmallVector<int64_t> entry{b, op.getFront() ? n : tiles[b] - 1 - n, n, tiles[b]};
      for (const std::vector<int64_t>& fact : facts) entry.push_back(fact[b]);
      list.add(entry);
    }
}

void clearSpareRows(tile::SchedulerOp op, const Scope& scope) {
  const Coverage coverage(op, scope);
  const bool isOverfull = llvm::sum_of(coverage.counts) > std::ssize(coverage.earliest);
  for (auto [row, batch] : llvm::enumerate(coverage.earliest))
    if (isOverfull || batch == Coverage::kNone)
      fillRow(op.getPacked(), static_cast<int64_t>(row), isOverfull ? NAN : 0, scope);
}

/// What a tile.split or a tile.plan lists.
struct SplitWork {
  std::vector<Entry> items, merges;
  int64_t batches = 0;

  template <typename Op> SplitWork(Op op, const Scope& scope) {
    const auto step = static_cast<int64_t>(op.getStep()),
               room = capacityOf(scope.tensor(op.getItems()));
    const std::vector<int64_t> rows = ofEachBatch(op.getBatches(), op.getRowCount(), 0, scope),
                               blocks = ofEachBatch(op.getBatches(), op.getBlockCount(), 1, scope),
                               finest = ofEachBatch(op.getBatches(), op.getFinest(), 1, scope);
    std::vector<splits::Demand> demands;
    for (int64_t all = 0; batches < std::ssize(rows); ++batches) {
      const int64_t tiles = llvm::divideCeilSigned(rows[batches], step);
      if ((all += tiles) > room) break;
      demands.push_back(
          {static_cast<float>(tiles), static_cast<float>(tiles > 0 ? blocks[batches] : 1),
           static_cast<float>(tiles > 0 ? std::min(finest[batches], tile::kMostSplits) : 1)});
    }
    auto real = [&](Value x) { return static_cast<float>(std::max<int64_t>(scope.integer(x), 0)); };
    const std::vector<int> splits =
        kvSplitsOf(demands, {real(op.getWorkers()) / std::max(real(op.getHeads()), 1.0F),
                             static_cast<float>(room), real(op.getPartials()), op.getWhole()});
    auto order = llvm::to_vector(llvm::seq(batches));
    std::ranges::sort(order, {}, [&](int64_t b) {
      return std::pair(-demands[b].lengthAt(static_cast<float>(splits[b])), b);
    });
    for (const int64_t b : order) add(b, rows[b], step, splits[b]);
  }

  void writeMerges(const Tensor& list) const {
    ListWriter writer(list);
    for (const Entry& entry : merges) writer.add(entry);
    writer.finish();
    if (list.view.sizes[0] > 0) list.write({2, {0, 1}, {1, 1}}, Array::ofInteger(batches));
  }

private:
  void add(int64_t batch, int64_t rows, int64_t step, int64_t splits) {
    const int64_t count = llvm::divideCeilSigned(rows, step) * splits;
    for (int64_t n = 0; n < count; ++n)
      items.push_back({batch, partials_ << tile::kSplitBits | splits, n, count});
    if (splits == 1) return;
    for (int64_t row = 0; row < rows; row += tile::kMergedRows) {
      const int64_t tile = row / step, left = std::min(rows, (tile + 1) * step) - row;
      merges.push_back({batch, row, (partials_ + tile * splits + 1) * step - left, splits});
    }
    partials_ += count;
  }

  int64_t partials_ = 0;
};

} // namespace

int64_t lengthOfList(const Tensor& list) {
  const int64_t capacity = capacityOf(list);
  return capacity == 0 ? 0 : std::clamp<int64_t>(entryOf(list, 0)[0], 0, capacity);
}

Entry entryOf(const Tensor& list, int64_t row) {
  Entry entry{};
  if (list.view.sizes[0] == 0) return entry;
  const Box box{2, {std::clamp<int64_t>(row, 0, capacityOf(list)), 0}, {1, tile::kListColumns}};
  std::copy_n(list.read(box).row<int32_t>(), entry.size(), entry.begin());
  return entry;
}

void fillRow(ValueRange packed, int64_t row, float value, const Scope& scope) {
  for (const Value buffer : packed) {
    Tensor part = scope.tensor(buffer);
    part.view.data = static_cast<std::byte*>(part.view.data) +
                     row * part.view.strides[attn::kRow] * byteSize(part.type);
    part.view.sizes[attn::kRow] = 1;
    fill(part, value);
  }
}

std::vector<int64_t> ofEachBatch(Value count, Region& region, int64_t least, const Scope& scope) {
  const int64_t batches = scope.integer(count);
  if (batches > kMaxSize) throw Fault("has {} batches; the limit is {}", batches, kMaxSize);
  if (batches <= 0) return {};
  const Array all = evaluateRegion(region, Array::iota(0, 1, batches), {1, {}, {batches}}, scope);
  std::vector<int64_t> values(all.row<int32_t>(), all.row<int32_t>() + batches);
  for (int64_t& value : values) value = std::max(value, least);
  return values;
}

void scheduleTiles(tile::SchedulerOp op, const Scope& scope) {
  if (!op.getPacked().empty()) clearSpareRows(op, scope);
  ListWriter list(scope.tensor(op.getList()));
  listTiles(op, list, scope);
  list.finish();
}

void split(tile::SplitOp op, const Scope& scope) {
  if (op.getMany() && scope.integer(op.getBatches()) <= kPlannedBatches) return;
  const SplitWork work(op, scope);
  ListWriter items(scope.tensor(op.getItems()));
  for (const Entry& entry : work.items) items.add(entry);
  items.finish();
  work.writeMerges(scope.tensor(op.getMerges()));
}

void plan(tile::PlanOp op, Scope& scope) {
  if (scope.integer(op.getBatches()) > kPlannedBatches) {
    const Tensor& list = scope.tensor(op.getItems());
    scope.bind(op.getList(), &list);
    scope.bind(op.getCount(), Array::ofInteger(lengthOfList(list)));
    return;
  }
  const SplitWork work(op, scope);
  work.writeMerges(scope.tensor(op.getMerges()));
  Array words(DType::I32, std::ssize(work.items), tile::kListColumns);
  for (auto [row, entry] : llvm::enumerate(work.items))
    llvm::transform(entry, words.row<int32_t>(static_cast<int64_t>(row)), asWord);
  scope.bind(op.getList(), words);
  scope.bind(op.getCount(), Array::ofInteger(words.rows()));
}

void readEntry(tile::EntryOp op, Scope& scope) {
  const int64_t index = scope.integer(op.getIndex());
  Entry entry{};
  if (const auto* words = std::get_if<Array>(&scope.item(op.getList())); words == nullptr)
    entry = entryOf(scope.tensor(op.getList()), index + 1);
  else if (index >= 0 && index < words->rows())
    std::copy_n(words->row<int32_t>(index), entry.size(), entry.begin());
  for (auto [result, word] : llvm::zip_equal(op.getResults(), entry))
    scope.bind(result, Array::ofInteger(word));
}

} // namespace attnc::interpreter
