#include "runtime/bundle/Request.h"

#include "compiler/Compiler.h"
#include "compiler/Refuse.h"
#include "runtime/bundle/RequestJson.h"
#include "runtime/cache/DiskCache.h"

#include <fmt/ranges.h>

#include <cmath>
#include <limits>
#include <set>

namespace attnc {
namespace {

std::int64_t queryClass(const StandardGraph& graph) {
  const std::int64_t hint = graph.queryLengthHint.value_or(kMaxSize);
  return graph.keyLayout == KeyLayout::Dense ? lengthClass(hint) : queryLengthClass(hint);
}

std::int64_t keyClass(const StandardGraph& graph) {
  return lengthClass(graph.keyLengthHint.value_or(kMaxSize));
}

double scaleOf(const StandardGraph& graph) {
  return graph.scale.value_or(1 / std::sqrt(static_cast<double>(graph.headSize)));
}

bool readsPositions(const StandardGraph& graph) {
  return graph.windowLeft || graph.windowRight || graph.chunkSize || graph.alibi ||
         graph.rotary != Rotary::None || graph.scoreFormula || graph.maskFormula ||
         graph.scoreRegion || graph.maskRegion;
}

/// One spelling for all the options that give the same kernel.
void canonicalize(StandardGraph& graph) {
  graph.scale = scaleOf(graph) >= std::numeric_limits<float>::min() ? 1 : 0;
  for (auto* side : {&graph.windowLeft, &graph.windowRight})
    if (*side) *side = 0;
  for (auto* number : {&graph.softCap, &graph.dropout})
    if (*number) *number = 1;
  if (graph.valueSize == graph.headSize) graph.valueSize.reset();
  if (graph.rotarySize == graph.headSize) graph.rotarySize.reset();
  if (graph.valueGroupSize == graph.groupSize) graph.valueGroupSize.reset();
  if (graph.causal != Causal::None || !readsPositions(graph)) graph.alignsBottomRight = false;
  graph.queryLengthHint = queryClass(graph);
  graph.keyLengthHint = keyClass(graph);
  graph.batchHint = graph.headsHint = std::nullopt;
}

/// As `attnc bundle` reads a file that an application may pass on unchanged.
void canonicalize(std::string& text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  for (std::size_t at = 0; (at = text.find("\r\n", at)) != std::string::npos;) text.erase(at, 1);
}

void canonicalize(MergeGraph&) {}

std::string nameIn(std::string_view text) {
  constexpr std::string_view kOpening = "attn.graph @";
  const std::size_t start = text.find(kOpening);
  if (start == std::string_view::npos) return "graph";
  text.remove_prefix(start + kOpening.size());
  return printable(text.substr(0, text.find('(')));
}

} // namespace

std::string nameOf(const StandardGraph& graph) {
  std::string name = fmt::format("{}_d{}", nameOf(graph.type), graph.headSize);
  const auto add = [&](const auto& isPresent, std::string_view word) {
    if (isPresent) name += fmt::format("_{}", word);
  };
  add(graph.groupSize != 1, fmt::format("g{}", graph.groupSize));
  add(graph.causal != Causal::None, "causal");
  add(graph.windowLeft || graph.windowRight, "window");
  add(graph.chunkSize, "chunked");
  add(graph.rotary != Rotary::None, "rope");
  add(graph.softCap, "softcap");
  add(graph.alibi, "alibi");
  add(graph.scoreFormula || graph.scoreRegion, "scored");
  add(graph.maskFormula || graph.maskRegion, "masked");
  add(graph.sinks, "sinks");
  add(graph.dropout, "dropout");
  add(graph.keyLayout == KeyLayout::Cache, "cache");
  add(graph.keyLayout == KeyLayout::Paged, "paged");
  add(graph.keyLayout == KeyLayout::Packed || graph.packsQueries, "varlen");
  add(graph.keyFormat.codes != CacheFormat::Codes::Plain, "quantized");
  add(graph.queryFormat.codes != CacheFormat::Codes::Plain, "fp8");
  add(graph.hasInt8Products, "int8");
  add(graph.appends, "append");
  add(graph.isLatent, "latent");
  add(graph.returnsLse, "lse");
  return name;
}

std::string describe(const KernelRequest& request) {
  std::string text;
  if (const StandardGraph* graph = request.standard()) {
    text = fmt::format("{} {}x{}", nameOf(*graph), queryClass(*graph), keyClass(*graph));
    if (graph->causal == Causal::BottomRight) text += " bottom-right";
    if (graph->keyLengths == KeyLengths::Same) text += " one-length";
  } else if (const auto* merge = std::get_if<MergeGraph>(&request.graph)) {
    text = fmt::format("merge_{}_d{} of {}", nameOf(merge->type), merge->valueSize, merge->parts);
  } else {
    text = nameIn(std::get<std::string>(request.graph));
  }
  if (!request.gradients.empty())
    text += fmt::format(" {}backward for {}", request.deterministic ? "deterministic " : "",
                        fmt::join(request.gradients, ","));
  if (!request.schedule.empty()) text += " with " + request.schedule;
  return printable(text, 300);
}

std::string textOf(const KernelRequest& request, std::string_view fileName) {
  std::string text;
  if (request.standard() != nullptr) {
    StandardGraph graph = *request.standard();
    graph.name = nameOf(graph);
    text = buildGraph(graph);
  } else if (const auto* merge = std::get_if<MergeGraph>(&request.graph)) {
    text = buildMerge(*merge);
  } else {
    text = std::get<std::string>(request.graph);
  }
  if (request.gradients.empty()) return text;
  Program program = Program::parse(text, fileName);
  program.differentiate(request.gradients, request.deterministic);
  return program.print();
}

std::string keyOf(const KernelRequest& request) {
  KernelRequest canonical = request;
  std::visit([](auto& graph) { canonicalize(graph); }, canonical.graph);
  return DiskCache::keyOf({lineOf(canonical)});
}

double hintDistance(const KernelRequest& a, const KernelRequest& b) {
  if (a.standard() == nullptr || b.standard() == nullptr) return 0;
  double distance = 0;
  for (const auto hint : {&StandardGraph::batchHint, &StandardGraph::headsHint,
                          &StandardGraph::queryLengthHint, &StandardGraph::keyLengthHint})
    distance += std::abs(std::log2((a.standard()->*hint).value_or(kMaxSize)) -
                         std::log2((b.standard()->*hint).value_or(kMaxSize)));
  return distance;
}

void setDefaults(Signature& signature, const KernelRequest& request) {
  const StandardGraph* graph = request.standard();
  if (graph == nullptr) return;
  const auto set = [&](std::string_view name, std::optional<double> value) {
    for (Signature::Scalar& scalar : signature.scalars)
      if (value && scalar.name == name) scalar.defaultValue = value;
  };
  set("scale", scaleOf(*graph));
  set("window_left", graph->windowLeft);
  set("window_right", graph->windowRight);
  set("softcap", graph->softCap);
  set("dropout", graph->dropout);
}

std::vector<StandardGraph> atAllLengths(StandardGraph graph) {
  std::set<std::pair<std::int64_t, std::int64_t>> classes;
  for (std::int64_t queries = 1; queries <= kMaxSize; queries *= 2)
    for (std::int64_t keys = 1; keys <= kMaxSize; keys *= 2) {
      graph.queryLengthHint = queries;
      graph.keyLengthHint = keys;
      classes.emplace(queryClass(graph), keyClass(graph));
    }
  std::vector<StandardGraph> graphs;
  for (const auto& [queries, keys] : classes) {
    graph.queryLengthHint = queries;
    graph.keyLengthHint = keys;
    graphs.push_back(graph);
  }
  return graphs;
}

} // namespace attnc
