#include "tools/attnc/commands/BundleRequests.h"

#include "runtime/bundle/Bundle.h"
#include "runtime/bundle/RequestJson.h"
#include "tools/attnc/flags/GraphSource.h"
#include "tools/attnc/flags/ServingOptions.h"
#include "tools/attnc/inputs/Files.h"
#include "tools/attnc/report/Messages.h"

#include <llvm/ADT/StringExtras.h>

#include <set>

namespace attnc::cli {
namespace {

constexpr std::size_t kMaxListBytes = std::size_t{64} << 20;

std::vector<Wanted> storedIn(const std::string& path) {
  std::vector<Wanted> all;
  if (isBundle(path)) {
    const std::shared_ptr<const Bundle> bundle = Bundle::read(path);
    for (const Bundle::Kernel& kernel : bundle->kernels())
      all.push_back({kernel.request, path, /*isStored=*/true});
    return all;
  }
  const std::string text = readText(path, kMaxListBytes, "a recorded list or a bundle");
  int number = 0;
  for (const llvm::StringRef line : llvm::split(text, '\n')) {
    const std::string place = fmt::format("{}:{}", displayName(path), ++number);
    if (line.trim().empty()) continue;
    try {
      all.push_back({parseRequest(line), place, /*isStored=*/true});
    } catch (const Error& error) {
      refuse("can't use the request at {}: {}; fix or delete that line, or record the list again",
             place, error.what());
    }
  }
  return all;
}

/// A decoder is called in several ways: PyTorch's and FlashAttention's causal masks, and a cache
/// with a length for each request or one for all. Flags that choose one way leave out the others.
std::vector<StandardGraph> callsOf(const StandardGraph& graph, const GraphOptions& flags) {
  std::vector<StandardGraph> calls{graph};
  const auto add = [&](KeyLayout layout, KeyLengths lengths) {
    StandardGraph& call = calls.emplace_back(graph);
    call.causal = Causal::BottomRight;
    call.keyLayout = layout;
    call.keyLengths = lengths;
    if (layout != KeyLayout::Dense) call.dropout.reset();
  };
  if (!flags.model || graph.causal == Causal::None || flags.alignment ||
      std::ranges::count(flags.given, GivenFlag::Kind::Serving, &GivenFlag::kind) != 0)
    return calls;
  add(KeyLayout::Dense, KeyLengths::Each);
  add(KeyLayout::Cache, KeyLengths::Each);
  add(KeyLayout::Cache, KeyLengths::Same);
  if (graph.windowLeft && !flags.window) // Transformers drops a window that hides nothing
    for (StandardGraph call : std::vector(calls)) {
      call.windowLeft = call.windowRight = std::nullopt;
      calls.push_back(call);
    }
  return calls;
}

/// Lengths that no flag gives stand for all classes, and a batch or heads for a large number.
std::vector<KernelRequest> requestsOf(const GraphSource& source, const GraphOptions& flags) {
  if (!source.standard) return {source.request()};
  std::vector<KernelRequest> requests;
  for (StandardGraph graph : callsOf(*source.standard, flags)) {
    if (!flags.batch) graph.batchHint = graph.headsHint = std::nullopt;
    if (flags.seq || flags.kvSeq)
      requests.push_back({graph});
    else
      for (const StandardGraph& sized : atAllLengths(graph)) requests.push_back({sized});
  }
  return requests;
}

void addGraphs(std::vector<Wanted>& all, const BundleOptions& options) {
  for (const GraphSource& source : sourcesOf(options.graph))
    for (KernelRequest request : requestsOf(source, options.graph)) {
      request.schedule = scheduleText(options.compile);
      all.push_back({request, source.name});
      auto* graph = std::get_if<StandardGraph>(&request.graph);
      const bool decodesForModel = graph && graph->hasCache() && !source.standard->hasCache();
      if (!options.backward.isWanted() || decodesForModel) continue;
      if (graph != nullptr) graph->returnsLse = true; // the backward pass reads it
      all.push_back({request, source.name});
      request.gradients = gradientNames(options.backward);
      request.deterministic = options.backward.deterministic;
      request.schedule.clear(); // it describes the forward pass
      all.push_back({request, source.name});
    }
}

void addOtherLengths(std::vector<Wanted>& all) {
  std::set<std::string> keys;
  for (const Wanted& wanted : all) keys.insert(keyOf(wanted.request));
  std::set<std::string> asText;
  for (Wanted wanted : std::vector(all)) {
    if (std::holds_alternative<std::string>(wanted.request.graph))
      asText.insert(describe(wanted.request));
    if (wanted.request.standard() == nullptr) continue;
    for (const StandardGraph& graph : atAllLengths(*wanted.request.standard())) {
      wanted.request.graph = graph;
      if (!keys.contains(keyOf(wanted.request))) all.push_back(wanted);
    }
  }
  for (const std::string& name : asText)
    note(fmt::format("'{}' is given as IR, so it is bundled with its own hints alone", name));
}

} // namespace

std::vector<Wanted> wantedBy(const BundleOptions& options) {
  if (options.backward.deterministic && !options.backward.isWanted())
    refuse("--deterministic is for a backward pass; add --backward");
  std::vector<Wanted> all;
  for (const std::string& path : options.from)
    for (Wanted& wanted : storedIn(path)) all.push_back(std::move(wanted));
  if (all.empty() || options.graph.file || !options.graph.given.empty())
    addGraphs(all, options);
  else if (options.backward.isWanted() || !options.compile.schedule.empty())
    refuse("requests from --from have their own backward passes and schedules; drop those flags, "
           "or describe a graph for them");
  if (options.allLengths) addOtherLengths(all);

  std::set<std::string> lines;
  std::erase_if(all,
                [&](const Wanted& wanted) { return !lines.insert(lineOf(wanted.request)).second; });
  return all;
}

} // namespace attnc::cli
