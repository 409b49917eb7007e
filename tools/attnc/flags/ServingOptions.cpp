#include "tools/attnc/flags/ServingOptions.h"

#include "tools/attnc/report/Messages.h"

#include <cctype>

namespace attnc::cli {
namespace {

using Codes = CacheFormat::Codes;
using Scales = CacheFormat::Scales;

/// The fewer the bits, the fewer the codes that can share a scale.
CacheScales usualScales(Codes codes, const StandardGraph& graph) {
  if (codes == Codes::Plain) return {Scales::None};
  if (codes == Codes::E4M3 || codes == Codes::E5M2) return {Scales::Tensor};
  if (codes == Codes::Int8) return {Scales::Token};
  constexpr std::int64_t kGroup = 32;
  const bool fits = graph.headSize % kGroup == 0 && graph.valueSize.value_or(0) % kGroup == 0;
  return {Scales::Group, fits ? kGroup : kGroup / 2};
}

CacheFormat formatOf(const ServingOptions& options, const StandardGraph& graph) {
  const CacheType type = options.type.value_or(CacheType{options.fp8 ? Codes::E4M3 : Codes::Plain});
  if (type.plain && *type.plain != graph.type)
    refuse("--kv-dtype is {0}, and the queries are {1}; a 16-bit cache has their type, so add "
           "--dtype {0}",
           nameOf(*type.plain), nameOf(graph.type));
  if (options.scaleBlock && (!options.fp8 || options.scales))
    refuse("--scale-block goes with --fp8, and in the place of --kv-scales");
  const CacheScales scales = options.scaleBlock
                                 ? CacheScales{Scales::Block, options.scaleBlock}
                                 : options.scales.value_or(usualScales(type.codes, graph));
  if (options.scaleType && (scales.by == Scales::None || scales.by == Scales::Tensor))
    refuse("--kv-scale-dtype is for a table of scales; add --kv-scales head, token or a number");
  return {type.codes, scales.by, scales.groupSize,
          options.scaleType.value_or(scales.by == Scales::Group ? DType::F16 : DType::F32)};
}

} // namespace

void setServing(StandardGraph& graph, const ServingOptions& options) {
  if (options.topK)
    graph.keyLayout = KeyLayout::Chosen;
  else if (options.hasCache())
    graph.keyLayout = options.pageSize ? KeyLayout::Paged : KeyLayout::Cache;
  else if (options.varlen)
    graph.keyLayout = KeyLayout::Packed;
  graph.pageSize = options.pageSize;
  graph.packsQueries = options.varlen;
  graph.keyFormat = graph.valueFormat = formatOf(options, graph);
  if (options.fp8) {
    graph.queryFormat =
        graph.keyFormat.hasRowScales() ? CacheFormat{.scales = Scales::Tensor} : graph.keyFormat;
    graph.queryFormat.codes = Codes::E4M3;
  }
  graph.appends = options.append;
  graph.isLatent = options.latent == true;
}

CacheType parseCacheType(std::string_view flag, std::string_view text) {
  if (const auto plain = halfTypeNamed(text)) return {Codes::Plain, plain};
  constexpr std::array kCodes{Codes::E4M3, Codes::E4M3, Codes::E5M2,
                              Codes::Int8, Codes::Int6, Codes::Int4};
  return {kCodes[parseChoice(flag, text, {"fp8", "e4m3", "e5m2", "int8", "int6", "int4"})]};
}

CacheScales parseCacheScales(std::string_view flag, std::string_view text) {
  if (!text.empty() && std::isdigit(static_cast<unsigned char>(text[0])) != 0)
    return {Scales::Group, parseSize(flag, text)};
  try {
    return {static_cast<Scales>(parseChoice(flag, text, {"none", "tensor", "head", "token"}))};
  } catch (const Error& error) {
    refuse("{}, or the number of codes that share a scale, such as 32", error.what());
  }
}

} // namespace attnc::cli
