#include "tools/attnc/model/ModelOptions.h"

#include "tools/attnc/model/ModelConfig.h"
#include "tools/attnc/report/Messages.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <tuple>

namespace attnc::cli {
namespace {

/// MLA with the keys' projection absorbed into the queries, which leaves the scores as they were.
ModelAttention absorbed(ModelAttention model) {
  if (model.valuesAreKeys) return model;
  if (!model.latentDim)
    refuse("--latent is for a model with MLA, and this config has no 'kv_lora_rank'; drop one of "
           "--latent and --model");
  model.scale = model.scale.value_or(1 / std::sqrt(static_cast<double>(model.headDim)));
  model.kvHeads = 1;
  model.headDim = *model.latentDim + model.rotaryDim;
  model.valueDim = *model.latentDim;
  return model;
}

/// The heads that share a list are the rows of a tile, so chosen keys are best shared by all.
bool isLatentWhenChosen(const ModelAttention& layer) {
  return layer.latentDim || layer.valuesAreKeys;
}

/// The flags that describe a layer. `topK` is empty for a dense one.
std::string flagsOf(ModelAttention layer, const std::string& dtype, const std::string& topK) {
  const bool isLatent = !topK.empty() && isLatentWhenChosen(layer);
  if (isLatent) layer = absorbed(layer);
  std::string flags = fmt::format("--heads {} --kv-heads {} --head-dim {}", layer.heads,
                                  layer.kvHeads, layer.headDim);
  const auto add = [&](const auto& isPresent, std::string_view flag, const auto& value) {
    if (isPresent) flags += fmt::format(fmt::runtime(flag), value);
  };
  const std::int64_t reach = layer.reach.value_or(0);
  add(layer.valueDim != layer.headDim, " --v-dim {}", layer.valueDim);
  add(halfTypeNamed(dtype) == DType::F16, " --dtype {}", "f16");
  add(layer.causal == true, " --causal", "");
  add(layer.scale, " --scale {}", layer.scale.value_or(0));
  add(layer.softCap, " --softcap {}", layer.softCap.value_or(0));
  add(layer.alibi, " --alibi", "");
  add(layer.reach, layer.causal == true ? " --window {},-1" : " --window {0},{0}", reach);
  add(layer.chunk, " --chunk {}", layer.chunk.value_or(0));
  add(layer.sinks, " --sinks", "");
  add(isLatent, " --latent", "");
  add(!topK.empty(), " --topk {}", topK);
  return flags;
}

/// Empty where the fields suggest none.
std::string suggestionFor(const LayerKind& kind, const Model& model, std::int64_t tokens) {
  if (kind.withoutLists) return flagsOf(*kind.withoutLists, model.dtype, "K");
  if (!kind.attention) return {};
  const std::optional<KeyLists>& lists = kind.attention->lists;
  return flagsOf(*kind.attention, model.dtype,
                 lists ? std::to_string(lists->lengthAt(tokens)) : "");
}

void refuseIfListsAreUnknown(const LayerKind& kind, const Model& model) {
  if (kind.withoutLists)
    refuse(
        "--model can't tell how many keys a query of the '{}' layers chooses. Read the model's "
        "code, and give the flags that describe them in place of --model. Its fields suggest\n  {}",
        kind.name, flagsOf(*kind.withoutLists, model.dtype, "K"));
}

[[noreturn]] void refuseUnverified(const Model& model, std::int64_t tokens) {
  std::string suggestions;
  std::vector<std::string> features = model.otherFeatures;
  for (const LayerKind& kind : model.layers.kinds) {
    const std::string flags = suggestionFor(kind, model, tokens);
    if (flags.empty()) {
      features.push_back(fmt::format("'{}' layers", kind.name));
      continue;
    }
    suggestions += "\n  " + flags;
    if (model.layers.kinds.size() > 1) suggestions += "  # " + kind.name;
    if (kind.attention && !kind.attention->causal)
      features.emplace_back("a causal mask, if this is a decoder");
  }
  refuse("--model can't tell this model's attention, since {}. Read its code, and give the flags "
         "that describe it in place of --model{}{}{}{}",
         model.doubt, suggestions.empty() ? "" : ". Its fields suggest", suggestions,
         features.empty() ? "" : "\nThat leaves out: ", fmt::join(features, "; "));
}

/// Gives the kind that --layer names, if it names one.
const LayerKind* checkedChoice(const GraphOptions& flags, const Model& model, std::int64_t tokens) {
  if (!model.doubt.empty()) refuseUnverified(model, tokens);
  const std::vector<LayerKind>& kinds = model.layers.kinds;
  if (flags.layer) {
    const LayerKind& chosen = model.layers.find(*flags.layer);
    if (chosen.attention) return &chosen;
    refuseIfListsAreUnknown(chosen, model);
    refuse("--layer {} is a '{}' layer, which no standard graph describes; choose another, or "
           "write its graph",
           printable(*flags.layer), chosen.name);
  }
  for (const LayerKind& kind : kinds) refuseIfListsAreUnknown(kind, model);
  const bool hasGraph =
      std::ranges::any_of(kinds, [](const LayerKind& kind) { return kind.attention.has_value(); });
  for (const LayerKind& kind : kinds)
    if (!kind.attention && (kind.hasSoftmax || !hasGraph))
      refuse("the model has '{}' layers, which no standard graph describes; write their graph{}",
             kind.name, hasGraph ? ", or choose another kind with --layer" : "");
  return nullptr;
}

void noteWhatIsLeftOpen(const GraphOptions& flags, const Model& model, const GraphOptions& graph) {
  for (const LayerKind& kind : model.layers.kinds)
    if (!kind.attention && !flags.layer)
      note(fmt::format("this leaves out the '{}' layers, which have no softmax attention",
                       kind.name));
  if (model.scalesAlibi && graph.alibi == true)
    note("this model adds ALiBi's bias before the scale: pass its slopes times the scale");
  if (!flags.type && !model.dtype.empty() && !halfTypeNamed(model.dtype))
    note(fmt::format("the model is {}: using bf16 (--dtype chooses)", printable(model.dtype)));
  if (model.encoderDecoder && !flags.causal && !graph.isCausal())
    note("the model has an encoder and a decoder: using the encoder's attention (--causal takes "
         "the decoder's)");
}

/// For the kinds that give graphs.
void noteLayouts(const GraphOptions& flags, const std::vector<const LayerKind*>& kinds) {
  const auto any = [&](auto holds) {
    return std::ranges::any_of(
        kinds, [&](const LayerKind* kind) { return kind->attention && holds(*kind->attention); });
  };
  if (any([](const ModelAttention& layer) { return layer.lists && layer.lists->hasWindow; }))
    note("the model compresses its keys: 'k' holds the tokens and the compressed rows, and each "
         "query's list in 'indices' names those that it sees, its window included");
  else if (any([](const ModelAttention& layer) { return layer.lists.has_value(); }))
    note("the model's queries choose their keys: pass its indexer's lists as 'indices'");
  if (!flags.serving.latent && any([&](const ModelAttention& layer) {
        return layer.latentDim && (flags.serving.decode || layer.lists);
      }))
    note(fmt::format("the model has MLA: {} its latent cache (--no-latent keeps a head's own keys)",
                     flags.serving.decode ? "decoding from" : "choosing from"));
}

GraphOptions withKind(GraphOptions options, const LayerKind& kind, const Model& whole,
                      std::int64_t tokens) {
  ModelAttention model = kind.attention.value_or(ModelAttention());
  if (model.lists && !options.serving.topK)
    options.serving.topK = std::min(model.lists->lengthAt(tokens), kMaxSize);
  // Among all the layers of a sparse model, --topk is for those that choose.
  if (!model.lists && !options.layer && whole.layers.chooseKeys()) options.serving.topK.reset();
  if (!options.serving.latent &&
      (model.lists ? isLatentWhenChosen(model) : options.serving.decode && model.latentDim))
    options.serving.latent = true;
  if (options.serving.latent == true) model = absorbed(model);
  // Sizes that are equal in the model stay equal when a flag changes the first.
  if (!options.kvHeads && model.kvHeads != model.heads) options.kvHeads = model.kvHeads;
  if (!options.valueDim && model.valueDim != model.headDim) options.valueDim = model.valueDim;
  if (!options.heads) options.heads = model.heads;
  if (!options.headDim) options.headDim = model.headDim;
  if (!options.type) options.type = halfTypeNamed(whole.dtype);
  if (!options.causal && !options.isCausal()) options.causal = model.causal;
  if (!options.scale) options.scale = model.scale;
  if (!options.softCap) options.softCap = model.softCap;
  if (!options.alibi) options.alibi = model.alibi;
  if (!options.sinks) options.sinks = model.sinks;
  const bool causal = options.isCausal();
  if (!options.window) options.window = {model.reach, causal ? std::nullopt : model.reach};
  if (!options.chunk) options.chunk = model.chunk;
  options.kind = kind.name;
  return options;
}

/// All that may differ between the kinds of one model.
auto variablePartOf(const GraphOptions& graph) {
  return std::tie(graph.heads, graph.kvHeads, graph.headDim, graph.valueDim, graph.causal,
                  graph.scale, graph.softCap, graph.alibi, graph.sinks, graph.window, graph.chunk,
                  graph.serving.topK, graph.serving.latent);
}

} // namespace

std::vector<GraphOptions> withModel(const GraphOptions& flags, std::int64_t defaultSeq) {
  if (flags.layer && !flags.model) refuse("--layer chooses a layer of a model; add --model PATH");
  if (!flags.model) return {flags};
  const Model model =
      readModelConfig(*flags.model, flags.isCausal() ? ModelSide::Decoder : ModelSide::Encoder);
  const std::int64_t queries = flags.seq.value_or(defaultSeq);
  const std::int64_t tokens =
      flags.kvSeq.value_or(flags.serving.decode ? std::max(queries, defaultSeq) : queries);
  const LayerKind* chosen = checkedChoice(flags, model, tokens);

  std::vector<GraphOptions> graphs;
  std::vector<const LayerKind*> kinds;
  for (const LayerKind& kind : model.layers.kinds) {
    if (!kind.attention) continue;
    // A dense layer's name only has to tell it from the other dense ones.
    if (chosen != nullptr && !chosen->choosesKeys() && kind.choosesKeys()) continue;
    GraphOptions graph = withKind(flags, kind, model, tokens);
    const auto isSame = [&](const GraphOptions& other) {
      return variablePartOf(other) == variablePartOf(graph);
    };
    if (std::ranges::none_of(graphs, isSame)) graphs.push_back(std::move(graph));
    if (chosen == nullptr || chosen == &kind) kinds.push_back(&kind);
  }
  noteWhatIsLeftOpen(flags, model, graphs[0]);
  noteLayouts(flags, kinds);
  if (graphs.size() == 1) graphs[0].kind.reset();
  if (graphs.size() == 1) return graphs;
  if (chosen != nullptr) return {withKind(flags, *chosen, model, tokens)};

  std::vector<std::string_view> names;
  names.reserve(graphs.size());
  for (const GraphOptions& graph : graphs) names.emplace_back(*graph.kind);
  note(fmt::format("the model has {} kinds of layer, {}: taking each in turn (--layer chooses one)",
                   names.size(), fmt::join(names, " and ")));
  return graphs;
}

} // namespace attnc::cli
