// The rotary embedding.
#include "compiler/frontend/standard/Parts.h"

namespace attnc::graph {
namespace {

std::string writePosition(const StandardGraph& graph, Region& region, Rows rows) {
  const bool ofQuery = rows == Rows::Queries;
  if (graph.appends && graph.holdsQueryPositions && ofQuery) return region.heldKeys();
  if (graph.appends) return region.integer("%position", "addi", "%row", region.heldKeys());
  if (!graph.hasCache() && !graph.isBottomRight()) return "%row";
  // Both sequences end at one position: the cache's last, or the longer one's.
  const std::string queries = region.queryCount(), keys = region.keyCount();
  const std::string end =
      graph.hasCache() ? region.keyEnd() : region.integer("%longer", "maxsi", queries, keys);
  return region.integer("%position", "addi", "%row",
                        region.integer("%start", "subi", end, ofQuery ? queries : keys));
}

/// One half of a rotation: x cos - y sin, or y cos + x sin.
Tensor writeHalf(Text& out, std::string name, const Tensor& x, const Tensor& y, Rows rows,
                 bool isFirst) {
  Tensor half = x.with({.name = std::move(name)});
  openMap(out, half, {{"%x", x}, {"%y", y}});
  Region region(out, Region::Kind::Map);
  out.line("    %row = attn.index 2");
  out.line("    %pair = attn.index 3");
  const std::string position = writePosition(out.graph, region, rows);
  for (const auto& [entry, table] : {std::pair("%cosine", "%cos"), std::pair("%sine", "%sin")})
    out.line("    {} = attn.lookup {}[{}, %pair] : {}", entry, table, position, out.angleTable());
  out.line("    %along = arith.mulf {}, %cosine : f32", isFirst ? "%x" : "%y");
  out.line("    %across = arith.mulf {}, %sine : f32", isFirst ? "%y" : "%x");
  out.line("    %rotated = arith.{} %along, %across : f32", isFirst ? "subf" : "addf");
  out.yield("%rotated");
  return half;
}

} // namespace

Tensor writeRotary(Text& out, const Tensor& input, Rows rows) {
  if (out.graph.rotary == Rotary::None) return input;
  const bool interleaved = out.graph.rotary == Rotary::Interleaved;
  const std::int64_t size = out.rotarySize(), pairs = size / 2, step = interleaved ? 2 : 1;
  const std::string stem = rows == Rows::Queries ? "%q" : "%k";
  const Tensor x = writeSlice(out, input, stem + "X", 0, pairs, step);
  const Tensor y = writeSlice(out, input, stem + "Y", interleaved ? 1 : pairs, pairs, step);
  Tensor rotated = writeConcat(out,
                               {writeHalf(out, stem + "First", x, y, rows, /*isFirst=*/true),
                                writeHalf(out, stem + "Second", x, y, rows, /*isFirst=*/false)},
                               stem + "Rotated", interleaved);
  if (size == input.width()) return rotated;
  return writeConcat(out,
                     {rotated, writeSlice(out, input, stem + "Rest", size, input.width() - size)},
                     stem + "Whole");
}

} // namespace attnc::graph
