#include "tools/attnc/flags/GraphSource.h"

#include "tools/attnc/flags/ServingOptions.h"
#include "tools/attnc/inputs/Files.h"
#include "tools/attnc/model/ModelOptions.h"
#include "tools/attnc/report/Messages.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace attnc::cli {
namespace {

constexpr std::int64_t kDefaultHeadDim = 128;
constexpr std::int64_t kDefaultLatentDim = 576, kDefaultLatentValueDim = 512; // DeepSeek's

void setVariants(StandardGraph& graph, const GraphOptions& options) {
  graph.windowLeft = options.window.value_or(Window()).left;
  graph.windowRight = options.window.value_or(Window()).right;
  graph.chunkSize = options.chunk;
  graph.rotary = options.rope.value_or(graph.rotarySize ? Rotary::Half : Rotary::None);
  if (options.softCap != 0) graph.softCap = options.softCap;
  graph.alibi = options.alibi == true;
  graph.sinks = options.sinks == true;
}

/// Beside --no-causal, --causal-align places the variants that read positions.
void setAlignment(StandardGraph& graph, const GraphOptions& options) {
  if (options.serving.topK) return; // the lists hold only visible keys
  const Causal alignment = options.alignment.value_or(
      graph.keyLayout == KeyLayout::Dense ? Causal::TopLeft : Causal::BottomRight);
  if (options.isCausal()) {
    graph.causal = alignment;
    return;
  }
  graph.alignsBottomRight = alignment == Causal::BottomRight;
  if (options.alignment && !graph.windowLeft && !graph.windowRight && !graph.chunkSize &&
      !graph.alibi && graph.rotary == Rotary::None)
    refuse("--causal-align places a mask that --no-causal removes; drop one of them");
}

} // namespace

GraphSource readGraph(const std::string& path) {
  GraphSource source{readText(path, kMaxGraphBytes, "a graph"), displayName(path)};
  if (source.text[source.text.find_first_not_of(" \t\n")] == '{')
    refuse("{} looks like JSON, not a graph; pass a model's config with --model", source.name);
  return source;
}

GraphSource buildStandardGraph(const GraphOptions& options, DefaultSizes defaults) {
  // With --kv-heads alone, the default is rounded up to a multiple of it.
  const std::int64_t step = options.kvHeads.value_or(1);
  const std::int64_t heads = options.heads.value_or((defaults.heads + step - 1) / step * step);
  const bool isLatent = options.serving.latent == true;
  const std::int64_t kvHeads = options.kvHeads.value_or(isLatent ? 1 : heads);
  if (heads % kvHeads != 0)
    refuse(
        "{} query heads can't share {} key and value heads; make --heads a multiple of --kv-heads",
        heads, kvHeads);

  StandardGraph graph = options.direct;
  if (options.kind) graph.name = *options.kind;
  graph.type = options.type.value_or(DType::BF16);
  graph.headSize = options.headDim.value_or(isLatent ? kDefaultLatentDim : kDefaultHeadDim);
  graph.valueSize = options.valueDim;
  if (isLatent && !options.valueDim)
    graph.valueSize = std::min(graph.headSize, kDefaultLatentValueDim);
  graph.groupSize = heads / kvHeads;
  setVariants(graph, options);
  setServing(graph, options.serving);
  setAlignment(graph, options);
  graph.scale = options.scale;
  graph.batchHint = options.batch.value_or(1);
  graph.headsHint = heads;
  const bool decodes = options.serving.decode;
  const std::int64_t queries = options.seq.value_or(decodes ? 1 : defaults.seq);
  graph.queryLengthHint = queries;
  graph.keyLengthHint = options.kvSeq.value_or(decodes ? std::max(queries, defaults.seq) : queries);
  if (options.serving.topK) {
    graph.batchHint = std::min(options.batch.value_or(1) * queries, kMaxSize);
    graph.queryLengthHint = 1;
    graph.keyLengthHint = options.serving.topK;
  }
  return {buildGraph(graph), "<flags>", options.kind, graph};
}

void refuseFlagsBesideFile(const GraphOptions& options, bool whenRunning) {
  std::vector<std::string_view> names;
  for (const auto& [name, kind] : options.given)
    if (!whenRunning || kind != GivenFlag::Kind::Argument) names.push_back(name);
  if (!names.empty())
    refuse(
        "{} can't be used with a graph file, which says that itself; edit {}, or leave it out to "
        "build the graph from flags",
        fmt::join(names, ", "), displayName(*options.file));
}

std::vector<GraphSource> sourcesOf(const GraphOptions& options) {
  if (options.file) {
    refuseFlagsBesideFile(options, /*whenRunning=*/false);
    return {readGraph(*options.file)};
  }
  std::vector<GraphSource> sources;
  for (const GraphOptions& graph : withModel(options, kSizesToCompile.seq))
    sources.push_back(buildStandardGraph(graph, kSizesToCompile));
  return sources;
}

} // namespace attnc::cli
