#include "runtime/bundle/Request.h"

#include "compiler/Compiler.h"
#include "compiler/Refuse.h"
#include "runtime/OptionTable.h"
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

/// The device schedules a paged cache's work, so the hints only choose the height of a tile. With
/// four of those, a layer compiles four kernels for all its batches, whatever its table's width.
void coarsenHints(StandardGraph& graph) {
  constexpr std::int64_t kLikelyKeys = 4096;
  if (graph.keyLengthHint > 0) graph.keyLengthHint = kLikelyKeys;
  if (graph.queryLengthHint < 1 || graph.groupSize < 1) return;
  const std::int64_t queries = *graph.queryLengthHint;
  for (const std::int64_t rows : {16, 32, graph.packsQueries ? 64 : 0})
    if (queries <= rows / graph.groupSize) {
      graph.queryLengthHint = rows / graph.groupSize;
      return;
    }
  graph.queryLengthHint =
      lengthClass(graph.packsQueries ? 1024 : std::max<std::int64_t>(queries, 1024));
}

double scaleOf(const StandardGraph& graph) {
  return graph.scale.value_or(1 / std::sqrt(static_cast<double>(graph.headSize)));
}

template <typename Value> bool isSet(const Value& value) { return value != Value{}; }
bool isSet(const CacheFormat& format) { return isSet(format.codes); }

template <typename Value> std::string_view wordOf(const OptionTraits& traits, const Value& value) {
  return isSet(value) ? traits.word : "";
}
std::string_view wordOf(const OptionTraits&, KeyLayout layout) {
  return std::array{"", "cache", "paged", "varlen", "chosen"}.at(static_cast<std::size_t>(layout));
}

/// Calls `visit` with the name and the value of each scalar's default that the graph has.
void forEachScalar(StandardGraph& graph, const auto& visit) {
  forEachOption([&](const auto& option) {
    auto& value = graph.*option.field;
    if constexpr (requires { *value * 1.0; })
      if (option.traits.isScalar && value) visit(option.name, *value);
  });
}

bool readsPositions(const StandardGraph& graph) {
  bool reads = false;
  forEachOption([&](const auto& option) {
    reads |= option.traits.readsPositions && isSet(graph.*option.field);
  });
  return reads;
}

/// One spelling for all the options that give the same kernel.
void canonicalize(StandardGraph& graph) {
  const bool isScalePositive = scaleOf(graph) >= std::numeric_limits<float>::min();
  forEachScalar(graph, [](std::string_view, auto& value) { value = 1; });
  graph.scale = isScalePositive ? 1 : 0;
  if (graph.valueSize == graph.headSize) graph.valueSize.reset();
  if (graph.rotarySize == graph.headSize) graph.rotarySize.reset();
  if (graph.valueGroupSize == graph.groupSize) graph.valueGroupSize.reset();
  if (graph.causal != Causal::None || !readsPositions(graph)) graph.alignsBottomRight = false;
  graph.queryLengthHint = queryClass(graph);
  graph.keyLengthHint = keyClass(graph);
  const bool hasFewLists =
      graph.keyLayout == KeyLayout::Chosen && graph.batchHint.value_or(kManyLists) < kManyLists;
  graph.batchHint = hasFewLists ? std::optional(kFewLists) : std::nullopt;
  graph.headsHint = std::nullopt;
}

/// As `attnc bundle` reads a file that an application may pass on unchanged.
void canonicalize(std::string& text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  for (std::size_t at = 0; (at = text.find("\r\n", at)) != std::string::npos;) text.erase(at, 1);
}

void canonicalize(MergeGraph&) {}

void canonicalize(WriteGraph& graph) {
  if (graph.valueSize == graph.headSize) graph.valueSize.reset();
}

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
  if (graph.groupSize != 1) name += fmt::format("_g{}", graph.groupSize);
  forEachOption([&](const auto& option) {
    const std::string word = fmt::format("_{}", wordOf(option.traits, graph.*option.field));
    if (word != "_" && !name.ends_with(word)) name += word;
  });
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
  } else if (const auto* write = std::get_if<WriteGraph>(&request.graph)) {
    text = fmt::format("write_{}_d{} to {}", nameOf(write->type), write->headSize,
                       choicesOf(write->keyFormat.codes)
                           .names.at(static_cast<std::size_t>(write->keyFormat.codes)));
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
    if (graph.keyLayout == KeyLayout::Paged) coarsenHints(graph);
    text = buildGraph(graph);
  } else if (const auto* merge = std::get_if<MergeGraph>(&request.graph)) {
    text = buildMerge(*merge);
  } else if (const auto* write = std::get_if<WriteGraph>(&request.graph)) {
    text = buildWrite(*write);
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
  if (request.standard() == nullptr) return;
  StandardGraph graph = *request.standard();
  graph.scale = scaleOf(graph);
  forEachScalar(graph, [&](std::string_view name, double value) {
    for (Signature::Scalar& scalar : signature.scalars)
      if (scalar.name == name) scalar.defaultValue = value;
  });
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
