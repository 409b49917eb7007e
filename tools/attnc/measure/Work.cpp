#include "tools/attnc/measure/Work.h"

#include "compiler/cost/CostModel.h"
#include "tools/attnc/commands/Explain.h"
#include "tools/attnc/measure/Statistics.h"
#include "tools/attnc/report/Messages.h"

#include <fmt/ranges.h>
#include <llvm/ADT/StringRef.h>
#include <llvm/Support/MathExtras.h>
#include <llvm/Support/Regex.h>

#include <algorithm>
#include <cmath>

namespace attnc::cli {
namespace {

using std::int64_t;

struct Request {
  int64_t queries = 0, keys = 0;
};

std::vector<Request> requestsOf(const StandardGraph& graph,
                                const std::vector<HostTensor>& tensors) {
  const Shape& q = tensors[0].shape;
  std::vector<Request> requests;
  if (graph.packsQueries)
    for (const auto& [start, end] : spansOf(tensors, "query")) requests.push_back({end - start});
  else
    requests.assign(q[0], {q[2]});
  for (Request& request : requests) request.keys = tensors[1].shape[2];
  if (graph.keyLayout == KeyLayout::Chosen) {
    const std::vector<std::int32_t> lists = integersOf(tensors, "indices");
    const int64_t heads = tensors[1].shape[1],
                  each = std::ssize(lists) / std::max<int64_t>(q[0], 1);
    for (auto first = lists.begin(); Request& request : requests) {
      request.keys = std::count_if(first, first + each, [](int slot) { return slot >= 0; }) /
                     std::max<int64_t>(heads, 1);
      first += each;
    }
  }
  if (graph.keyLayout == KeyLayout::Packed)
    for (std::size_t index = 0; const auto& [start, end] : spansOf(tensors, "key"))
      requests[index++].keys = end - start;
  if (!graph.hasCache()) return requests;
  const auto added = std::ranges::find(tensors, "k_new", &HostTensor::name);
  for (std::size_t index = 0; const int64_t held : integersOf(tensors, "key_lengths")) {
    Request& request = requests[index++];
    request.keys = held;
    if (graph.appends) request.keys += graph.packsQueries ? request.queries : added->shape[2];
  }
  return requests;
}

/// The problem's standard graph, with the window that its scalars give.
StandardGraph asCalled(const Problem& problem) {
  StandardGraph graph = *problem.source().standard;
  for (std::size_t index = 0; const Signature::Scalar& scalar : problem.signature().scalars) {
    const double value = problem.scalars()[index++];
    if (!scalar.name.starts_with("window_")) continue;
    (scalar.name == "window_left" ? graph.windowLeft : graph.windowRight) =
        value == -1 ? Size() : static_cast<int64_t>(value);
  }
  if (graph.windowLeft.value_or(0) < -1 && graph.windowRight.value_or(0) < -1)
    graph.windowLeft = graph.windowRight = std::nullopt;
  return graph;
}

/// From the first key that `row` sees, to one past the last. Neither falls as the row rises.
std::pair<int64_t, int64_t> keysSeen(const StandardGraph& graph, Request request, int64_t row) {
  const int64_t own = row + (graph.isBottomRight() ? request.keys - request.queries : 0);
  int64_t begin = 0, end = request.keys;
  if (graph.causal != Causal::None) end = std::min(end, own + 1);
  if (graph.windowLeft) begin = std::max(begin, own - *graph.windowLeft);
  if (graph.windowRight) end = std::min(end, own + *graph.windowRight + 1);
  if (const Size chunk = graph.chunkSize) {
    const int64_t first = llvm::divideFloorSigned(own, *chunk) * *chunk;
    begin = std::max(begin, first);
    end = std::min(end, first + *chunk);
  }
  begin = std::min(begin, request.keys);
  return {begin, std::max(begin, end)};
}

/// The summed depths of the products that each pair of a query and a key needs.
double depthOf(const StandardGraph& graph, const std::vector<std::string>& gradients) {
  const double key = graph.headSize, value = graph.valueSize.value_or(graph.headSize);
  if (gradients.empty()) return key + value;
  const auto wants = [&](const char* name) { return std::ranges::count(gradients, name); };
  const bool needsScores = wants("v") < std::ssize(gradients);
  return key * (1 + wants("q") + wants("k")) + value * (wants("v") + (needsScores ? 1 : 0));
}

/// Each tensor once, and of those with a row for each key, only the `keys` that are seen.
double usefulBytes(const std::vector<HostTensor>& tensors, double keys) {
  double bytes = 0;
  for (const HostTensor& tensor : tensors) {
    const std::string& name = tensor.name;
    if (name == "cos" || name == "sin" || tensor.bytes.empty()) continue;
    const bool isByKey = tensor.shape.size() == 4 &&
                         (name == "k" || name == "v" || name == "k_scales" || name == "v_scales");
    bytes += tensor.bytes.size() *
             (isByKey ? std::min(1.0, keys / (tensor.shape[0] * tensor.shape[2])) : 1);
  }
  return bytes;
}

int packedHeads(const AttentionFacts& facts) {
  return facts.schedule.packedHeads != 0 ? facts.problem.group : 1;
}

/// `count` tiles that each pass over `keys`, in as many KV splits as the schedule allows.
WorkItems itemsOf(double keys, double count, const Schedule& schedule) {
  const double blocks = std::ceil(keys / schedule.blockN);
  const int finest = std::clamp<int>(blocks / schedule.splitBlocks, 1, schedule.splits);
  return {blocks / finest, count * finest};
}

Work countRequests(const Problem& problem, const Call& call, const AttentionFacts& main,
                   int processors) {
  const StandardGraph graph = asCalled(problem);
  const double heads = call.tensors[0].shape[1];
  const int64_t tileRows = main.tiles.tileRows;
  Work work{.isExact = true,
            .counted = "Counted are the pairs of a query and a key that the mask and each "
                       "request's length leave visible, and each tensor once, but only the keys "
                       "and values that some query sees."};
  double pairs = 0, keys = 0;
  std::vector<WorkItems> tiles;
  for (const Request request : requestsOf(graph, call.tensors)) {
    const auto spanned = [&](int64_t first, int64_t end) -> double {
      return keysSeen(graph, request, end - 1).second - keysSeen(graph, request, first).first;
    };
    work.tokens += request.queries;
    if (request.queries > 0) keys += spanned(0, request.queries);
    for (int64_t row = 0; row < request.queries; ++row) pairs += spanned(row, row + 1);
    for (int64_t row = 0; row < request.queries; row += tileRows)
      tiles.push_back(itemsOf(spanned(row, std::min(row + tileRows, request.queries)),
                              heads / packedHeads(main), main.schedule));
  }
  work.flops = 2 * depthOf(graph, call.request.gradients) * heads * pairs;
  work.bytes = usefulBytes(call.tensors, keys);
  work.busy = busyShare(std::move(tiles), processors);
  return work;
}

const AttentionFacts& heaviest(const Explanation& explanation) {
  return *std::ranges::max_element(explanation.attentions, {}, &AttentionFacts::flops);
}

Work countTiles(const Problem& problem, const Explanation& explanation, int processors) {
  const AttentionFacts& main = heaviest(explanation);
  Work work{.bytes = bytesOf(explanation.fused),
            .counted = "Counted are the whole tiles that the kernels visit, going by the first "
                       "head and the scalars' "
                       "defaults, and each tensor once for each kernel."};
  if (main.tiles.fillsRequests)
    work.counted += " Every request is taken to be as long as it can be.";
  if (!main.tiles.dependsOn.empty())
    work.counted += fmt::format(" Tiles that only {} can hide count as visited.",
                                fmt::join(main.tiles.dependsOn, " or "));
  for (const AttentionFacts& facts : explanation.attentions) work.flops += facts.flops;
  const Shape& first = problem.shapes()[0];
  work.tokens = first.size() == 4 ? first[0] * first[2] : main.rows;
  const double keys = main.tiles.visitedShare() * main.columns;
  const double heads = first.size() == 4 ? first[0] * first[1] : main.problem.heads;
  const double tiles = heads / packedHeads(main) * std::ceil(1.0 * main.rows / main.tiles.tileRows);
  work.busy = busyShare({itemsOf(keys, tiles, main.schedule)}, processors);
  return work;
}

/// A block of keys is written once, and read by each band. So are the queries, for each block.
double sharedBytesPerFlop(const AttentionFacts& facts) {
  const Schedule& schedule = facts.schedule;
  return 1.0 / schedule.blockM + 1.0 / schedule.bandRows +
         (schedule.queryInRegisters != 0 ? 0 : 0.5 / schedule.blockN);
}

} // namespace

std::string atOwnSizes(const GraphSource& source, const Problem& problem) {
  std::vector<std::string> hints;
  for (const Signature::Symbol& symbol : problem.signature().symbols)
    hints.push_back(
        fmt::format("{} = {}", symbol.name, std::max<int64_t>(problem.symbols()[hints.size()], 1)));
  if (hints.empty()) return source.text;
  return llvm::Regex(R"((-> \([^)]*\))( hints \{[^}]*\})?)")
      .sub(fmt::format("\\1 hints {{{}}}", fmt::join(hints, ", ")),
           Program::parse(source.text, source.name).print());
}

Work countWork(const Problem& problem, const Call& call, const Gpu& gpu,
               const std::string& schedule, int processors) {
  const GraphSource& source = call.source;
  const Explanation compiled = explain(source.text, source.name, gpu, schedule);
  if (compiled.attentions.empty())
    refuse("{} has no attention whose work can be counted; give a graph with one, or a dump from "
           "before tile-attention",
           source.name);
  const AttentionFacts& main = heaviest(compiled);
  const auto byTiles = [&] {
    return countTiles(problem, explain(atOwnSizes(source, problem), source.name, gpu, schedule),
                      processors);
  };
  const std::optional<StandardGraph>& graph = problem.source().standard;
  Work work = graph ? countRequests(problem, call, main, processors) : byTiles();
  if (graph && graph->maskFormula) {
    const Work tiles = byTiles();
    work.flops = std::min(work.flops, tiles.flops);
    work.bytes = std::min(work.bytes, tiles.bytes);
    work.isExact = false;
    work.counted += " The formula of --mask hides only whole tiles from this count, going by the "
                    "first head and the scalars' defaults.";
  }
  work.schedule = toString(main.schedule);
  work.peakTeraflops = peakTeraflops(main.problem, gpu);
  work.sharedBytes = work.flops * sharedBytesPerFlop(main);
  work.hasCache = RequestSymbols(problem.signature()).hasCache;
  return work;
}

} // namespace attnc::cli
