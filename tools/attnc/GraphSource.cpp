#include "tools/attnc/GraphSource.h"

#include "tools/attnc/Files.h"
#include "tools/attnc/Messages.h"
#include "tools/attnc/ModelConfig.h"

#include <fmt/ranges.h>

namespace attnc::cli {
namespace {

constexpr std::int64_t kDefaultHeadDim = 128;

void noteWhatIsLeftOpen(const GraphOptions& flags, const ModelAttention& model) {
  if (const auto features = featuresBeyondStandardGraph(model); !features.empty())
    note(fmt::format("the graph leaves out what this model adds to plain attention: {}. To add it, "
                     "edit the output of `attnc graph`",
                     fmt::join(features, "; ")));
  if (!flags.type && !model.dtype.empty() && !halfTypeNamed(model.dtype))
    note(fmt::format("the model is {}, and kernels take bf16 or f16: using bf16 (--dtype chooses)",
                     printable(model.dtype)));
  if (flags.causal || flags.alignment) return;
  if (model.encoderDecoder)
    note("the model has an encoder and a decoder: using the encoder's attention (--causal adds a "
         "decoder's mask)");
  if (!model.causal)
    note("the config doesn't tell whether the model is a decoder: using no mask (--causal adds "
         "one)");
}

} // namespace

GraphSource readGraph(const std::string& path) {
  GraphSource source{readText(path, kMaxGraphBytes, "a graph"), displayName(path)};
  if (source.text[source.text.find_first_not_of(" \t\n")] == '{')
    refuse("{} looks like JSON, not a graph; pass a model's config with --model", source.name);
  return source;
}

GraphOptions withModel(GraphOptions options) {
  if (!options.model) return options;
  const ModelAttention model = readModelConfig(*options.model);
  noteWhatIsLeftOpen(options, model);
  // Sizes that are equal in the model stay equal when a flag changes the first.
  if (!options.kvHeads && model.kvHeads != model.heads) options.kvHeads = model.kvHeads;
  if (!options.valueDim && model.valueDim != model.headDim) options.valueDim = model.valueDim;
  if (!options.heads) options.heads = model.heads;
  if (!options.headDim) options.headDim = model.headDim;
  if (!options.type) options.type = halfTypeNamed(model.dtype);
  if (!options.causal && !options.alignment) options.causal = model.causal;
  if (!options.scale) options.scale = model.scale;
  return options;
}

GraphSource buildStandardGraph(const GraphOptions& options, DefaultSizes defaults) {
  // With --kv-heads alone, the default is rounded up to a multiple of it.
  const std::int64_t step = options.kvHeads.value_or(1);
  const std::int64_t heads = options.heads.value_or((defaults.heads + step - 1) / step * step);
  const std::int64_t kvHeads = options.kvHeads.value_or(heads);
  if (heads % kvHeads != 0)
    refuse(
        "{} query heads can't share {} key and value heads; make --heads a multiple of --kv-heads",
        heads, kvHeads);
  if (options.alignment && options.causal == false)
    refuse("--causal-align places a mask that --no-causal removes; drop one of them");

  StandardGraph graph;
  graph.type = options.type.value_or(DType::BF16);
  graph.headSize = options.headDim.value_or(kDefaultHeadDim);
  graph.valueSize = options.valueDim;
  graph.groupSize = heads / kvHeads;
  graph.causal =
      options.alignment.value_or(options.causal == true ? Causal::TopLeft : Causal::None);
  graph.scale = options.scale;
  graph.returnsLse = options.lse;
  graph.batchHint = options.batch.value_or(1);
  graph.headsHint = heads;
  graph.queryLengthHint = options.seq.value_or(defaults.seq);
  graph.keyLengthHint = options.kvSeq ? options.kvSeq : graph.queryLengthHint;
  return {buildGraph(graph), "<flags>"};
}

void refuseFlagsBesideFile(const GraphOptions& options, bool whenRunning) {
  std::vector<std::string_view> flags;
  const auto add = [&](std::string_view flag, const auto& given) {
    if (given) flags.push_back(flag);
  };
  add("--model", options.model);
  add("--head-dim", options.headDim);
  add("--v-dim", options.valueDim);
  add("--dtype", options.type);
  add(options.causal == true ? "--causal" : "--no-causal", options.causal);
  add("--causal-align", options.alignment);
  add("--lse", options.lse);
  if (!whenRunning) {
    add("--batch", options.batch);
    add("--heads", options.heads);
    add("--kv-heads", options.kvHeads);
    add("--seq", options.seq);
    add("--kv-seq", options.kvSeq);
    add("--scale", options.scale);
  }
  if (!flags.empty())
    refuse(
        "{} can't be used with a graph file, which says that itself; edit {}, or leave it out to "
        "build the graph from flags",
        fmt::join(flags, ", "), displayName(*options.file));
}

} // namespace attnc::cli
