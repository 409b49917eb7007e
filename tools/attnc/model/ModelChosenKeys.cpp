#include "tools/attnc/model/ModelChosenKeys.h"

#include "tools/attnc/model/ConfigFields.h"

namespace attnc::cli {
namespace {

constexpr const char* kCompressed = "compressed_sparse_attention";
constexpr const char* kHeavilyCompressed = "heavily_compressed_attention";

/// Whole groups of keys fill the budget, and the group that is still open comes on top.
std::optional<std::int64_t> withOpenGroup(std::optional<std::int64_t> budget,
                                          std::optional<std::int64_t> group) {
  return budget && group ? std::optional(*budget + *group - 1) : std::nullopt;
}

std::optional<std::int64_t> indexedKeysOf(const ConfigFields& fields) {
  if (const auto blocks = fields.size({"sparse_topk_blocks", "index_topk_blocks"})) { // MiniMax M3
    const auto size = fields.size({"sparse_block_size", "index_block_size"});
    return size ? std::optional(*blocks * *size) : std::nullopt;
  }
  if (const auto budget = fields.size({"indexer_budget"})) // Qwen4
    return withOpenGroup(budget, fields.size({"indexer_compress_ratio"}));
  const auto best = fields.size({"index_topk"});
  if (!best) return std::nullopt;
  if (fields.flag({"index_kpool_always_select_tail"}) == true) // GLM-5 Next
    return withOpenGroup(best, fields.size({"index_kpool"}));
  // Kolibri always adds the first tokens and the latest.
  return *best + fields.sizeUnlessOff({"index_num_sink_tokens"}).value_or(0) +
         fields.sizeUnlessOff({"index_num_local_tokens"}).value_or(0);
}

/// DeepSeek V4 has one softmax over a window of tokens and rows that stand for several each.
std::optional<KeyLists> compressedListsOf(const std::string& kind, const ModelAttention& dense,
                                          const ConfigFields& fields) {
  if (!dense.reach || dense.causal != true) return std::nullopt;
  KeyLists lists{.keys = *dense.reach + 1, .hasWindow = true};
  if (kind == kHeavilyCompressed) {
    lists.tokensPerRow = fields.size({"compress_rate_hca", kHeavilyCompressed});
    return lists.tokensPerRow ? std::optional(lists) : std::nullopt;
  }
  const auto best = fields.size({"index_topk"});
  if (!best) return std::nullopt;
  lists.keys += *best;
  return lists;
}

const char* nameOfRatio(const llvm::json::Value& ratio) {
  switch (ratio.getAsInteger().value_or(-1)) {
  case 0: return "sliding_attention";
  case 4: return kCompressed;
  case 128: return kHeavilyCompressed;
  default: refuse("'compress_ratios' has {}, and each must be 0, 4 or 128", describe(ratio));
  }
}

const char* nameOfMark(const llvm::json::Value& mark) {
  if (!mark.getAsNumber() && !mark.getAsBoolean())
    refuse("'sparse_attention_freq' has {}, and each must be 0 or 1", describe(mark));
  return mark.getAsNumber() == 0.0 || mark == false ? "full_attention" : kIndexed;
}

} // namespace

std::string choosingKindOf(const std::string& name, const ConfigFields& fields) {
  if (name == kCompressed || name == kHeavilyCompressed) return name;
  const bool isFull = name == "full_attention" || name == "attention";
  const bool isIndexed = name == kIndexed || name == "deepseek_sparse_attention" ||
                         name == "qwen_sparse_attention" || name == "minimax_m3_sparse";
  if (!isFull && !isIndexed) return {};
  // Dots 3 renames its layers by `use_dsa`, which is on unless it has a `per_layer_config`.
  if (fields.flag({"has_swa_sizes"}) == true) {
    std::optional<bool> chooses = fields.flag({"use_dsa"});
    if (!chooses && !fields.isNull("use_dsa") && !fields.isGiven("per_layer_config"))
      chooses = true;
    if (chooses && (name == kIndexed || name == "full_attention")) return *chooses ? kIndexed : "";
  }
  return isIndexed || fields.flag({"full_layers_choose"}) == true ? kIndexed : "";
}

std::optional<KeyLists> listsOf(const std::string& kind, const ModelAttention& dense,
                                const ConfigFields& fields) {
  const bool isCompressed = kind != kIndexed;
  if (isCompressed != (fields.flag({"compresses_keys"}) == true)) return std::nullopt;
  std::optional<KeyLists> lists;
  if (isCompressed)
    lists = compressedListsOf(kind, dense, fields);
  else if (const auto keys = indexedKeysOf(fields))
    lists = KeyLists{.keys = *keys};
  if (lists && lists->keys > kMaxSize)
    refuse("its queries choose {} keys each, and the limit is {}", lists->keys, kMaxSize);
  return lists;
}

std::vector<std::string> sparseLayerNames(const ConfigFields& fields, std::int64_t count) {
  std::vector<std::string> names;
  const auto listed = [&](const char* field) {
    const llvm::json::Array* items = fields.array({field});
    if (fields.has({field}) && (items == nullptr || items->empty()))
      refuse("'{}' must be a list, with an entry for each layer", field);
    return items;
  };
  if (const llvm::json::Array* marks = listed("sparse_attention_freq")) {
    for (const llvm::json::Value& mark : *marks) names.emplace_back(nameOfMark(mark));
  } else if (const llvm::json::Array* ratios = listed("compress_ratios")) {
    for (const llvm::json::Value& ratio : *ratios) names.emplace_back(nameOfRatio(ratio));
  } else if (fields.flag({"compresses_keys"}) == true) {
    for (std::int64_t layer = 0; layer < count; ++layer)
      names.emplace_back(layer > 2 && layer % 2 == 1 ? kCompressed : kHeavilyCompressed);
  } else if (fields.flag({"has_swa_sizes"}) == true) {
    for (std::int64_t layer = 0; layer < count; ++layer)
      names.emplace_back(layer < 2 || layer % 4 == 1 ? kIndexed : "sliding_attention");
  }
  return names;
}

} // namespace attnc::cli
