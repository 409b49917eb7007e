#include "compiler/frontend/standard/StandardGraph.h"

#include "compiler/frontend/standard/Parts.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

namespace attnc {
namespace {

using namespace graph;

constexpr std::int64_t kDecode = 64;

Tensor writeOutput(Text& out, const Tensor& weights, const Tensor& values) {
  out.line("  %mixed = attn.matmul {}, {} : {}, {}", weights.name, values.name, weights.type(),
           values.type());
  const bool isPacked = out.graph.packsQueries;
  const Tensor result = values.with({.name = isPacked ? "%unpackedOut" : "%out", .rows = "M"});
  out.line("  {} = attn.cast %mixed : {} f32 to {}", result.name, result.shape(), result.element);
  return isPacked ? writePacked(out, result, "%out", Rows::Queries) : result;
}

Tensor writeMaxScores(Text& out, const Tensor& logits) {
  const Tensor column = logits.with({.name = "%greatestScores", .columns = "1"});
  Tensor result = logits.with({.name = "%max_scores"});
  result.columns.clear();
  out.line("  {} = attn.max {} propagate_nan : {}", column.name, logits.name, logits.type());
  out.line("  {} = attn.map -> {} {{", result.name, result.type());
  for (int axis = 0; axis < 3; ++axis) out.line("    %at{0} = attn.index {0}", axis);
  out.line("    %first = arith.constant 0 : i32");
  out.line("    %own = attn.lookup {}[%at0, %at1, %at2, %first] : {}", column.name, column.type());
  out.yield("%own");
  return result;
}

void closeGraph(Text& out, const std::vector<Tensor>& results) {
  std::vector<std::string> names, types;
  for (const Tensor& result : results) {
    names.push_back(result.name);
    types.push_back(result.type());
  }
  out.text +=
      fmt::format("  attn.return {} : {}\n}}\n", fmt::join(names, ", "), fmt::join(types, ", "));
}

} // namespace

std::string buildGraph(const StandardGraph& graph) {
  Text out = openGraph(graph);
  writeScalars(out);
  Tensor queries = writeQueries(out), keyPool = writePool(out, out.keys);
  if (graph.hasInt8Products) {
    const Int8Operands codes = writeAsInt8(out, queries, keyPool);
    queries = codes.queries, keyPool = codes.keys;
  }
  const Tensor keyRows = writeGathered(out, keyPool, "%kRows");
  const Tensor keys =
      writeRepeated(out, writeScaled(out, keyRows, out.keys), "%keys", out.keys.group);
  const Tensor valueRows = graph.isLatent
                               ? writeSlice(out, keyRows, "%vRows", 0, out.values.size)
                               : writeGathered(out, writePool(out, out.values), "%vRows");
  const Tensor values =
      writeRepeated(out, writeScaled(out, valueRows, out.values), "%values", out.values.group);
  const Tensor products = writeListChecks(out, writeProducts(out, queries, keys, "%products"));
  const Tensor logits = writeChecks(out, writeMasks(out, writeScores(out, products)));

  std::vector<Tensor> results{
      writeOutput(out, writeDropout(out, writeWeights(out, logits)), values)};
  if (graph.returnsLse || graph.returnsKeyWeights) {
    const Tensor lse = writeLse(out, logits);
    if (graph.returnsLse) results.push_back(lse);
    if (graph.returnsKeyWeights)
      results.push_back(writeKeyWeights(out, keyPool, queries, logits, lse));
  }
  if (graph.returnsMaxScores) results.push_back(writeMaxScores(out, logits));
  closeGraph(out, results);
  return std::move(out.text);
}

std::int64_t lengthClass(std::int64_t length) {
  constexpr std::int64_t kShort = 1024;
  constexpr std::int64_t kFirstLong = 2048;
  constexpr std::int64_t kLong = 8192;
  if (length <= kDecode) return kDecode;
  return length < kFirstLong ? kShort : kLong;
}

std::int64_t queryLengthClass(std::int64_t length) {
  if (length > kDecode) return lengthClass(length);
  return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(std::max<std::int64_t>(length, 1)));
}

} // namespace attnc
