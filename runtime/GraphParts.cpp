#include "runtime/GraphParts.h"

#include "runtime/formula/Formula.h"

namespace attnc {
namespace {

bool isShifted(const StandardGraph& graph) {
  return graph.alignsBottomRight || graph.causal == Causal::BottomRight;
}

/// In a region that has %i: the key at which that query stands.
std::string_view writeOwnKey(GraphText& out) {
  if (!isShifted(out.graph)) return "%i";
  out.line("    %shift = arith.subi %n, %m : i32");
  out.line("    %own = arith.addi %i, %shift : i32");
  return "%own";
}

void openMap(GraphText& out, std::string_view result, std::string_view scores) {
  out.line("  {} = attn.map {} : {} -> f32 {{", result, scores, out.scores());
  out.line("  ^bb0(%s: f32):");
}

void openMask(GraphText& out, std::string_view result, std::string_view scores) {
  out.line("  {} = attn.mask {} : {} {{", result, scores, out.scores());
  out.line("  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):");
}

void close(GraphText& out, std::string_view value, std::string_view type = "f32") {
  out.line("    attn.yield {} : {}", value, type);
  out.line("  }}");
}

void closeWithFormula(GraphText& out, std::string_view text, formula::Role role) {
  for (const std::string& op : formula::translate(text, role)) out.line("    {}", op);
  out.line("  }}");
}

/// In a map: this head's entry of %slopes or %sinks, as %slope or %sink.
void writeHeadEntry(GraphText& out, std::string_view name) {
  out.line("    %h = attn.index 1");
  out.line("    %{0} = attn.lookup %{0}s[%h] : {1}", name, out.headTable());
}

/// One half of a rotation: x cos - y sin, or y cos + x sin.
void writeTurned(GraphText& out, const std::string& input, std::string_view pairs,
                 std::string_view length, bool isFirst) {
  out.line("  {0}{1} = attn.map {0}X, {0}Y : {2}, {2} -> {3} {{", input,
           isFirst ? "First" : "Second", pairs, nameOf(out.graph.type));
  out.line("  ^bb0(%x: f32, %y: f32):");
  out.line("    %row = attn.index 2");
  out.line("    %pair = attn.index 3");
  const bool shifted = isShifted(out.graph);
  if (shifted) { // both sequences end at the longer one's last position
    out.line("    %longer = arith.maxsi %m, %n : i32");
    out.line("    %start = arith.subi %longer, {} : i32", length == "M" ? "%m" : "%n");
    out.line("    %position = arith.addi %row, %start : i32");
  }
  for (const auto& [entry, table] : {std::pair("%cosine", "%cos"), std::pair("%sine", "%sin")})
    out.line("    {} = attn.lookup {}[{}, %pair] : {}", entry, table,
             shifted ? "%position" : "%row", out.angleTable());
  out.line("    %along = arith.mulf {}, %cosine : f32", isFirst ? "%x" : "%y");
  out.line("    %across = arith.mulf {}, %sine : f32", isFirst ? "%y" : "%x");
  out.line("    %turned = arith.{} %along, %across : f32", isFirst ? "subf" : "addf");
  close(out, "%turned");
}

void writeAlibi(GraphText& out, std::string_view scores) {
  openMap(out, "%biased", scores);
  writeHeadEntry(out, "slope");
  out.line("    %i = attn.index 2");
  out.line("    %j = attn.index 3");
  out.line("    %behind = arith.subi {}, %j : i32", writeOwnKey(out));
  const bool mayBeAhead = out.graph.causal == Causal::None;
  if (mayBeAhead) out.line("    %apart = math.absi %behind : i32");
  out.line("    %distance = arith.sitofp {} : i32 to f32", mayBeAhead ? "%apart" : "%behind");
  out.line("    %penalty = arith.mulf %slope, %distance : f32");
  out.line("    %lowered = arith.subf %s, %penalty : f32");
  close(out, "%lowered");
}

/// %left or %right: the scalar, where a launch may pass a negative one for no limit.
void writeWindowSide(GraphText& out, std::string_view side) {
  out.line("  %{0}Open = arith.cmpi ugt, %window_{0}, %unlimited : i32", side);
  out.line("  %{0} = arith.select %{0}Open, %unlimited, %window_{0} : i32", side);
}

/// The conditions on where a key lies, as one mask.
void writePositionMask(GraphText& out, std::string_view scores) {
  const StandardGraph& graph = out.graph;
  if (graph.windowLeft || graph.windowRight)
    out.line("  %unlimited = arith.constant {} : i32", kMaxSize);
  if (graph.windowLeft) writeWindowSide(out, "left");
  if (graph.windowRight) writeWindowSide(out, "right");

  openMask(out, "%masked", scores);
  const std::string_view own = writeOwnKey(out);
  std::string all;
  const auto require = [&](std::string_view name, std::string_view test, std::string_view bound) {
    out.line("    {} = arith.cmpi {}, {} : i32", name, test, bound);
    if (!all.empty()) out.line("    {0}Too = arith.andi {1}, {0} : i1", name, all);
    all = fmt::format("{}{}", name, all.empty() ? "" : "Too");
  };
  if (graph.causal != Causal::None) require("%visible", "sle, %j", own);
  if (graph.windowLeft) {
    out.line("    %first = arith.subi {}, %left : i32", own);
    require("%recent", "sge, %j", "%first");
  }
  if (graph.windowRight) {
    out.line("    %last = arith.addi {}, %right : i32", own);
    require("%near", "sle, %j", "%last");
  }
  if (graph.chunkSize) {
    out.line("    %size = arith.constant {} : i32", *graph.chunkSize);
    out.line("    %chunk = arith.floordivsi {}, %size : i32", own);
    out.line("    %start = arith.muli %chunk, %size : i32");
    out.line("    %end = arith.addi %start, %size : i32");
    require("%started", "sge, %j", "%start");
    require("%inside", "slt, %j", "%end");
  }
  close(out, all, "i1");
}

/// In a map that has %sink: exp(%sink - top), as %share.
void writeSinkShare(GraphText& out, std::string_view top) {
  out.line("    %sinkGap = arith.subf %sink, {} : f32", top);
  out.line("    %share = math.exp %sinkGap : f32");
}

} // namespace

void writeLengths(GraphText& out) {
  if (!isShifted(out.graph)) return;
  out.line("  %m = attn.dim \"M\"");
  out.line("  %n = attn.dim \"N\"");
}

std::string writeRotary(GraphText& out, const std::string& input, std::int64_t group,
                        std::string_view length) {
  if (out.graph.rotary == Rotary::None) return input;
  const bool interleaved = out.graph.rotary == Rotary::Interleaved;
  const std::int64_t size = out.rotarySize(), rest = out.graph.headSize - size;
  const std::string whole = out.operand(group, length, out.graph.headSize);
  const std::string pairs = out.operand(group, length, size / 2);
  const std::string_view step = interleaved ? " step 2" : "";
  out.line("  {0}X = attn.slice {0} from 0 count {1}{2} : {3}", input, size / 2, step, whole);
  out.line("  {0}Y = attn.slice {0} from {1} count {2}{3} : {4}", input, interleaved ? 1 : size / 2,
           size / 2, step, whole);
  writeTurned(out, input, pairs, length, /*isFirst=*/true);
  writeTurned(out, input, pairs, length, /*isFirst=*/false);
  out.line("  {0}Turned = attn.concat {0}First, {0}Second{1} : {2}, {2}", input,
           interleaved ? " interleaved" : "", pairs);
  if (rest == 0) return input + "Turned";
  out.line("  {0}Rest = attn.slice {0} from {1} count {2} : {3}", input, size, rest, whole);
  out.line("  {0}Whole = attn.concat {0}Turned, {0}Rest : {1}, {2}", input,
           out.operand(group, length, size), out.operand(group, length, rest));
  return input + "Whole";
}

std::string writeScores(GraphText& out) {
  std::string scores = "%scores";
  if (out.graph.softCap) {
    out.line("  %squeeze = arith.divf %scale, %softcap : f32");
    openMap(out, scores, "%products");
    out.line("    %scaled = arith.mulf %s, %squeeze : f32");
    out.line("    %bounded = math.tanh %scaled : f32");
    out.line("    %capped = arith.mulf %bounded, %softcap : f32");
    close(out, "%capped");
  } else {
    openMap(out, scores, "%products");
    out.line("    %scaled = arith.mulf %s, %scale : f32");
    close(out, "%scaled");
  }
  if (out.graph.alibi) {
    writeAlibi(out, scores);
    scores = "%biased";
  }
  if (!out.graph.scoreFormula) return scores;
  openMap(out, "%modified", scores);
  closeWithFormula(out, *out.graph.scoreFormula, formula::Role::Score);
  return "%modified";
}

std::string writeMasks(GraphText& out, std::string scores) {
  const StandardGraph& graph = out.graph;
  if (graph.causal != Causal::None || graph.windowLeft || graph.windowRight || graph.chunkSize) {
    writePositionMask(out, scores);
    scores = "%masked";
  }
  if (!graph.maskFormula) return scores;
  openMask(out, "%kept", scores);
  closeWithFormula(out, *graph.maskFormula, formula::Role::Mask);
  return "%kept";
}

void writeWeights(GraphText& out, std::string_view logits) {
  if (!out.graph.sinks) return out.line("  %weights = attn.softmax {} : {}", logits, out.scores());
  const std::string column = out.shape(1, "M, 1") + " f32";
  out.line("  %largest = attn.max {} : {}", logits, out.scores());
  out.line("  %tops = attn.map %largest : {} -> f32 {{", column);
  out.line("  ^bb0(%s: f32):");
  writeHeadEntry(out, "sink");
  out.line("    %top = arith.maxnumf %s, %sink : f32");
  close(out, "%top");
  out.line("  %powers = attn.map {}, %tops : {}, {} -> f32 {{", logits, out.scores(), column);
  out.line("  ^bb0(%s: f32, %top: f32):");
  out.line("    %gap = arith.subf %s, %top : f32");
  out.line("    %power = math.exp %gap : f32");
  close(out, "%power");
  out.line("  %sums = attn.sum %powers : {}", out.scores());
  out.line("  %weights = attn.map %powers, %sums, %tops : {0}, {1}, {1} -> f32 {{", out.scores(),
           column);
  out.line("  ^bb0(%power: f32, %sum: f32, %top: f32):");
  writeHeadEntry(out, "sink");
  writeSinkShare(out, "%top");
  out.line("    %total = arith.addf %sum, %share : f32");
  out.line("    %weight = arith.divf %power, %total : f32");
  close(out, "%weight");
}

void writeLse(GraphText& out, std::string_view logits) {
  out.line("  {} = attn.logsumexp {} : {}", out.graph.sinks ? "%keysLse" : "%lse", logits,
           out.scores());
  if (!out.graph.sinks) return;
  out.line("  %lse = attn.map %keysLse : {} f32 -> f32 {{", out.shape(1, "M"));
  out.line("  ^bb0(%s: f32):");
  writeHeadEntry(out, "sink");
  out.line("    %top = arith.maxnumf %s, %sink : f32");
  writeSinkShare(out, "%top");
  out.line("    %gap = arith.subf %s, %top : f32");
  out.line("    %sum = math.exp %gap : f32");
  out.line("    %total = arith.addf %sum, %share : f32");
  out.line("    %log = math.log %total : f32");
  out.line("    %joint = arith.addf %top, %log : f32");
  close(out, "%joint");
}

} // namespace attnc
