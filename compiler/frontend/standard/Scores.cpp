// All that lies between the two matmuls.
#include "compiler/frontend/formula/Formula.h"
#include "compiler/frontend/standard/Parts.h"

#include <llvm/ADT/StringExtras.h>

namespace attnc::graph {
namespace {

/// The pass that gives the keys' weights has a row for each key.
bool isSwapped(const Tensor& scores) { return scores.columns == "M"; }

void rename(Tensor& scores, std::string_view name) {
  scores.name = fmt::format("%{}{}", name, isSwapped(scores) ? "ByKey" : "");
}

/// Each of these makes `scores` the result of the op that it opens.
Region openScoreMap(Text& out, Tensor& scores, std::string_view name) {
  const Tensor input = scores;
  rename(scores, name);
  openMap(out, scores, {{"%s", input}});
  return {out, isSwapped(scores) ? Region::Kind::SwappedMap : Region::Kind::Map};
}

Region openMask(Text& out, Tensor& scores, std::string_view name) {
  const std::string input = scores.name;
  rename(scores, name);
  out.line("  {} = attn.mask {} : {} {{", scores.name, input, scores.type());
  out.line("  ^bb0(%b: i32, %h: i32, {}):",
           isSwapped(scores) ? "%j: i32, %i: i32" : "%i: i32, %j: i32");
  return {out, Region::Kind::Indexed};
}

/// `b`, `h`, `i`, `j`, `M` or `N`.
std::string valueOf(const Text& out, Region& region, char letter) {
  if (letter == 'j' && out.graph.keyLayout == KeyLayout::Chosen) return writeChosenKey(out, region);
  if (letter == 'M') return region.queryCount();
  return letter == 'N' ? region.keyCount() : region.index(letter);
}

void closeWithFormula(Text& out, Region region, std::string_view text, formula::Role role) {
  const auto names = [&](char letter) { return valueOf(out, region, letter); };
  for (const std::string& op : formula::translate(text, role, names)) out.line("    {}", op);
  out.line("  }}");
}

void closeWithOps(Text& out, Region region, llvm::StringRef ops) {
  for (const char letter : std::string_view("bhij")) region.index(letter);
  region.queryCount();
  if (const std::string keys = region.keyCount(); keys != "%n")
    region.integer("%n", "addi", keys, region.constant(0));
  for (const llvm::StringRef op : llvm::split(ops.trim(), '\n'))
    out.line("    {}", op.trim().str());
  out.line("  }}");
}

void writeAlibi(Text& out, Tensor& scores) {
  Region region = openScoreMap(out, scores, "biased");
  const std::string head = region.index('h');
  out.line("    %slope = attn.lookup %slopes[{}{}] : {}",
           out.graph.slopesByRequest ? region.index('b') + ", " : "", head, out.slopeTable());
  const std::string query = region.index('i'), key = region.index('j');
  region.integer("%behind", "subi", region.ownKey(query), key);
  const bool mayBeAhead = out.graph.causal == Causal::None;
  if (mayBeAhead) out.line("    %apart = math.absi %behind : i32");
  out.line("    %distance = arith.sitofp {} : i32 to f32", mayBeAhead ? "%apart" : "%behind");
  out.line("    %penalty = arith.mulf %slope, %distance : f32");
  out.line("    %lowered = arith.subf %s, %penalty : f32");
  out.yield("%lowered");
}

/// %left or %right: the scalar, where -1 is no limit. As in FlashAttention-4, a side below that
/// counts the other way, unless both are.
void writeWindowSide(Text& out, std::string_view side) {
  out.line("  %{0}Open = arith.cmpi eq, %window_{0}, %open : i32", side);
  const bool hasBoth = out.graph.windowLeft && out.graph.windowRight;
  if (hasBoth) out.line("  %{0}Lifted = arith.ori %{0}Open, %bothBelow : i1", side);
  out.line("  %{0}Raised = arith.maxsi %window_{0}, %leastSide : i32", side);
  out.line("  %{0}Side = arith.minsi %{0}Raised, %unlimited : i32", side);
  out.line("  %{0} = arith.select %{0}{1}, %unlimited, %{0}Side : i32", side,
           hasBoth ? "Lifted" : "Open");
}

/// The conditions on where a key lies, as one mask.
void writePositionMask(Text& out, Tensor& scores) {
  const StandardGraph& graph = out.graph;
  if (graph.keyLayout == KeyLayout::Chosen) {
    Region region = openMask(out, scores, "masked");
    return out.yield(writeIsListed(out, region), "i1");
  }
  const bool boundsKeys = graph.keyLayout != KeyLayout::Dense;
  const bool boundsQueries = graph.packsQueries && isSwapped(scores);
  const bool isRelative =
      graph.causal != Causal::None || graph.windowLeft || graph.windowRight || graph.chunkSize;
  if (!boundsKeys && !boundsQueries && !isRelative) return;

  Region region = openMask(out, scores, "masked");
  const std::string own = isRelative ? region.ownKey("%i") : "";
  std::string all;
  const auto require = [&](std::string_view name, std::string_view test, std::string_view bound) {
    out.line("    {} = arith.cmpi {}, {} : i32", name, test, bound);
    if (!all.empty()) out.line("    {0}Too = arith.andi {1}, {0} : i1", name, all);
    all = fmt::format("{}{}", name, all.empty() ? "" : "Too");
  };
  if (boundsKeys) require("%used", "slt, %j", region.keyCount());
  if (boundsQueries) require("%asked", "slt, %i", region.queryCount());
  if (graph.causal != Causal::None) require("%visible", "sle, %j", own);
  if (graph.windowLeft)
    require("%recent", "sge, %j", region.integer("%first", "subi", own, "%left"));
  if (graph.windowRight)
    require("%near", "sle, %j", region.integer("%last", "addi", own, "%right"));
  if (graph.chunkSize) {
    out.line("    %size = arith.constant {} : i32", *graph.chunkSize);
    region.integer("%chunk", "floordivsi", own, "%size");
    region.integer("%start", "muli", "%chunk", "%size");
    region.integer("%end", "addi", "%start", "%size");
    require("%started", "sge, %j", "%start");
    require("%inside", "slt, %j", "%end");
  }
  out.yield(all, "i1");
}

/// In a map: this head's %sink.
void writeSink(Text& out, std::string_view name = "%sink") {
  out.line("    %h = attn.index 1");
  const bool mayBeInfinite = out.graph.isLikeFlashMla;
  out.line("    {}{} = attn.lookup %sinks[%h] : {}", name, mayBeInfinite ? "Given" : "",
           out.sinkTable());
  if (!mayBeInfinite) return;
  out.line("    %greatest = arith.constant 3.40282347E+38 : f32");
  out.line("    {0} = arith.minimumf {0}Given, %greatest : f32", name);
}

/// In a map that has %sink and %top: exp(%sink - %top), as %share.
void writeSinkShare(Text& out) {
  out.line("    %sinkGap = arith.subf %sink, %top : f32");
  out.line("    %share = math.exp %sinkGap : f32");
}

/// Takes its query's LSE, or a part of that, from each score. A query that sees nothing has no
/// weights to give.
void writeNormalized(Text& out, Tensor& scores, const Tensor& lse) {
  Region region = openScoreMap(out, scores, "less" + llvm::StringRef(lse.name).drop_front().str());
  const bool isPacked = out.graph.packsQueries;
  const std::string batch = isPacked ? region.constant(0) : region.index('b');
  const std::string head = region.index('h');
  std::string row = region.index('i');
  if (isPacked) row = region.integer("%token", "addi", region.queryStart(), row);
  out.line("    %total = attn.lookup {}[{}, {}, {}] : {}", lse.name, batch, head, row, lse.type());
  out.line("    %lowest = arith.constant -3.40282347E+38 : f32");
  out.line("    %finite = arith.maximumf %total, %lowest : f32");
  out.line("    %gap = arith.subf %s, %finite : f32");
  out.yield("%gap");
}

/// In the caller's layout. It is packed before any further work, or every request would get as many
/// rows as the whole batch has.
Tensor writeLogSum(Text& out, const Tensor& logits, const std::string& name, Rows rows) {
  const bool isPacked = out.packs(rows);
  Tensor sums = logits.with({.name = isPacked ? name + "ByRequest" : name});
  sums.columns.clear();
  out.line("  {} = attn.logsumexp {} : {}", sums.name, logits.name, logits.type());
  return isPacked ? writePacked(out, sums, name, rows) : sums;
}

/// Joins each head's sink to the LSE `ofKeys`. With `less`, both count from that.
Tensor writeWithSinks(Text& out, const Tensor& ofKeys, std::string name,
                      const std::optional<Tensor>& less = {}) {
  Tensor lse = ofKeys.with({.name = std::move(name)});
  std::vector<std::pair<std::string, Tensor>> inputs{{"%s", ofKeys}};
  if (less) inputs.emplace_back("%base", *less);
  openMap(out, lse, inputs);
  out.line("    %floor = arith.constant -3.40282347E+38 : f32"); // all may be minus infinity
  writeSink(out, less ? "%ownSink" : "%sink");
  if (less) {
    out.line("    %finite = arith.maxnumf %base, %floor : f32");
    out.line("    %sink = arith.subf %ownSink, %finite : f32");
  }
  out.line("    %larger = arith.maxnumf %s, %sink : f32");
  out.line("    %top = arith.maxnumf %larger, %floor : f32");
  writeSinkShare(out);
  out.line("    %gap = arith.subf %s, %top : f32");
  out.line("    %sum = math.exp %gap : f32");
  out.line("    %total = arith.addf %sum, %share : f32");
  out.line("    %log = math.log %total : f32");
  out.line("    %fused = arith.addf %top, %log : f32");
  out.yield("%fused");
  return lse;
}

/// What rounding took off each LSE, from one more pass. Near -1e9, that is the whole count of keys.
Tensor writeRestOfLse(Text& out, Tensor logits, const Tensor& lse) {
  writeNormalized(out, logits, lse);
  const Tensor rest =
      writeLogSum(out, logits, out.graph.sinks ? "%keysRest" : "%rest", Rows::Queries);
  return out.graph.sinks ? writeWithSinks(out, rest, "%rest", lse) : rest;
}

} // namespace

void writeScalars(Text& out) {
  const StandardGraph& graph = out.graph;
  if (out.sharesLengths()) {
    out.line("  %m = attn.dim \"M\"");
    out.line("  %n = attn.dim \"N\"");
  }
  if (graph.softCap) out.line("  %squeeze = arith.divf %scale, %softcap : f32");
  if (graph.windowLeft || graph.windowRight) {
    out.line("  %open = arith.constant -1 : i32");
    out.line("  %unlimited = arith.constant {} : i32", kMaxSize);
    out.line("  %leastSide = arith.constant {} : i32", -kMaxSize);
  }
  if (graph.windowLeft && graph.windowRight) {
    out.line("  %widerSide = arith.maxsi %window_left, %window_right : i32");
    out.line("  %bothBelow = arith.cmpi slt, %widerSide, %open : i32");
  }
  if (graph.windowLeft) writeWindowSide(out, "left");
  if (graph.windowRight) writeWindowSide(out, "right");
}

Tensor writeScores(Text& out, Tensor scores) {
  const StandardGraph& graph = out.graph;
  Region region = openScoreMap(out, scores, "scores");
  const std::string product = writeDescaled(out, region);
  out.line("    %scaled = arith.mulf {}, {} : f32", product, graph.softCap ? "%squeeze" : "%scale");
  if (graph.softCap) {
    out.line("    %bounded = math.tanh %scaled : f32");
    out.line("    %capped = arith.mulf %bounded, %softcap : f32");
  }
  out.yield(graph.softCap ? "%capped" : "%scaled");
  if (graph.alibi) writeAlibi(out, scores);
  if (graph.scoreFormula)
    closeWithFormula(out, openScoreMap(out, scores, "modified"), *graph.scoreFormula,
                     formula::Role::Score);
  if (graph.scoreRegion)
    closeWithOps(out, openScoreMap(out, scores, "adjusted"), *graph.scoreRegion);
  return scores;
}

Tensor writeMasks(Text& out, Tensor scores) {
  const StandardGraph& graph = out.graph;
  writePositionMask(out, scores);
  if (graph.maskFormula)
    closeWithFormula(out, openMask(out, scores, "kept"), *graph.maskFormula, formula::Role::Mask);
  if (graph.maskRegion) closeWithOps(out, openMask(out, scores, "allowed"), *graph.maskRegion);
  return scores;
}

Tensor writeWeights(Text& out, const Tensor& logits) {
  Tensor weights = logits.with({.name = "%weights"});
  if (!out.graph.sinks) {
    out.line("  %weights = attn.softmax {} : {}", logits.name, logits.type());
    return weights;
  }
  const Tensor largest = writeReduced(out, "max", logits, "%largest");
  const Tensor tops = largest.with({.name = "%tops"}), powers = logits.with({.name = "%powers"});
  openMap(out, tops, {{"%s", largest}});
  writeSink(out);
  out.line("    %top = arith.maxnumf %s, %sink : f32");
  out.yield("%top");
  openMap(out, powers, {{"%s", logits}, {"%top", tops}});
  out.line("    %gap = arith.subf %s, %top : f32");
  out.line("    %power = math.exp %gap : f32");
  out.yield("%power");
  const Tensor sums = writeReduced(out, "sum", powers, "%sums");
  openMap(out, weights, {{"%power", powers}, {"%sum", sums}, {"%top", tops}});
  writeSink(out);
  writeSinkShare(out);
  out.line("    %total = arith.addf %sum, %share : f32");
  out.line("    %weight = arith.divf %power, %total : f32");
  out.yield("%weight");
  return weights;
}

Tensor writeDropout(Text& out, Tensor weights) {
  if (!out.graph.dropout) return weights;
  Region region = openScoreMap(out, weights, "dropped");
  out.line("    %high = attn.lookup %seed[{}] : [2] i32", region.constant(0));
  out.line("    %low = attn.lookup %seed[{}] : [2] i32", region.constant(1));
  std::string number = region.define("%stream", "attn.random %high, %low");
  for (const char letter : std::string_view("bhij"))
    number = region.define(fmt::format("%{}Number", letter),
                           fmt::format("attn.random {}, {}", number, region.index(letter)));
  out.line("    %range = arith.constant 2147483520.0 : f32"); // the last f32 below 2^31
  out.line("    %bound = arith.mulf %dropout, %range : f32");
  out.line("    %least = arith.fptosi %bound : f32 to i32");
  out.line("    %stays = arith.cmpi sge, {}, %least : i32", number);
  out.line("    %none = arith.constant 0.0 : f32");
  out.line("    %whole = arith.constant 1.0 : f32");
  out.line("    %rest = arith.subf %whole, %dropout : f32");
  out.line("    %inverse = arith.divf %whole, %rest : f32");
  out.line("    %any = arith.cmpf ogt, %rest, %none : f32");
  out.line("    %gain = arith.select %any, %inverse, %none : f32");
  out.line("    %factor = arith.select %stays, %gain, %none : f32");
  out.line("    %weight = arith.mulf %s, %factor : f32");
  out.yield("%weight");
  return weights;
}

Tensor writeLse(Text& out, const Tensor& logits) {
  if (out.graph.isLikeFlashMla) {
    const Tensor ofKeys = writeLogSum(out, logits, "%keysLse", Rows::Queries);
    Tensor lse = ofKeys.with({.name = "%lse"});
    openMap(out, lse, {{"%s", ofKeys}});
    out.line("    %none = arith.constant 0xFF800000 : f32");
    out.line("    %isEmpty = arith.cmpf oeq, %s, %none : f32");
    out.line("    %mark = arith.negf %none : f32");
    out.line("    %marked = arith.select %isEmpty, %mark, %s : f32");
    out.yield("%marked");
    return lse;
  }
  Tensor ofKeys = writeLogSum(out, logits, out.graph.sinks ? "%keysLse" : "%lse", Rows::Queries);
  if (!out.graph.sinks) return ofKeys;
  return writeByRequest(out, ofKeys, "%lse", Rows::Queries,
                        [&](const Tensor& own, std::string name) {
                          return writeWithSinks(out, own, std::move(name));
                        });
}

Tensor writeKeyWeights(Text& out, const Tensor& pool, const Tensor& queries, const Tensor& logits,
                       const Tensor& lse) {
  std::vector<Tensor> parts{lse};
  if (out.graph.scoreFormula || out.graph.scoreRegion) { // which may hide a row by a finite score
    parts[0] = writeStored(out, lse, "%roundedLse", "f32");
    parts.push_back(writeRestOfLse(out, logits, parts[0]));
  }
  const Tensor products = writeProducts(out, writeSeenKeys(out, pool), queries, "%productsByKey");
  Tensor scores = writeScores(out, writeScaled(out, products, out.keys, out.keys.group));
  for (const Tensor& part : parts) writeNormalized(out, scores, part);
  const Tensor logs = writeLogSum(out, writeMasks(out, scores), "%logWeights", Rows::Keys);
  return writeByRequest(out, logs, "%key_weights", Rows::Keys,
                        [&](const Tensor& own, std::string name) {
                          Tensor weights = own.with({.name = std::move(name)});
                          openMap(out, weights, {{"%s", own}});
                          out.line("    %weight = math.exp %s : f32");
                          out.yield("%weight");
                          return weights;
                        });
}

} // namespace attnc::graph
