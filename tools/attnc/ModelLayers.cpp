#include "tools/attnc/ModelLayers.h"

#include "tools/attnc/ConfigFields.h"

#include <fmt/ranges.h>
#include <llvm/ADT/STLExtras.h>

#include <functional>

namespace attnc::cli {
namespace {

constexpr const char* kFull = "full_attention";
constexpr const char* kSliding = "sliding_attention";
constexpr const char* kChunked = "chunked_attention";

std::optional<std::int64_t> reachOf(const ConfigFields& fields, bool causal) {
  if (fields.flag({"use_sliding_window"}) == false) return std::nullopt;
  // ModernBERT counts both sides. Its decoder keeps one, with the query's own key in it.
  if (const auto width = fields.sizeUnlessOff({"local_attention"}))
    return std::max<std::int64_t>(*width / 2 - (causal ? 1 : 0), 0);
  const auto window =
      fields.sizeUnlessOff({"sliding_window", "sliding_window_size", "window_size"});
  if (!window) return std::nullopt;
  if (causal) return *window - 1;
  return fields.has({"use_bidirectional_attention"}) ? *window / 2 : *window; // Gemma: both sides
}

using Rule = std::function<bool(std::int64_t layer)>;

Rule allButEvery(std::int64_t period) {
  return [=](std::int64_t layer) { return (layer + 1) % period != 0; };
}

Rule slidingRule(const ConfigFields& fields) {
  constexpr const char* kPattern[] = {"sliding_window_pattern", "_sliding_window_pattern"};
  if (const llvm::StringRef letters = fields.text(kPattern); !letters.empty()) // as in "LLLG"
    return [=](std::int64_t layer) { return letters[layer % letters.size()] == 'L'; };
  if (const auto period = fields.sizeUnlessOff(kPattern)) return allButEvery(*period);
  if (const auto period = fields.size({"global_attn_every_n_layers"}))
    return [=](std::int64_t layer) { return layer % *period != 0; };
  const std::int64_t boundary = fields.sizeUnlessOff({"max_window_layers"}).value_or(0);
  const llvm::StringRef modelType = fields.text({"model_type"});
  if (modelType == "qwen2_moe")
    return [=](std::int64_t layer) { return layer % 2 == 0 && layer < boundary; };
  return [first = modelType == "qwen3_moe" ? 0 : boundary](auto layer) { return layer >= first; };
}

/// Llama 4's layers with a rotary embedding are the chunked ones.
Rule chunkedRule(const ConfigFields& fields) {
  if (const llvm::json::Array* marks = fields.array({"no_rope_layers"});
      marks != nullptr && !marks->empty())
    return [=](std::int64_t layer) { return (*marks)[layer % marks->size()].getAsInteger() != 0; };
  if (const auto period = fields.size({"no_rope_layer_interval"})) return allButEvery(*period);
  return [](std::int64_t) { return true; };
}

std::vector<std::string> layerNames(const ConfigFields& fields, bool hasWindow, bool hasChunks) {
  std::vector<std::string> names = fields.texts({"layer_types", "attention_layers"});
  if (names.size() > kMaxLayers) refuse("it lists more than {} layers", kMaxLayers);
  if (!names.empty()) return names;
  const std::int64_t count =
      fields.sizeUnlessOff({"num_hidden_layers", "n_layer", "n_layers", "num_layers"})
          .value_or(kMaxLayers);
  const Rule isLocal = hasWindow ? slidingRule(fields) : chunkedRule(fields);
  const char* local = hasWindow ? kSliding : hasChunks ? kChunked : kFull;
  for (std::int64_t layer = 0; layer < std::min(count, kMaxLayers); ++layer)
    names.emplace_back(isLocal(layer) ? local : kFull);
  return names;
}

} // namespace

ModelLayers layersOf(const ConfigFields& fields, bool causal) {
  const std::optional<std::int64_t> reach = reachOf(fields, causal);
  const std::optional<std::int64_t> chunk = fields.sizeUnlessOff({"attention_chunk_size"});
  ModelLayers layers;
  for (const std::string& name : layerNames(fields, reach.has_value(), chunk.has_value())) {
    LayerKind kind{kFull};
    if (name == kSliding || name == "local") {
      if (reach) kind = {.name = kSliding, .reach = reach};
    } else if (name == kChunked) {
      if (chunk) kind = {.name = kChunked, .chunk = chunk};
    } else if (name != kFull && name != "global" && name != "attention") {
      kind = {.name = printable(name), .isKnown = false};
    }
    const auto found = std::ranges::find(layers.kinds, kind.name, &LayerKind::name);
    layers.order.push_back(found - layers.kinds.begin());
    if (found == layers.kinds.end()) layers.kinds.push_back(kind);
  }
  return layers;
}

const LayerKind& ModelLayers::find(const std::string& layer) const {
  if (std::size_t number = 0;
      !llvm::StringRef(layer).getAsInteger(10, number) && number < order.size())
    return kinds[order[number]];
  std::vector<std::string_view> names;
  for (const LayerKind& kind : kinds) {
    if (kind.name == layer || kind.name == layer + "_attention") return kind;
    names.emplace_back(kind.name);
  }
  refuse("--layer is '{}'; give a number from 0 to {}, or one of this model's kinds: {}",
         printable(layer), order.size() - 1, fmt::join(names, ", "));
}

} // namespace attnc::cli
