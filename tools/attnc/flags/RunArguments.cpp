#include "tools/attnc/flags/RunArguments.h"

#include "tools/attnc/inputs/Requests.h"
#include "tools/attnc/report/Messages.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

namespace attnc::cli {
namespace {

template <typename Named>
std::size_t indexOf(const std::vector<Named>& items, std::string_view kind, std::string_view name) {
  std::vector<std::string_view> names;
  for (const Named& item : items) {
    if (item.name == name) return names.size();
    names.emplace_back(item.name);
  }
  refuse("the graph has no {} '{}'; it has {}", kind, printable(name),
         names.empty() ? "none" : fmt::to_string(fmt::join(names, ", ")));
}

/// The symbols' values so far, each with the flag or file that set it.
class SymbolChoices {
public:
  explicit SymbolChoices(const Signature& signature) : signature_(signature) {}

  void set(std::size_t symbol, std::int64_t value, std::string_view origin) {
    if (!origins_[symbol].empty() && values_[symbol] != value)
      refuse("{} makes the graph's {} {}, but {} makes it {}; drop one of them", origin,
             signature_.symbols[symbol].name, value, origins_[symbol], values_[symbol]);
    values_[symbol] = value;
    origins_[symbol] = origin;
  }

  /// Sets a dimension of an input laid out as [batch, heads, seq, dim].
  void setDimension(std::string_view flag, Size value, std::size_t input, int dimension) {
    if (!value) return;
    const Extent* extent = extentOf(input, dimension);
    if (extent == nullptr)
      refuse(
          "{} needs a graph whose first two inputs are [batch, heads, seq, dim]; use --size NAME=N",
          flag);
    if (extent->symbol < 0 && *value != extent->factor)
      refuse("{} is {}, but the graph fixes it at {}; edit the graph", flag, *value,
             extent->factor);
    if (*value % extent->factor != 0)
      refuse("{} is {}; this graph needs a multiple of {}", flag, *value, extent->factor);
    if (extent->symbol >= 0) set(extent->symbol, *value / extent->factor, flag);
  }

  [[nodiscard]] bool isOpen(std::size_t input, int dimension) const {
    const Extent* extent = extentOf(input, dimension);
    return extent != nullptr && isOpen(extent->symbol);
  }

  [[nodiscard]] bool isOpen(int symbol) const { return symbol >= 0 && origins_[symbol].empty(); }

  /// A size that only tables have, and that has no hint, is as large as the longest of the others.
  /// A pool with no hint has a page for each entry of the page table.
  SymbolValues withHints(const RequestSymbols& requests) {
    for (std::size_t index = 0; index < signature_.symbols.size(); ++index) {
      const auto& [name, hint] = signature_.symbols[index];
      if (!origins_[index].empty()) continue;
      if (!hint && !isOnlyInTables(index) && std::cmp_not_equal(index, requests.pool))
        refuse("the graph has no hint for the size {0}; give it with --size {0}=N (or --batch, "
               "--heads, --seq and --kv-seq), or give --inputs",
               name);
      values_[index] = hint.value_or(0);
    }
    std::int64_t longest = std::ranges::max(values_);
    if (requests.pool >= 0) longest = std::max(longest, values_[requests.keys] * requests.pageSize);
    for (std::size_t index = 0; index < signature_.symbols.size(); ++index)
      if (origins_[index].empty() && !signature_.symbols[index].hint) values_[index] = longest;
    if (isOpen(requests.pool) && !signature_.symbols[requests.pool].hint)
      values_[requests.pool] = values_[requests.batch] * values_[requests.keys];
    return values_;
  }

private:
  /// Queries, keys and values are 8-bit or 16-bit tensors of rank 4.
  [[nodiscard]] bool isOnlyInTables(std::size_t symbol) const {
    return std::ranges::none_of(signature_.tensors, [&](const Signature::Tensor& tensor) {
      return (tensor.isOutput || (tensor.shape.size() == 4 && byteSize(tensor.type) <= 2)) &&
             std::ranges::count(tensor.shape, static_cast<int>(symbol), &Extent::symbol) != 0;
    });
  }

  [[nodiscard]] const Extent* extentOf(std::size_t input, int dimension) const {
    if (input >= signature_.tensors.size() || signature_.tensors[input].shape.size() != 4)
      return nullptr;
    return &signature_.tensors[input].shape[dimension];
  }

  const Signature& signature_;
  SymbolValues values_{};
  std::array<std::string_view, kMaxArguments> origins_;
};

void setRequestSizes(SymbolChoices& choices, const RequestSymbols& requests,
                     const GraphOptions& flags) {
  const auto set = [&](int symbol, std::string_view flag, Size value, std::int64_t unit = 1) {
    if (value) choices.set(symbol, (*value + unit - 1) / unit, flag);
  };
  set(requests.batch, "--batch", flags.batch);
  set(requests.queries, "--seq", flags.seq);
  set(requests.keys, "--kv-seq", flags.kvSeq, requests.pageSize);
  if (choices.isOpen(requests.newKeys)) set(requests.newKeys, "--seq", flags.seq);
  if (choices.isOpen(requests.keys) && !requests.hasCache) set(requests.keys, "--seq", flags.seq);
}

/// The graph's hints have the other sizes of chosen keys.
void setPoolSize(SymbolChoices& choices, const Signature& signature, const GraphOptions& flags) {
  const std::int64_t page = flags.serving.pageSize.value_or(1);
  const std::int64_t keys =
      flags.kvSeq.value_or(std::max(flags.seq.value_or(1), flags.serving.topK.value_or(1)));
  const int symbol = signature.tensors[1].shape[flags.serving.pageSize ? 0 : 2].symbol;
  if (flags.kvSeq || choices.isOpen(symbol))
    choices.set(symbol, (keys + page - 1) / page, "--kv-seq");
}

} // namespace

SymbolValues chooseSymbols(const Signature& signature, const RunOptions& options,
                           const std::optional<SymbolValues>& stored) {
  SymbolChoices choices(signature);
  for (std::size_t index = 0; stored && index < signature.symbols.size(); ++index)
    choices.set(index, (*stored)[index], *options.inputs);
  for (const auto& [name, value] : options.symbols)
    choices.set(indexOf(signature.symbols, "size", name), value, "--size");

  const GraphOptions& flags = options.graph;
  const RequestSymbols requests(signature);
  if (flags.serving.topK) {
    if (!stored) setPoolSize(choices, signature, flags);
  } else if (requests.batch < 0) {
    choices.setDimension("--batch", flags.batch, 0, 0);
    choices.setDimension("--seq", flags.seq, 0, 2);
    choices.setDimension("--kv-seq", flags.kvSeq, 1, 2);
    if (choices.isOpen(1, 2)) choices.setDimension("--seq", flags.seq, 1, 2);
  } else if (flags.file || !stored) { // else they are hints, and were held against the file
    setRequestSizes(choices, requests, flags);
  }
  choices.setDimension("--heads", flags.heads, 0, 1);
  choices.setDimension("--kv-heads", flags.kvHeads, 1, 1);
  return choices.withHints(requests);
}

std::vector<double> chooseScalars(const Signature& signature, const RunOptions& options) {
  Assignments<double> given = options.scalars;
  if (options.graph.scale) given.emplace_back("scale", *options.graph.scale);
  std::vector<std::optional<double>> values(signature.scalars.size());
  for (const auto& [name, value] : given) {
    std::optional<double>& slot = values[indexOf(signature.scalars, "scalar", name)];
    if (slot) refuse("the scalar '{}' is given twice; drop one", name);
    slot = value;
  }

  std::vector<double> scalars;
  for (const Signature::Scalar& scalar : signature.scalars) {
    const auto value = values[scalars.size()] ? values[scalars.size()] : scalar.defaultValue;
    if (!value)
      refuse("the graph's scalar '{0}' has no default; give it with --scalar {0}=VALUE",
             scalar.name);
    scalars.push_back(*value);
  }
  return scalars;
}

} // namespace attnc::cli
