#include "runtime/StandardGraph.h"

#include "runtime/GraphParts.h"
#include "runtime/Refuse.h"
#include "runtime/formula/Arithmetic.h"

#include <fmt/ranges.h>

#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

namespace attnc {
namespace {

using formula::floatLiteral;
using Limits = std::numeric_limits<float>;

constexpr std::int64_t kMaxGroupSize = std::int64_t{1} << 20;

std::int64_t checked(std::string_view what, std::int64_t value, std::int64_t limit) {
  if (value < 1 || value > limit) refuse("{} is {}; it must be from 1 to {}", what, value, limit);
  return value;
}

void checkPositions(const StandardGraph& graph) {
  for (const auto& side : {graph.windowLeft, graph.windowRight})
    if (side && (*side < 0 || *side > kMaxSize))
      refuse("a side of the window is {}; it must be from 0 to {}, or -1 for no limit", *side,
             kMaxSize);
  if (graph.chunkSize) checked("the chunk size", *graph.chunkSize, kMaxSize);
  if (graph.rotarySize && graph.rotary == Rotary::None)
    refuse("there is a rotary size but no rotary embedding; choose its convention");
  if (const std::int64_t size = graph.rotarySize.value_or(graph.headSize);
      graph.rotary != Rotary::None && (size < 2 || size > graph.headSize || size % 2 != 0))
    refuse("the rotary size is {}; it must be even, and from 2 to the head size of {}", size,
           graph.headSize);
  if (graph.alignsBottomRight && graph.causal == Causal::TopLeft)
    refuse("the causal mask is top-left and the alignment bottom-right; make them agree");
}

std::string scaleInput(const StandardGraph& graph) {
  const double scale = graph.scale.value_or(1 / std::sqrt(static_cast<double>(graph.headSize)));
  if (!(std::abs(scale) <= Limits::max()))
    refuse("the scale is {}; it must be finite as an f32", scale);
  return fmt::format("%scale: f32 {{default = {}{}}}", floatLiteral(scale),
                     scale >= Limits::min() ? ", positive" : "");
}

/// The inputs after q, k and v.
std::vector<std::string> furtherInputs(const GraphText& out) {
  const StandardGraph& graph = out.graph;
  std::vector<std::string> inputs;
  if (graph.alibi) inputs.push_back("%slopes: " + out.headTable());
  if (graph.sinks) inputs.push_back("%sinks: " + out.headTable());
  if (graph.rotary != Rotary::None)
    inputs.insert(inputs.end(), {"%cos: " + out.angleTable(), "%sin: " + out.angleTable()});
  inputs.push_back(scaleInput(graph));
  if (graph.windowLeft)
    inputs.push_back(fmt::format("%window_left: i32 {{default = {}}}", *graph.windowLeft));
  if (graph.windowRight)
    inputs.push_back(fmt::format("%window_right: i32 {{default = {}}}", *graph.windowRight));
  if (const auto cap = graph.softCap) {
    if (!(*cap >= Limits::min() && *cap <= Limits::max()))
      refuse("the soft cap is {}; it must be above 0 and finite as an f32, or 0 for none", *cap);
    inputs.push_back(fmt::format("%softcap: f32 {{default = {}, positive}}", floatLiteral(*cap)));
  }
  return inputs;
}

std::string hints(const GraphText& out) {
  std::vector<std::string> parts;
  const auto add = [&](char symbol, std::string_view what, std::optional<std::int64_t> hint,
                       std::int64_t factor) {
    if (!hint) return;
    const std::int64_t value = (checked(what, *hint, kMaxSize) + factor - 1) / factor;
    parts.push_back(fmt::format("{} = {}", symbol, value));
  };
  add('B', "the batch size", out.graph.batchHint, 1);
  add('H', "the number of heads", out.graph.headsHint, out.queryHeads);
  add('M', "the query length", out.graph.queryLengthHint, 1);
  add('N', "the key length", out.graph.keyLengthHint, 1);
  return parts.empty() ? "" : fmt::format(" hints {{{}}}", fmt::join(parts, ", "));
}

/// Gives the value that has a head for each query head.
std::string repeat(GraphText& out, std::string source, std::string result, std::int64_t group,
                   std::int64_t size) {
  if (group == 1) return source;
  out.line("  {} = attn.repeat_heads {} by {} : {}", result, source, group,
           out.operand(group, "N", size));
  return result;
}

} // namespace

std::string buildGraph(const StandardGraph& graph) {
  const std::int64_t headSize = checked("the head size", graph.headSize, kMaxHeadSize);
  const std::int64_t valueSize =
      checked("the value size", graph.valueSize.value_or(headSize), kMaxHeadSize);
  const std::int64_t keyGroup = checked("the group size", graph.groupSize, kMaxGroupSize);
  const std::int64_t valueGroup = checked("the group size of the values",
                                          graph.valueGroupSize.value_or(keyGroup), kMaxGroupSize);
  if (graph.type != DType::F16 && graph.type != DType::BF16)
    refuse("attention on {} is not supported; use f16 or bf16", nameOf(graph.type));
  checkPositions(graph);

  GraphText out{graph, checked("the least common multiple of the group sizes",
                               std::lcm(keyGroup, valueGroup), kMaxGroupSize)};
  out.line("attn.graph @{}(", graph.name);
  out.line("    %q: {},", out.operand(1, "M", headSize));
  out.line("    %k: {},", out.operand(keyGroup, "N", headSize));
  out.line("    %v: {},", out.operand(valueGroup, "N", valueSize));
  out.line("    {})", fmt::to_string(fmt::join(furtherInputs(out), ",\n    ")));
  out.line("    -> ({}){} {{", graph.returnsLse ? "out, lse" : "out", hints(out));
  writeLengths(out);
  const std::string queries = writeRotary(out, "%q", 1, "M");
  const std::string keys =
      repeat(out, writeRotary(out, "%k", keyGroup, "N"), "%keys", keyGroup, headSize);
  const std::string values = repeat(out, "%v", "%values", valueGroup, valueSize);
  out.line("  %products = attn.matmul {}, {} transpose_b : {}, {}", queries, keys,
           out.operand(1, "M", headSize), out.operand(1, "N", headSize));
  const std::string logits = writeMasks(out, writeScores(out));
  writeWeights(out, logits);
  out.line("  %mixed = attn.matmul %weights, {} : {}, {}", values, out.scores(),
           out.operand(1, "N", valueSize));
  out.line("  %out = attn.cast %mixed : {} f32 to {}",
           out.shape(1, fmt::format("M, {}", valueSize)), nameOf(graph.type));
  if (graph.returnsLse) {
    writeLse(out, logits);
    out.line("  attn.return %out, %lse : {}, {} f32", out.operand(1, "M", valueSize),
             out.shape(1, "M"));
  } else {
    out.line("  attn.return %out : {}", out.operand(1, "M", valueSize));
  }
  out.line("}}");
  return std::move(out.text);
}

std::int64_t lengthClass(std::int64_t length) {
  constexpr std::int64_t kDecode = 64;
  constexpr std::int64_t kShort = 1024;
  constexpr std::int64_t kFirstLong = 2048;
  constexpr std::int64_t kLong = 8192;
  if (length <= kDecode) return kDecode;
  return length < kFirstLong ? kShort : kLong;
}

} // namespace attnc
