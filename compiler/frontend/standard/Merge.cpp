// lse = log sum exp(lse[p]), and out = sum exp(lse[p] - lse) part[p].
#include "compiler/Refuse.h"
#include "compiler/frontend/standard/StandardGraph.h"

#include <fmt/ranges.h>

#include <vector>

namespace attnc {
namespace {

constexpr std::int64_t kMaxParts = kMaxArguments / 2 - 1; // each is two tensors, as is the result
constexpr std::int64_t kMaxColumns = 1024;
constexpr std::string_view kRows = "[B, H, M] f32";

/// `pattern` for each part from `first` on, with {0} as its number and {1} as the one before.
std::string forParts(const MergeGraph& graph, std::string_view pattern, std::string_view separator,
                     std::int64_t first = 0) {
  std::vector<std::string> pieces;
  for (std::int64_t part = first; part < graph.parts; ++part)
    pieces.push_back(fmt::format(fmt::runtime(pattern), part, part - 1));
  return fmt::to_string(fmt::join(pieces, separator));
}

/// From each part's %given LSE: the finite %top, each part's %share of exp(%top), and their %total.
/// FlashAttention-2 marks a row with no key by plus infinity.
std::string shares(const MergeGraph& graph) {
  const std::int64_t last = graph.parts - 1;
  return "    %zero = arith.constant 0.0 : f32\n"
         "    %lowest = arith.constant -3.40282347E+38 : f32\n"
         "    %infinity = arith.constant 0x7F800000 : f32\n"
         "    %none = arith.negf %infinity : f32\n" +
         forParts(graph,
                  "    %empty{0} = arith.cmpf oeq, %given{0}, %infinity : f32\n"
                  "    %own{0} = arith.select %empty{0}, %none, %given{0} : f32\n",
                  "") +
         "    %top0 = arith.maxnumf %own0, %lowest : f32\n" +
         forParts(graph, "    %top{0} = arith.maxnumf %top{1}, %own{0} : f32\n", "", 1) +
         forParts(graph,
                  fmt::format("    %gap{{0}} = arith.subf %own{{0}}, %top{} : f32\n"
                              "    %share{{0}} = math.exp %gap{{0}} : f32\n",
                              last),
                  "") +
         "    %total0 = arith.addf %share0, %zero : f32\n" +
         forParts(graph, "    %total{0} = arith.addf %total{1}, %share{0} : f32\n", "", 1);
}

} // namespace

std::string buildMerge(const MergeGraph& graph) {
  inRange("the number of parts", graph.parts, kMaxParts);
  inRange("the value size", graph.valueSize, kMaxColumns);
  if (graph.type != DType::F16 && graph.type != DType::BF16 && graph.type != DType::F32)
    refuse("merging {} is not supported; use f16, bf16 or f32", nameOf(graph.type));
  const std::string values = fmt::format("[B, H, M, {}] {}", graph.valueSize, nameOf(graph.type));
  const auto list = [&](std::string_view pattern) { return forParts(graph, pattern, ", "); };
  return fmt::format(
      R"(attn.graph @{name}(
    {inputs})
    -> (out, lse) {{
  %out = attn.map {parts} : {partTypes} -> {element} {{
  ^bb0({elements}):
    %b = attn.index 0
    %h = attn.index 1
    %i = attn.index 2
{lookups}{shares}{terms}    %sum0 = arith.addf %term0, %zero : f32
{sums}    %sees = arith.cmpf une, %total{last}, %zero : f32
    %mean = arith.divf %sum{last}, %total{last} : f32
    %merged = arith.select %sees, %mean, %zero : f32
    attn.yield %merged : f32
  }}
  %lse = attn.map {lses} : {lseTypes} -> f32 {{
  ^bb0({owns}):
{shares}    %log = math.log %total{last} : f32
    %fused = arith.addf %top{last}, %log : f32
    attn.yield %fused : f32
  }}
  attn.return %out, %lse : {values}, {rows}
}}
)",
      fmt::arg("name", graph.name), fmt::arg("last", graph.parts - 1), fmt::arg("values", values),
      fmt::arg("rows", kRows), fmt::arg("element", nameOf(graph.type)),
      fmt::arg(
          "inputs",
          forParts(graph, fmt::format("%part{{0}}: {}, %lse{{0}}: {}", values, kRows), ",\n    ")),
      fmt::arg("parts", list("%part{0}")), fmt::arg("partTypes", list(values)),
      fmt::arg("elements", list("%x{0}: f32")), fmt::arg("lses", list("%lse{0}")),
      fmt::arg("lseTypes", list(kRows)), fmt::arg("owns", list("%given{0}: f32")),
      fmt::arg(
          "lookups",
          forParts(graph, "    %given{0} = attn.lookup %lse{0}[%b, %h, %i] : [B, H, M] f32\n", "")),
      fmt::arg("shares", shares(graph)),
      fmt::arg("terms", forParts(graph,
                                 "    %counts{0} = arith.cmpf une, %share{0}, %zero : f32\n"
                                 "    %kept{0} = arith.select %counts{0}, %x{0}, %zero : f32\n"
                                 "    %term{0} = arith.mulf %share{0}, %kept{0} : f32\n",
                                 "")),
      fmt::arg("sums",
               forParts(graph, "    %sum{0} = arith.addf %sum{1}, %term{0} : f32\n", "", 1)));
}

} // namespace attnc
