#include "tools/attnc/ModelOptions.h"

#include "tools/attnc/Messages.h"
#include "tools/attnc/ModelConfig.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

namespace attnc::cli {
namespace {

void noteWhatIsLeftOpen(const GraphOptions& flags, const ModelAttention& model) {
  std::vector<std::string> features = model.otherFeatures;
  for (const LayerKind& kind : model.layers.kinds)
    if (!kind.isKnown && !flags.layer) features.push_back(fmt::format("'{}' layers", kind.name));
  if (!features.empty())
    note(fmt::format("the graph leaves out what this model adds to plain attention: {}. To add it, "
                     "edit the output of `attnc graph`",
                     fmt::join(features, "; ")));
  if (model.scalesAlibi && flags.alibi.value_or(model.alibi))
    note("this model adds ALiBi's bias before the scale: pass its slopes times the scale");
  if (!flags.type && !model.dtype.empty() && !halfTypeNamed(model.dtype))
    note(fmt::format("the model is {}, and kernels take bf16 or f16: using bf16 (--dtype chooses)",
                     printable(model.dtype)));
  if (flags.causal || flags.isCausal()) return;
  if (model.encoderDecoder)
    note("the model has an encoder and a decoder: using the encoder's attention (--causal adds a "
         "decoder's mask)");
  if (!model.causal)
    note("the config doesn't tell whether the model is a decoder: using no mask (--causal adds "
         "one)");
}

/// MLA with the keys' projection absorbed into the queries, which leaves the scores as they were.
ModelAttention absorbed(ModelAttention model) {
  if (!model.latentDim)
    refuse("--latent is for a model with MLA, and this config has no 'kv_lora_rank'; drop one of "
           "--latent and --model");
  model.scale = model.scale.value_or(1 / std::sqrt(static_cast<double>(model.headDim)));
  model.kvHeads = 1;
  model.headDim = *model.latentDim + model.rotaryDim;
  model.valueDim = *model.latentDim;
  return model;
}

/// With what all the model's layers share.
GraphOptions withShared(GraphOptions options, ModelAttention model) {
  if (!options.serving.latent && options.serving.decode && model.latentDim) {
    note("the model has MLA: decoding from its latent cache (--no-latent keeps a head's own keys)");
    options.serving.latent = true;
  }
  if (options.serving.latent == true) model = absorbed(model);
  // Sizes that are equal in the model stay equal when a flag changes the first.
  if (!options.kvHeads && model.kvHeads != model.heads) options.kvHeads = model.kvHeads;
  if (!options.valueDim && model.valueDim != model.headDim) options.valueDim = model.valueDim;
  if (!options.heads) options.heads = model.heads;
  if (!options.headDim) options.headDim = model.headDim;
  if (!options.type) options.type = halfTypeNamed(model.dtype);
  if (!options.causal && !options.isCausal()) options.causal = model.causal;
  if (!options.scale) options.scale = model.scale;
  if (!options.softCap) options.softCap = model.softCap;
  if (!options.alibi) options.alibi = model.alibi;
  if (!options.sinks) options.sinks = model.sinks;
  return options;
}

GraphOptions withKind(GraphOptions options, const LayerKind& kind) {
  const bool causal = options.isCausal();
  if (!options.window) options.window = {kind.reach, causal ? std::nullopt : kind.reach};
  if (!options.chunk) options.chunk = kind.chunk;
  options.kind = kind.name;
  return options;
}

} // namespace

std::vector<GraphOptions> withModel(const GraphOptions& flags) {
  if (flags.layer && !flags.model) refuse("--layer chooses a layer of a model; add --model PATH");
  if (!flags.model) return {flags};
  const ModelAttention model = readModelConfig(*flags.model);
  const LayerKind* chosen = flags.layer ? &model.layers.find(*flags.layer) : nullptr;
  if (chosen != nullptr && !chosen->isKnown)
    refuse("--layer {} is a '{}' layer, which no standard graph describes; choose another, or "
           "write its graph",
           printable(*flags.layer), chosen->name);
  noteWhatIsLeftOpen(flags, model);

  const GraphOptions shared = withShared(flags, model);
  std::vector<GraphOptions> graphs;
  for (const LayerKind& kind : model.layers.kinds) {
    GraphOptions graph = withKind(shared, kind);
    const auto isSame = [&](const GraphOptions& other) {
      return other.window == graph.window && other.chunk == graph.chunk;
    };
    if (kind.isKnown && std::ranges::none_of(graphs, isSame)) graphs.push_back(std::move(graph));
  }
  if (graphs.empty()) return {shared};
  if (graphs.size() == 1) graphs[0].kind.reset();
  if (graphs.size() == 1) return graphs;
  if (chosen != nullptr) return {withKind(shared, *chosen)};

  std::vector<std::string_view> names;
  names.reserve(graphs.size());
  for (const GraphOptions& graph : graphs) names.emplace_back(*graph.kind);
  note(fmt::format("the model has {} kinds of layer, {}: taking each in turn (--layer chooses one)",
                   names.size(), fmt::join(names, " and ")));
  return graphs;
}

} // namespace attnc::cli
