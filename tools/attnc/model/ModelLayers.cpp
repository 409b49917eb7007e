#include "tools/attnc/model/ModelLayers.h"

#include "tools/attnc/model/ConfigFields.h"
#include "tools/attnc/model/ModelChosenKeys.h"

#include <fmt/ranges.h>
#include <llvm/ADT/STLExtras.h>

#include <functional>
#include <map>

namespace attnc::cli {
namespace {

using llvm::json::Object;

constexpr const char* kFull = "full_attention";
constexpr const char* kSliding = "sliding_attention";
constexpr const char* kChunked = "chunked_attention";
constexpr const char* kLinear = "linear_attention";
constexpr const char* kLists[] = {"layer_types", "attention_layers", "layers_block_type"};

using Rule = std::function<bool(std::int64_t layer)>;

Rule allButEvery(std::int64_t period) {
  return [=](std::int64_t layer) { return (layer + 1) % period != 0; };
}

Rule slidingRule(const ConfigFields& fields, std::int64_t count) {
  constexpr const char* kPattern[] = {"sliding_window_pattern", "_sliding_window_pattern"};
  if (const llvm::StringRef letters = fields.text(kPattern); !letters.empty()) // as in "LLLG"
    return [=](std::int64_t layer) { return letters[layer % letters.size()] == 'L'; };
  if (const auto period = fields.sizeUnlessOff(kPattern)) return allButEvery(*period);
  if (const auto period = fields.size({"full_period_from_last"}))
    return [=](std::int64_t layer) { return (count - 1 - layer) % *period != 0; };
  if (const auto period = fields.size({"global_attn_every_n_layers"}))
    return [=](std::int64_t layer) { return layer % *period != 0; };
  const std::int64_t boundary = fields.sizeUnlessOff({"max_window_layers"}).value_or(0);
  if (fields.flag({"windows_alternate"}) == true)
    return [=](std::int64_t layer) { return layer % 2 == 0 && layer < boundary; };
  return [=](std::int64_t layer) { return layer >= boundary; };
}

/// The layers with a rotary embedding. In Llama 4 they are the chunked ones.
Rule rotaryRule(const ConfigFields& fields) {
  if (const llvm::json::Array* marks = fields.array({"no_rope_layers"});
      marks != nullptr && !marks->empty())
    return [=](std::int64_t layer) { return (*marks)[layer % marks->size()].getAsInteger() != 0; };
  if (const auto period = fields.size({"no_rope_layer_interval"})) return allButEvery(*period);
  return [](std::int64_t) { return true; };
}

/// Where the config has no list of them.
std::function<std::string(std::int64_t)> namingRule(const ConfigFields& fields,
                                                    std::int64_t count) {
  if (const llvm::json::Array* full = fields.array({"full_attn_idxs"})) // LFM2
    return [=](std::int64_t layer) {
      return llvm::is_contained(*full, llvm::json::Value(layer)) ? kFull : "conv";
    };
  const ModelAttention attention = attentionOf(fields);
  const char* local = attention.reach ? kSliding : attention.chunk ? kChunked : kFull;
  if (const std::vector<std::string> cycle = fields.texts({"block_types"}); !cycle.empty())
    return [=](std::int64_t layer) {
      return cycle[layer % cycle.size()] == "attention" ? local : cycle[layer % cycle.size()];
    };
  Rule isLocal = attention.reach ? slidingRule(fields, count) : rotaryRule(fields);
  if (const auto period = fields.size({"full_attention_interval"}))
    local = kLinear, isLocal = allButEvery(*period);
  const bool startsFull = fields.flag({"first_layer_is_full"}) == true;
  return [=](std::int64_t layer) {
    return isLocal(layer) && (layer != 0 || !startsFull) ? local : kFull;
  };
}

/// Nemotron-H has a letter for each layer.
std::vector<std::string> namesOfLetters(llvm::StringRef letters) {
  const std::map<char, const char*> known{{'M', kLinear}, {'E', "moe"}, {'*', kFull}, {'-', "mlp"}};
  std::vector<std::string> names;
  for (const char letter : letters.take_front(kMaxLayers + 1))
    names.push_back(known.contains(letter) ? known.at(letter) : std::string(1, letter));
  return names;
}

/// GPT-Neo has runs, each a list of names and how often it repeats: [[["global", "local"], 12]].
std::vector<std::string> namesOfRuns(const llvm::json::Array& runs) {
  std::vector<std::string> names;
  for (const llvm::json::Value& run : runs) {
    const llvm::json::Array* pair = run.getAsArray();
    const bool isPair = pair != nullptr && pair->size() == 2;
    const llvm::json::Array* cycle = isPair ? pair->front().getAsArray() : nullptr;
    const std::int64_t repeats = isPair ? pair->back().getAsInteger().value_or(-1) : -1;
    if (cycle == nullptr || cycle->empty() || repeats < 0)
      refuse("'attention_types' must hold pairs of a list of layers and a count");
    for (std::int64_t done = 0; done < repeats && names.size() <= kMaxLayers; ++done)
      for (const llvm::json::Value& name : *cycle)
        names.push_back(name.getAsString().value_or("").str());
  }
  return names;
}

/// Empty where the config has no list of the layers.
std::vector<std::string> listedNames(const ConfigFields& fields) {
  if (std::vector<std::string> names = fields.texts(kLists); !names.empty()) return names;
  if (const llvm::json::Array* runs = fields.array({"attention_types"})) return namesOfRuns(*runs);
  return namesOfLetters(fields.text({"hybrid_override_pattern"}));
}

std::vector<std::string> layerNames(const ConfigFields& fields) {
  const auto layerCount = [&] {
    return fields.sizeUnlessOff({"num_hidden_layers", "n_layer", "n_layers", "num_layers"})
        .value_or(kMaxLayers);
  };
  std::vector<std::string> names = listedNames(fields);
  if (names.empty()) names = sparseLayerNames(fields, std::min(layerCount(), kMaxLayers));
  if (names.size() > kMaxLayers) refuse("it lists more than {} layers", kMaxLayers);
  // DeepSeek V4's lists go on with the layers that predict further tokens.
  if (fields.flag({"compresses_keys"}) == true && std::ssize(names) > layerCount())
    names.resize(layerCount());
  if (names.empty()) {
    const std::int64_t count = layerCount();
    const auto nameOf = namingRule(fields, count);
    for (std::int64_t layer = 0; layer < std::min(count, kMaxLayers); ++layer)
      names.push_back(nameOf(layer));
  }
  if (fields.flag({"last_layer_is_full"}) == true) names.back() = kFull;
  return names;
}

/// By the layers' numbers, which Transformers writes as "05".
std::map<std::size_t, const Object*> overridesOf(const ConfigFields& fields) {
  std::map<std::size_t, const Object*> overrides;
  if (const Object* all = fields.object({"per_layer_config"}))
    for (const auto& [key, value] : *all) {
      std::size_t layer = 0;
      if (llvm::StringRef(key).getAsInteger(10, layer) || value.getAsObject() == nullptr)
        refuse("'per_layer_config' must map each layer's number to its fields");
      overrides[layer] = value.getAsObject();
    }
  return overrides;
}

/// Gemma 4's first configs give the sizes of the full layers so, in place of `per_layer_config`.
Object globalSizesOf(const ConfigFields& fields) {
  Object sizes;
  if (fields.isGiven("per_layer_config")) return sizes;
  if (const auto size = fields.size({"global_head_dim"})) sizes["head_dim"] = *size;
  if (const auto heads = fields.size({"num_global_key_value_heads"});
      heads && fields.flag({"attention_k_eq_v"}) != false)
    sizes["num_key_value_heads"] = *heads;
  return sizes;
}

/// Dots 3's first configs give the sizes of the sliding layers so.
Object slidingSizesOf(const ConfigFields& fields) {
  Object sizes;
  if (fields.flag({"has_swa_sizes"}) != true || fields.isGiven("per_layer_config")) return sizes;
  const auto sizeOf = [&](const std::string& name) {
    const std::string field = "swa_" + name;
    if (const auto size = fields.size({field.c_str()})) return *size;
    refuse("it has no '{}'", field);
  };
  for (const char* name : {"num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"})
    sizes[name] = sizeOf(name);
  sizes["qk_rope_head_dim"] = fields.has({"swa_qk_rope_head_dim"})
                                  ? sizeOf("qk_rope_head_dim")
                                  : sizeOf("head_dim") - sizeOf("qk_nope_head_dim");
  return sizes;
}

void checkGroups(const ModelAttention& attention) {
  if (attention.heads % attention.kvHeads != 0)
    refuse("its {} heads are not a multiple of its {} key and value heads", attention.heads,
           attention.kvHeads);
}

LayerKind choosingKind(const std::string& name, const ConfigFields& fields) {
  ModelAttention attention = attentionOf(fields);
  checkGroups(attention);
  attention.lists = listsOf(name, attention, fields);
  attention.causal = false;
  attention.reach.reset();
  attention.chunk.reset();
  if (!attention.lists) return {.name = name, .withoutLists = attention};
  return {name, attention};
}

LayerKind kindOf(const std::string& name, const ConfigFields& fields) {
  const auto isOneOf = [&](std::initializer_list<std::string_view> names) {
    return llvm::is_contained(names, name);
  };
  if (name != "hybrid" && fields.flag({"only_hybrids_attend"}) == true &&
      !fields.texts(kLists).empty())
    return {kLinear, {}, false};
  const bool slides = isOneOf({kSliding, "local"});
  if (const std::string kind = choosingKindOf(name, fields); !kind.empty())
    return choosingKind(kind, fields);
  // Such a family's only dense layers are those with a window.
  const bool mayBeDense =
      fields.flag({"full_layers_choose"}) != true || (slides && attentionOf(fields).reach);
  if (!mayBeDense ||
      (!slides && !isOneOf({kChunked, kFull, "global", "attention", "hybrid", kIndexed})))
    return {printable(name), {}, !isOneOf({kLinear, "mamba", "recurrent", "conv", "mlp", "moe"})};
  const Object sizes = slides ? slidingSizesOf(fields) : globalSizesOf(fields);
  ModelAttention attention = attentionOf(fields.under(sizes));
  if (!slides) attention.reach.reset();
  if (name != kChunked) attention.chunk.reset();
  if (slides && fields.flag({"sliding_layers_have_sinks"}) == true) attention.sinks = true;
  if (slides) attention.kvHeads *= fields.size({"sliding_kv_factor"}).value_or(1);
  checkGroups(attention);
  return {attention.reach ? kSliding : attention.chunk ? kChunked : kFull, attention};
}

} // namespace

ModelLayers layersOf(const ConfigFields& fields) {
  const std::map<std::size_t, const Object*> overrides = overridesOf(fields);
  const llvm::json::Array* heads = fields.array({"num_attention_heads_per_layer"});
  ModelLayers layers;
  std::map<std::string, int> counts;
  for (const std::string& name : layerNames(fields)) {
    const std::size_t layer = layers.order.size();
    Object own = overrides.contains(layer) ? *overrides.at(layer) : Object();
    if (heads != nullptr && layer < heads->size()) own["num_attention_heads"] = (*heads)[layer];
    LayerKind kind = kindOf(name, fields.under(own));
    if (kind.attention && fields.flag({"latent_drops_rope"}) == true &&
        !rotaryRule(fields)(static_cast<std::int64_t>(layer)))
      kind.attention->rotaryDim = 0;
    const auto found = std::ranges::find_if(layers.kinds, [&](const LayerKind& other) {
      return other.attention == kind.attention && (kind.attention || other.name == kind.name);
    });
    layers.order.push_back(found - layers.kinds.begin());
    if (found != layers.kinds.end()) continue;
    if (const int count = ++counts[kind.name]; count > 1) kind.name += fmt::format("_{}", count);
    layers.kinds.push_back(kind);
  }
  if (fields.flag({"is_hybrid"}) == true && fields.texts(kLists).empty()) layers.order.clear();
  return layers;
}

bool ModelLayers::chooseKeys() const { return std::ranges::any_of(kinds, &LayerKind::choosesKeys); }

const LayerKind& ModelLayers::find(const std::string& layer) const {
  if (std::size_t number = 0;
      !llvm::StringRef(layer).getAsInteger(10, number) && number < order.size())
    return kinds[order[number]];
  std::vector<std::string_view> names;
  for (const LayerKind& kind : kinds) {
    if (kind.name == layer || kind.name == layer + "_attention") return kind;
    names.emplace_back(kind.name);
  }
  if (order.empty())
    refuse("--layer is '{}', but the config doesn't list which layers have attention; leave it out",
           printable(layer));
  refuse("--layer is '{}'; give a number from 0 to {}, or one of this model's kinds: {}",
         printable(layer), order.size() - 1, fmt::join(names, ", "));
}

} // namespace attnc::cli
