#include "runtime/launch/RequestCheck.h"

#include "compiler/Refuse.h"
#include "runtime/cuda/Device.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace attnc {
namespace {

/// A host copy of an i32 tensor of rank 1 to 3.
class Table {
public:
  Table() = default;
  Table(const TensorView& view, std::size_t rank, std::optional<int> device)
      : strides_{view.strides[0], rank > 1 ? view.strides[1] : 0, rank > 2 ? view.strides[2] : 0} {
    std::int64_t last = 0;
    for (std::size_t d = 0; d < rank; ++d) {
      if (view.sizes[d] == 0) return;
      const std::int64_t distance = (view.sizes[d] - 1) * view.strides[d];
      (distance < 0 ? first_ : last) += distance;
    }
    entries_.resize(last - first_ + 1);
    const void* source = static_cast<const std::int32_t*>(view.data) + first_;
    const std::size_t bytes = entries_.size() * sizeof(std::int32_t);
    if (device)
      download(*device, entries_.data(), source, bytes);
    else
      std::memcpy(entries_.data(), source, bytes);
  }

  std::int64_t operator()(std::int64_t row, std::int64_t column = 0, std::int64_t place = 0) const {
    return entries_[row * strides_[0] + column * strides_[1] + place * strides_[2] - first_];
  }

private:
  std::array<std::int64_t, 3> strides_{};
  std::int64_t first_ = 0;
  std::vector<std::int32_t> entries_;
};

template <typename... Values>
[[noreturn]] void blame(std::int64_t request, std::string_view format, const Values&... values) {
  refuse("request {}: {}", request, fmt::format(fmt::runtime(format), values...));
}

class Checker {
public:
  Checker(const StandardGraph& graph, const Signature& signature, const Arguments& arguments,
          std::optional<int> device)
      : graph_(graph), signature_(signature), arguments_(arguments), device_(device) {}

  void run() {
    if (graph_.keyLayout == KeyLayout::Chosen) return checkLists();
    const bool isPacked = graph_.keyLayout == KeyLayout::Packed;
    if (graph_.packsQueries) queryOffsets_ = {table("query_starts", 1), table("query_ends", 1)};
    if (isPacked || graph_.keyLengths == KeyLengths::Offsets)
      keyOffsets_ = {table("key_starts", 1), table("key_ends", 1)};
    else if (graph_.hasCache() && graph_.keyLengths == KeyLengths::Each)
      lengths_ = table("key_lengths", 1);
    if (graph_.packsNewKeys) newOffsets_ = {table("new_starts", 1), table("new_ends", 1)};
    if (graph_.hasUsedQueries) queryOffsets_.used = table("queries_used", 1);
    if (graph_.hasUsedKeys) keyOffsets_.used = table("keys_used", 1);
    if (graph_.hasSlots) slots_ = table("slots", 1);
    if (graph_.hasLeftPads) pads_ = table("left_pads", 1);
    if (graph_.pageSize) pages_ = table("page_table", 2);

    std::int64_t tokens = 0;
    for (std::int64_t request = 0; request < symbol("B"); ++request) {
      std::int64_t queries = symbol("M");
      if (graph_.packsQueries) {
        queries = span(queryOffsets_, request, "queries", symbol("M"));
        if (tokens += queries; tokens > symbol("M"))
          blame(request, "its queries overlap another request's; give each its own tokens");
      }
      if (isPacked) span(keyOffsets_, request, "keys", symbol("N"));
      if (graph_.hasCache()) checkCache(request, queries);
    }
  }

private:
  struct Offsets {
    Table starts, ends;
    std::optional<Table> used;
  };

  template <typename Item>
  static std::size_t indexOf(const std::vector<Item>& items, std::string_view name) {
    const auto found = std::ranges::find(items, name, &Item::name);
    if (found == items.end())
      refuse("the kernel has no '{}'; pass the options from which its graph was made", name);
    return found - items.begin();
  }

  [[nodiscard]] std::int64_t symbol(std::string_view name) const {
    return arguments_.symbols[indexOf(signature_.symbols, name)];
  }
  [[nodiscard]] std::int64_t scalar(std::string_view name) const {
    return static_cast<std::int64_t>(arguments_.scalars[indexOf(signature_.scalars, name)]);
  }

  [[nodiscard]] Table table(std::string_view name, std::size_t rank) const {
    const std::size_t index = indexOf(signature_.tensors, name);
    const Signature::Tensor& tensor = signature_.tensors[index];
    const TensorView& view = arguments_.tensors[index];
    if (tensor.type != DType::I32 || tensor.shape.size() != rank ||
        view.sizes[0] != symbol(rank == 2 && graph_.hasSlots ? "R" : "B") ||
        (rank == 2 && view.sizes[1] != symbol("W")))
      refuse("the kernel's '{}' has another type; pass the options from which its graph was made",
             name);
    return {view, rank, device_};
  }

  static std::int64_t span(const Offsets& offsets, std::int64_t request, std::string_view what,
                           std::int64_t limit) {
    const std::int64_t start = offsets.starts(request), end = offsets.ends(request);
    if (start < 0 || end < start)
      blame(request, "its {} run from {} to {}; offsets must rise from 0", what, start, end);
    if (end > limit) blame(request, "its {} end at {}, but there are only {}", what, end, limit);
    const std::int64_t used = offsets.used ? (*offsets.used)(request) : end - start;
    if (used < 0 || used > end - start)
      blame(request, "it uses {} of its {}, but has {}", used, what, end - start);
    return used;
  }

  [[nodiscard]] std::int64_t heldKeys(std::int64_t request, std::int64_t capacity) const {
    if (graph_.keyLengths == KeyLengths::Each) return lengths_(request);
    if (graph_.keyLengths == KeyLengths::Offsets)
      return span(keyOffsets_, request, "keys", INT32_MAX);
    const std::int64_t length = scalar("key_length");
    return length == kMaxSize ? capacity : length;
  }

  /// The first key that any of a request's queries can see.
  [[nodiscard]] std::int64_t firstVisible(std::int64_t queries, std::int64_t keys) const {
    if (queries == 0) return keys;
    const std::int64_t own = graph_.isBottomRight() ? std::max<std::int64_t>(keys - queries, 0) : 0;
    std::int64_t first = graph_.chunkSize ? own - own % *graph_.chunkSize : 0;
    const std::int64_t left = graph_.windowLeft ? scalar("window_left") : -1;
    if (left == -1 || (left < -1 && graph_.windowRight && scalar("window_right") < -1))
      return first;
    return std::max(first, own - left);
  }

  void checkLists() const {
    if (graph_.isLikeFlashMla) return;
    const std::size_t index = indexOf(signature_.tensors, "indices");
    const TensorView& lists = arguments_.tensors[index];
    if (signature_.tensors[index].type != DType::I32 || signature_.tensors[index].shape.size() != 3)
      refuse("the kernel's 'indices' has another type; pass the options from which its graph was "
             "made");
    const std::int64_t slots = graph_.pageSize ? *graph_.pageSize * symbol("C") : symbol("N");
    const Table used = graph_.hasUsedKeys ? table("keys_used", 1) : Table();
    const Table entries(lists, 3, device_);
    for (std::int64_t request = 0; request < lists.sizes[0]; ++request) {
      const std::int64_t count = graph_.hasUsedKeys ? used(request) : lists.sizes[2];
      if (count < 0 || count > lists.sizes[2])
        blame(request, "it uses {} of its keys, but has {}", count, lists.sizes[2]);
      for (std::int64_t n = 0; n < lists.sizes[1] * count; ++n)
        if (const std::int64_t slot = entries(request, n / count, n % count); slot >= slots)
          blame(request, "entry {} of its list is {}, but the pool has {} keys", n % count, slot,
                slots);
    }
  }

  void checkCache(std::int64_t request, std::int64_t queries) const {
    const std::int64_t page = graph_.pageSize.value_or(0);
    const std::int64_t capacity = page != 0 ? page * symbol("W") : symbol("N");
    const std::int64_t held = heldKeys(request, capacity);
    std::int64_t added = 0;
    if (graph_.appends) added = graph_.packsQueries ? queries : symbol("S");
    if (graph_.packsNewKeys) added = span(newOffsets_, request, "new keys", symbol("S"));
    const std::int64_t end = held + added, pad = graph_.hasLeftPads ? pads_(request) : 0;
    if (held < 0) blame(request, "its length is {}; it can't be negative", held);
    if (end > capacity)
      blame(request, "it has {} keys{}, but its {} holds {}", held,
            added != 0 ? fmt::format(" and {} new ones", added) : "",
            page != 0 ? "row of the page table" : "cache", capacity);
    if (pad < 0 || pad > held)
      blame(request, "its left pad is {}; it must be from 0 to its length, {}", pad, held);
    if (graph_.rotary != Rotary::None) {
      const bool counts = graph_.appends && !graph_.holdsQueryPositions;
      if (const std::int64_t needed = std::max(end, counts ? held + queries : 0);
          needed > symbol("P"))
        blame(request, "it needs {} rows of cos and sin, which have {}", needed, symbol("P"));
    }
    const std::int64_t slot = graph_.hasSlots ? slots_(request) : request;
    if (const std::int64_t count = graph_.hasSlots ? symbol(page != 0 ? "R" : "C") : symbol("B");
        slot < 0 || slot >= count)
      blame(request, "its slot is {}, but there are {}", slot, count);
    const std::int64_t first = std::min(pad + firstVisible(queries, end - pad), held);
    if (page == 0 || first == end) return;
    const std::int64_t pool = symbol("C");
    for (std::int64_t entry = first / page; entry * page < end; ++entry)
      if (const std::int64_t number = pages_(slot, entry); number < 0 || number >= pool)
        blame(request, "entry {} of its page table is {}, but the pool has {} pages", entry, number,
              pool);
  }

  const StandardGraph& graph_;
  const Signature& signature_;
  const Arguments& arguments_;
  std::optional<int> device_;
  Offsets queryOffsets_, keyOffsets_, newOffsets_;
  Table lengths_, slots_, pads_, pages_;
};

} // namespace

void checkRequests(const StandardGraph& graph, const Signature& signature,
                   const Arguments& arguments, std::optional<int> device) {
  if (device) synchronize(*device);
  Checker(graph, signature, arguments, device).run();
}

} // namespace attnc
