// Keys that a list chooses from a pool, by their slots in it.
#include "compiler/Refuse.h"
#include "compiler/frontend/standard/Parts.h"

namespace attnc::graph {
namespace {

std::string slotCount(const Text& out, Region& region) {
  if (!out.graph.pageSize) return region.define("%slotCount", "attn.dim \"N\"");
  const std::string pages = region.define("%poolSize", "attn.dim \"C\"");
  return region.integer("%slotCount", "muli", pages, region.constant(*out.graph.pageSize));
}

} // namespace

void checkChosen(const Text& out) {
  const StandardGraph& graph = out.graph;
  if (graph.keyLayout != KeyLayout::Chosen) {
    if (graph.isLikeFlashMla || graph.returnsMaxScores)
      refuse("an option is for chosen keys, but these have another layout");
    return;
  }
  const std::pair<std::string_view, bool> unsuited[] = {
      {"a causal mask, a window or chunks; leave hidden keys out of the lists",
       graph.causal != Causal::None || graph.windowLeft || graph.windowRight || graph.chunkSize},
      {"ALiBi or a rotary embedding, which need positions",
       graph.alibi || graph.rotary != Rotary::None},
      {"packed queries; give each query a batch", graph.packsQueries},
      {"e4m3 queries", graph.queryFormat.codes != CacheFormat::Codes::Plain},
      {"a front end's regions; write the graph", graph.scoreRegion || graph.maskRegion},
      {"the keys' weights", graph.returnsKeyWeights},
      {"values with other heads than theirs", out.keys.group != out.values.group}};
  for (const auto& [what, isSet] : unsuited)
    if (isSet) refuse("chosen keys don't go with {}", what);
}

std::string writeChosenKey(const Text& out, Region& region) {
  std::string head = region.index('h');
  if (out.keys.group != 1)
    head = region.integer("%listHead", "floordivsi", head, region.constant(out.keys.group));
  const std::string batch = region.index('b'), place = region.index('j');
  return region.define("%chosen", fmt::format("attn.lookup %indices[{}, {}, {}] : {}", batch, head,
                                              place, out.lists()));
}

Tensor writeChosenRows(Text& out, const Tensor& pool, std::string name) {
  Tensor rows = pool.with({.name = std::move(name), .batch = "B", .rows = out.capacity()});
  out.line("  {} = attn.gather {} chosen : {} -> {} {{", rows.name, pool.name, pool.type(),
           rows.type());
  out.line("  ^bb0(%b: i32, %h: i32, %j: i32):");
  Region region(out, Region::Kind::Indexed);
  std::string page = region.constant(0);
  std::string row = region.define("%slot", "attn.lookup %indices[%b, %h, %j] : " + out.lists());
  if (const auto size = out.graph.pageSize) {
    page = region.integer("%page", "floordivsi", row, region.constant(*size));
    row = region.define("%inPage",
                        fmt::format("attn.remainder {}, {} : i32", row, region.constant(*size)));
  }
  out.line("    attn.place {}, %h, {}", page, row);
  out.line("  }}");
  return rows;
}

Tensor writeListChecks(Text& out, const Tensor& products) {
  if (out.graph.keyLayout != KeyLayout::Chosen || out.graph.isLikeFlashMla) return products;
  Tensor checked = products.with({.name = "%listed"});
  openMap(out, checked, {{"%s", products}});
  Region region(out, Region::Kind::Map);
  const std::string key = writeChosenKey(out, region);
  std::string fault = region.compare("%beyond", "sge", key, slotCount(out, region));
  if (out.graph.hasUsedKeys) {
    const std::string used = region.given("%keysUsed", "keys_used");
    const std::string overruns = region.compare("%overruns", "ugt", used, region.capacity());
    fault = region.define("%fault", fmt::format("arith.ori {}, {} : i1", fault, overruns));
  }
  out.line("    %loud = attn.nan_if {}, %s", fault);
  out.yield("%loud");
  return checked;
}

std::string writeIsListed(Text& out, Region& region) {
  const std::string key = writeChosenKey(out, region);
  std::string holds = region.compare("%isKey", "sge", key, region.constant(0));
  if (out.graph.isLikeFlashMla)
    holds = region.both("%isSlot", holds,
                        region.compare("%inPool", "slt", key, slotCount(out, region)));
  if (!out.graph.hasUsedKeys) return holds;
  return region.both("%isListed", holds,
                     region.compare("%used", "slt", region.index('j'), region.keyCount()));
}

} // namespace attnc::graph
