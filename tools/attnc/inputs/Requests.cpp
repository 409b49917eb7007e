#include "tools/attnc/inputs/Requests.h"

#include "tools/attnc/report/Messages.h"

#include <llvm/Support/xxhash.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace attnc::cli {
namespace {

/// The symbol that is a dimension of the input `name`, or -1.
int symbolOf(const Signature& signature, std::string_view name, std::size_t rank, int dimension) {
  const auto found = std::ranges::find(signature.tensors, name, &Signature::Tensor::name);
  if (found == signature.tensors.end() || found->isOutput || found->shape.size() != rank ||
      (rank == 1 && found->type != DType::I32) || found->shape[dimension].factor != 1)
    return -1;
  return found->shape[dimension].symbol;
}

} // namespace

std::vector<std::int32_t> integersOf(const std::vector<HostTensor>& inputs,
                                     const std::string& name) {
  const auto table = std::ranges::find(inputs, name, &HostTensor::name);
  std::vector<std::int32_t> values(table->count());
  std::ranges::copy(table->bytes, reinterpret_cast<char*>(values.data()));
  return values;
}

RequestSymbols::RequestSymbols(const Signature& signature) {
  const auto requestsOf = [&](const std::string& name) { return symbolOf(signature, name, 1, 0); };
  const auto hasOffsets = [&](const std::string& kind) {
    return requestsOf(kind + "_starts") >= 0 &&
           requestsOf(kind + "_starts") == requestsOf(kind + "_ends");
  };
  const int width = symbolOf(signature, "page_table", 2, 1);
  const int rows = symbolOf(signature, "k", 4, 2), keyBatch = symbolOf(signature, "k", 4, 0);
  const bool isPaged = width >= 0 && keyBatch >= 0 && rows < 0;
  if (symbolOf(signature, "q", 4, 2) < 0 || (!isPaged && rows < 0)) return;
  batch = std::max(requestsOf("key_lengths"), requestsOf("query_starts"));
  if (batch < 0) batch = requestsOf("key_starts");
  if (batch < 0) return;

  queries = symbolOf(signature, "q", 4, 2);
  keys = isPaged ? width : rows;
  if (hasOffsets("query")) packedQueries = queries;
  if (hasOffsets("key") && keyBatch < 0) packedKeys = keys;
  hasCache = requestsOf("key_lengths") >= 0 || (hasOffsets("key") && keyBatch >= 0);
  newKeys = symbolOf(signature, "k_new", 4, 2);
  if (!isPaged) return;
  pool = keyBatch;
  pageSize = std::max<std::int64_t>(
      std::ranges::find(signature.tensors, "k", &Signature::Tensor::name)->shape[2].factor, 1);
}

RandomRequests::RandomRequests(const RequestSymbols& symbols, const SymbolValues& values,
                               std::optional<std::int64_t> keys, std::uint64_t seed)
    : symbols_(symbols), values_(values),
      longestKeys_(keys.value_or(values[symbols.keys] * symbols.pageSize)), seed_(seed) {}

/// A function of the seed, so that a batch too large to run takes no memory before it is refused.
std::int64_t RandomRequests::draw(std::int64_t request, std::int64_t least, std::int64_t most,
                                  int salt) const {
  if (request == 0 || least >= most) return most;
  const std::array<std::uint64_t, 2> key{seed_, static_cast<std::uint64_t>(2 * request + salt)};
  const std::uint64_t bits =
      llvm::xxh3_64bits({reinterpret_cast<const std::uint8_t*>(key.data()), sizeof key});
  return least + static_cast<std::int64_t>(bits % (most - least + 1));
}

std::int64_t RandomRequests::queriesOf(std::int64_t request) const {
  const std::int64_t most = values_[symbols_.queries];
  return symbols_.packedQueries < 0 ? most : draw(request, 1, most, 0);
}

std::int64_t RandomRequests::keysOf(std::int64_t request) const {
  const std::int64_t queries = queriesOf(request);
  const bool attendsToItself = !symbols_.hasCache && longestKeys_ == values_[symbols_.queries];
  return attendsToItself ? queries : draw(request, queries, longestKeys_, 1);
}

std::int64_t RandomRequests::heldBy(std::int64_t request) const {
  if (symbols_.newKeys < 0) return keysOf(request);
  const std::int64_t added =
      symbols_.newKeys == symbols_.queries ? queriesOf(request) : values_[symbols_.newKeys];
  if (added > longestKeys_)
    refuse("{} new keys don't fit in a cache of {}; raise --kv-seq, which counts them", added,
           longestKeys_);
  return std::max<std::int64_t>(keysOf(request) - added, 0);
}

void RandomRequests::resize(SymbolValues& values) const {
  if (symbols_.packedQueries < 0 && symbols_.packedKeys < 0) return;
  std::int64_t queries = 0, keys = 0;
  for (std::int64_t request = 0; request < values_[symbols_.batch]; ++request) {
    queries += queriesOf(request);
    if (symbols_.packedKeys >= 0) keys += keysOf(request);
    if (std::max(queries, keys) > kMaxSize)
      refuse("the requests have more than {} tokens; lower --batch or --seq", kMaxSize);
  }
  if (symbols_.packedQueries >= 0) values[symbols_.packedQueries] = queries;
  if (symbols_.packedKeys >= 0) values[symbols_.packedKeys] = keys;
}

/// Each page is given out once. Entries past a request's keys are -1.
std::vector<std::int32_t> RandomRequests::pageTable(std::int64_t width,
                                                    std::mt19937_64& random) const {
  std::vector<std::int32_t> free(values_[symbols_.pool]), table;
  std::iota(free.begin(), free.end(), 0);
  for (std::int64_t request = 0; request < values_[symbols_.batch]; ++request) {
    for (std::int64_t entry = 0; entry < width; ++entry) {
      table.push_back(-1);
      if (entry * symbols_.pageSize >= keysOf(request)) continue;
      if (free.empty())
        refuse("the requests need more than the pool's {} pages; raise its --size",
               values_[symbols_.pool]);
      std::swap(free[random() % free.size()], free.back());
      table.back() = free.back();
      free.pop_back();
    }
  }
  return table;
}

void RandomRequests::fill(HostTensor& table, std::mt19937_64& random) const {
  if (table.type != DType::I32 || table.shape.empty() || table.shape[0] != values_[symbols_.batch])
    return;
  const std::string& name = table.name;
  const bool ofQueries = name == "query_starts" || name == "query_ends";
  std::vector<std::int32_t> entries;
  if (name == "page_table" && symbols_.pool >= 0) {
    entries = pageTable(table.shape[1], random);
  } else if (ofQueries || name == "key_starts" || name == "key_ends" || name == "key_lengths") {
    for (std::int64_t request = 0, end = 0; request < table.shape[0]; ++request) {
      const std::int64_t length = ofQueries ? queriesOf(request) : heldBy(request);
      end = name == "key_lengths" ? length : end + length;
      entries.push_back(static_cast<std::int32_t>(name.ends_with("starts") ? end - length : end));
    }
  }
  std::copy_n(reinterpret_cast<const char*>(entries.data()), entries.size() * sizeof(entries[0]),
              table.bytes.data());
}

std::vector<std::pair<std::int64_t, std::int64_t>> spansOf(const std::vector<HostTensor>& inputs,
                                                           const std::string& kind) {
  const std::vector<std::int32_t> starts = integersOf(inputs, kind + "_starts");
  const std::vector<std::int32_t> ends = integersOf(inputs, kind + "_ends");
  std::vector<std::pair<std::int64_t, std::int64_t>> spans(starts.size());
  for (std::size_t request = 0; request < spans.size(); ++request)
    spans[request] = {starts[request], ends[request]};
  return spans;
}

void clearUnownedRows(const Signature& signature, const std::vector<HostTensor>& inputs,
                      std::vector<HostTensor>& outputs) {
  const RequestSymbols symbols(signature);
  for (std::size_t index = inputs.size(); HostTensor& output : outputs) {
    const std::vector<Extent>& shape = signature.tensors[index++].shape;
    const int symbol = shape.size() >= 3 && shape[0].symbol < 0 ? shape[2].symbol : -1;
    if (symbol < 0 || output.bytes.empty() ||
        (symbol != symbols.packedQueries && symbol != symbols.packedKeys))
      continue;
    const std::int64_t rows = output.shape[2];
    std::vector<bool> isOwned(rows);
    for (const auto& [start, end] : spansOf(inputs, symbol == symbols.queries ? "query" : "key"))
      for (std::int64_t row = std::max<std::int64_t>(start, 0); row < std::min(end, rows); ++row)
        isOwned[row] = true;
    const std::size_t rowBytes = output.bytes.size() / (output.shape[0] * output.shape[1] * rows);
    for (std::size_t row = 0; row * rowBytes < output.bytes.size(); ++row)
      if (!isOwned[row % rows]) std::memset(&output.bytes[row * rowBytes], 0, rowBytes);
  }
}

} // namespace attnc::cli
