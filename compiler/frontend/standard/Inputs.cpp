// Which options go together, and the inputs that they ask for.
#include "compiler/Refuse.h"
#include "compiler/frontend/formula/Arithmetic.h"
#include "compiler/frontend/standard/Parts.h"

#include <fmt/ranges.h>

#include <cmath>
#include <limits>
#include <numeric>

namespace attnc::graph {
namespace {

using formula::floatLiteral;
using Codes = CacheFormat::Codes;
using Scales = CacheFormat::Scales;
using Limits = std::numeric_limits<float>;

constexpr std::int64_t kMaxGroupSize = std::int64_t{1} << 20;
constexpr std::int64_t kMaxPageSize = std::int64_t{1} << 20;
constexpr std::int64_t kCodeRun = 16;

void checkFloats(std::string_view what, DType type) {
  if (type != DType::F32 && type != DType::F16 && type != DType::BF16)
    refuse("{} are {}; use f32, f16 or bf16", what, nameOf(type));
}

void checkPositions(const StandardGraph& graph) {
  for (const auto& side : {graph.windowLeft, graph.windowRight})
    if (side && std::abs(static_cast<double>(*side)) > kMaxSize)
      refuse("a side of the window is {0}; it must be from -{1} to {1}, with -1 for no limit",
             *side, kMaxSize);
  if (graph.chunkSize) inRange("the chunk size", *graph.chunkSize, kMaxSize);
  if (graph.alignsBottomRight && graph.causal == Causal::TopLeft)
    refuse("the causal mask is top-left and the alignment bottom-right; make them agree");
  if (graph.slopesByRequest && !graph.alibi)
    refuse("the slopes are by request, but there is no ALiBi; ask for it too");
  checkFloats("the sinks", graph.sinkType);
  if (graph.sinkType != DType::F32 && !graph.sinks)
    refuse("the sinks have a type, but there are none; ask for them too");
}

void checkRotary(const StandardGraph& graph) {
  if (graph.rotary == Rotary::None) {
    if (graph.rotarySize)
      refuse("there is a rotary size but no rotary embedding; choose its convention");
    if (graph.angleType != DType::F32 || graph.holdsQueryPositions)
      refuse("an option is for the rotary embedding, but there is none; choose its convention");
    return;
  }
  if (const std::int64_t size = graph.rotarySize.value_or(graph.headSize);
      size < 2 || size > graph.headSize || size % 2 != 0)
    refuse("the rotary size is {}; it must be even, and from 2 to the head size of {}", size,
           graph.headSize);
  checkFloats("cos and sin", graph.angleType);
  if (graph.holdsQueryPositions && !graph.appends)
    refuse("the queries are held at the first new key's position, but nothing is appended");
  if (graph.isLatent)
    refuse(
        "the rotary embedding would rotate the values, which are the keys' first columns; rotate "
        "the last columns before the call");
  if (!graph.hasCache() && graph.keyFormat.codes != Codes::Plain)
    refuse(
        "quantized keys can't be rotated as they are read; append them to a cache, or rotate them "
        "before quantizing");
}

void checkLayout(const StandardGraph& graph) {
  const bool isChosen = graph.keyLayout == KeyLayout::Chosen;
  if (graph.keyLayout == KeyLayout::Paged || (isChosen && graph.pageSize))
    inRange("the page size", graph.pageSize.value_or(0), kMaxPageSize);
  else if (graph.pageSize)
    refuse("there is a page size but the keys aren't paged; choose that layout");
  const std::pair<std::string_view, bool> needCache[] = {
      {"a kind of key lengths", graph.keyLengths != KeyLengths::Each},
      {"slots", graph.hasSlots},
      {"left pads", graph.hasLeftPads},
      {"appending", graph.appends}};
  for (const auto& [what, isSet] : needCache)
    if (isSet && !graph.hasCache())
      refuse("only a cache takes {}; choose that layout for the keys, paged or not", what);
  if (graph.hasUsedQueries && !graph.packsQueries)
    refuse("only packed queries take counts of those in use; pack them");
  if (graph.hasUsedKeys && graph.keyLayout != KeyLayout::Packed && !isChosen)
    refuse("only packed or chosen keys take counts of those in use; a cache has its lengths");
  if ((graph.packsNewKeys || graph.appendsCodes) && !graph.appends)
    refuse("an option is for new keys, but nothing is appended");
  if (graph.appendsCodes && (graph.keyFormat.hasRowScales() || graph.valueFormat.hasRowScales()))
    refuse("new keys that are codes already bring no scales by token or group; append 16-bit ones");
}

void checkFormat(const Operand& operand, std::string_view what) {
  const CacheFormat& format = operand.format;
  if (format.codes != Codes::Plain && operand.size % kCodeRun != 0)
    refuse("the {} have size {}; quantized ones need a multiple of {}", what, operand.size,
           kCodeRun);
  const bool byBlock = format.scales == Scales::Block;
  if (byBlock)
    inRange("the tokens in a block that shares a scale", format.groupSize.value_or(0), kMaxSize);
  if (format.codes == Codes::Plain && (format.hasRowScales() || byBlock))
    refuse("the {} have scales by token, group or block, but aren't quantized; choose their codes",
           what);
  if (format.scales != Scales::Group && !byBlock && format.groupSize)
    refuse("the {} have a group size, but no scales by group; ask for those", what);
  if (const std::int64_t size = format.groupSize.value_or(0);
      format.scales == Scales::Group &&
      (size < 1 || size % kCodeRun != 0 || (operand.size - operand.tail) % size != 0))
    refuse("the {} have a scale for each {} codes; use a multiple of {} that divides {}", what,
           size, kCodeRun, operand.size - operand.tail);
  if (format.scaleType != DType::U8 || !format.hasRowScales())
    checkFloats(fmt::format("the scales of the {}", what), format.scaleType);
  if (format.scaleType != DType::F32 && format.scales != Scales::Head && !format.hasRowScales() &&
      !byBlock)
    refuse("the {} have a type for a tensor of scales, but no such tensor; ask for scales by head, "
           "token or group",
           what);
}

void checkNarrow(const Text& out) {
  const StandardGraph& graph = out.graph;
  const CacheFormat& format = graph.queryFormat;
  if ((format.codes != Codes::Plain && format.codes != Codes::E4M3) || format.hasRowScales())
    refuse("queries are 16-bit or e4m3, with scales by tensor, head or block");
  checkFormat(out.queries, "queries");
  if (format.codes != Codes::Plain && graph.rotary != Rotary::None)
    refuse("e4m3 queries can't be rotated as they are read; rotate them before quantizing");
  const bool isDense =
      graph.keyLayout == KeyLayout::Dense && !graph.packsQueries && !graph.isLatent;
  for (const Operand& x : {out.queries, out.keys, out.values})
    if (x.format.scales == Scales::Block && !isDense)
      refuse("scales by block are for whole sequences of equal length; use scales by token for a "
             "cache");
  if (!graph.hasInt8Products) return;
  if (!isDense || format != CacheFormat() || graph.keyFormat != CacheFormat())
    refuse("int8 products are for 16-bit queries and keys with no scales, in whole sequences of "
           "equal length");
  if (graph.headSize % kCodeRun != 0)
    refuse("the head size is {}; int8 products need a multiple of {}", graph.headSize, kCodeRun);
}

/// What attnc reads, but doesn't write.
void checkGivenFormats(const Text& out) {
  const StandardGraph& graph = out.graph;
  constexpr std::int64_t kPanel = 64;
  const bool hasPowers =
      graph.keyFormat.scaleType == DType::U8 || graph.valueFormat.scaleType == DType::U8;
  if ((hasPowers || graph.tailSize) && graph.appends)
    refuse("keys with a tail or with e8m0 scales can't be appended; write them before the call");
  if (graph.tailSize && (!graph.keyFormat.hasRowScales() || out.keys.tail >= out.keys.size ||
                         out.keys.tail < 1 || (out.keys.tail | out.keys.size) % kPanel != 0))
    refuse("the tail has {} of {} columns; it follows codes with scales by token or group, and "
           "both are multiples of {}",
           out.keys.tail, out.keys.size, kPanel);
}

void checkLatent(const Text& out) {
  if (out.values.size > out.keys.size)
    refuse("the values are the keys' first {} columns, but the keys have {}", out.values.size,
           out.keys.size);
  if (out.values.group != out.keys.group || out.values.format != out.keys.format)
    refuse("the values are the keys' first columns; give both the same group size and format");
}

std::vector<std::string> tensorInputs(const Text& out) {
  const StandardGraph& graph = out.graph;
  std::vector<std::string> inputs;
  const auto add = [&](bool isPresent, std::string_view name, std::string_view type) {
    if (isPresent) inputs.push_back(fmt::format("{}: {}", name, type));
  };
  const auto isStored = [&](const Operand& x) { return x.letter == 'k' || !graph.isLatent; };
  add(true, "%q", out.query().type());
  for (const Operand& x : {out.keys, out.values}) add(isStored(x), x.name(), out.stored(x).type());
  for (const Operand& x : {out.queries, out.keys, out.values}) {
    add(x.format.scales == Scales::Head, x.name("_scales"), out.headScales(x));
    add(x.format.scales == Scales::Block, x.name("_scales"), out.blockScales(x));
    add(x.format.hasRowScales() && isStored(x), x.name("_scales"), out.rowScales(x).type());
  }
  add(graph.tailSize.has_value(), "%k_tail", out.tail().type());
  for (const Operand& x : {out.keys, out.values})
    add(graph.appends && isStored(x), x.name("_new"), out.fresh(x).type());
  const bool hasOffsets =
      graph.keyLayout == KeyLayout::Packed || graph.keyLengths == KeyLengths::Offsets;
  for (const char* name : {"%query_starts", "%query_ends"})
    add(graph.packsQueries, name, "[B] i32");
  for (const char* name : {"%key_starts", "%key_ends"}) add(hasOffsets, name, "[B] i32");
  for (const char* name : {"%new_starts", "%new_ends"}) add(graph.packsNewKeys, name, "[B] i32");
  add(graph.hasUsedQueries, "%queries_used", "[B] i32");
  add(graph.hasUsedKeys, "%keys_used", "[B] i32");
  add(graph.hasCache() && graph.keyLengths == KeyLengths::Each, "%key_lengths", "[B] i32");
  add(graph.hasSlots, "%slots", "[B] i32");
  add(graph.hasLeftPads, "%left_pads", "[B] i32");
  add(graph.keyLayout == KeyLayout::Paged, "%page_table", out.pageTable());
  add(graph.keyLayout == KeyLayout::Chosen, "%indices", out.lists());
  add(graph.alibi, "%slopes", out.slopeTable());
  add(graph.sinks, "%sinks", out.sinkTable());
  for (const char* name : {"%cos", "%sin"})
    add(graph.rotary != Rotary::None, name, out.angleTable());
  add(graph.dropout.has_value(), "%seed", "[2] i32");
  return inputs;
}

void addScalars(const Text& out, std::vector<std::string>& inputs) {
  const StandardGraph& graph = out.graph;
  const double scale = graph.scale.value_or(1 / std::sqrt(static_cast<double>(graph.headSize)));
  if (!(std::abs(scale) <= Limits::max()))
    refuse("the scale is {}; it must be finite as an f32", scale);
  inputs.push_back(fmt::format("%scale: f32 {{default = {}{}}}", floatLiteral(scale),
                               scale >= Limits::min() ? ", positive" : ""));
  if (graph.windowLeft)
    inputs.push_back(fmt::format("%window_left: i32 {{default = {}}}", *graph.windowLeft));
  if (graph.windowRight)
    inputs.push_back(fmt::format("%window_right: i32 {{default = {}}}", *graph.windowRight));
  if (const auto cap = graph.softCap) {
    if (!(*cap >= Limits::min() && *cap <= Limits::max()))
      refuse("the soft cap is {}; it must be above 0 and finite as an f32, or 0 for none", *cap);
    inputs.push_back(fmt::format("%softcap: f32 {{default = {}, positive}}", floatLiteral(*cap)));
  }
  if (graph.keyLengths == KeyLengths::Same)
    inputs.push_back(fmt::format("%key_length: i32 {{default = {}}}", kMaxSize));
  for (const Operand& x : {out.queries, out.keys, out.values})
    if (x.format.scales == Scales::Tensor) inputs.push_back(x.scalarScale());
  if (const auto share = graph.dropout) {
    if (!(*share > 0 && *share <= 1)) refuse("dropout is {}; it must be from 0 to 1", *share);
    if (graph.returnsKeyWeights)
      refuse("the keys' weights can't be returned under dropout; leave one of them out");
    inputs.push_back(fmt::format("%dropout: f32 {{default = {}}}", floatLiteral(*share)));
  }
}

std::string hints(const Text& out) {
  const StandardGraph& graph = out.graph;
  std::vector<std::string> parts;
  const auto add = [&](char symbol, std::string_view what, std::optional<std::int64_t> hint,
                       std::int64_t factor) {
    if (!hint) return;
    const std::int64_t value = (inRange(what, *hint, kMaxSize) + factor - 1) / factor;
    parts.push_back(fmt::format("{} = {}", symbol, value));
  };
  const bool isChosen = graph.keyLayout == KeyLayout::Chosen;
  add('B', "the batch size", isChosen ? graph.batchHint.value_or(8 * kManyLists) : graph.batchHint,
      1);
  add('H', "the number of heads", isChosen ? graph.headsHint.value_or(1) : graph.headsHint,
      out.queryHeads);
  add('M', "the query length", graph.queryLengthHint, 1);
  add(graph.pageSize || isChosen ? 'W' : 'N', "the key length", graph.keyLengthHint,
      isChosen ? 1 : graph.pageSize.value_or(1));
  if (graph.appends && (graph.packsNewKeys || !graph.packsQueries))
    add('S', "the query length", graph.queryLengthHint, 1);
  return parts.empty() ? "" : fmt::format(" hints {{{}}}", fmt::join(parts, ", "));
}

DType typeOf(Codes codes, DType plain) {
  switch (codes) {
  case Codes::Plain: return plain;
  case Codes::E4M3: return DType::E4M3;
  case Codes::E5M2: return DType::E5M2;
  case Codes::Int8: return DType::I8;
  case Codes::Int6:
  case Codes::Int4: break;
  }
  return DType::U8;
}

} // namespace

Tensor Text::query() const {
  return {"%q",
          graph.packsQueries ? "1" : "B",
          heads(1),
          "M",
          std::to_string(keys.size),
          std::string(nameOf(typeOf(queries.format.codes, graph.type)))};
}

Tensor Text::stored(const Operand& operand) const {
  const int bits = packedBits(operand.format.codes);
  const bool isOne = graph.keyLayout == KeyLayout::Packed || graph.keyLayout == KeyLayout::Chosen;
  const std::int64_t codes = operand.size - operand.tail;
  return {operand.name(),
          graph.pageSize || graph.hasSlots ? "C"
          : isOne                          ? "1"
                                           : "B",
          heads(operand.group),
          graph.pageSize ? std::to_string(*graph.pageSize) : "N",
          std::to_string(bits != 0 ? codes * bits / 8 : codes),
          std::string(nameOf(typeOf(operand.format.codes, graph.type)))};
}

Tensor Text::tail() const {
  return stored(keys).with({.name = "%k_tail",
                            .columns = std::to_string(keys.tail),
                            .element = std::string(nameOf(graph.type))});
}

Tensor Text::rowScales(const Operand& operand) const {
  const std::int64_t codes = operand.size - operand.tail;
  return stored(operand).with(
      {.name = operand.name("_scales"),
       .columns = std::to_string(codes / operand.format.groupSize.value_or(codes)),
       .element = std::string(nameOf(operand.format.scaleType))});
}

Tensor Text::fresh(const Operand& operand) const {
  return query().with({.name = operand.name("_new"),
                       .batch = packs(Rows::NewKeys) ? "1" : "B",
                       .heads = heads(operand.group),
                       .rows = graph.packsQueries && !graph.packsNewKeys ? "M" : "S",
                       .columns = std::to_string(operand.size),
                       .element = std::string(nameOf(graph.type))});
}

std::string Text::headScales(const Operand& operand) const {
  return fmt::format("[B, {}] {}", heads(operand.letter == 'v' ? values.group : keys.group),
                     nameOf(operand.format.scaleType));
}

std::string Text::blockScales(const Operand& operand) const {
  return fmt::format("[B, {}, {:c}] {}", heads(operand.group), std::toupper(operand.letter),
                     nameOf(operand.format.scaleType));
}

std::string Text::pageTable() const { return graph.hasSlots ? "[R, W] i32" : "[B, W] i32"; }

std::string Text::lists() const { return fmt::format("[B, {}, W] i32", heads(keys.group)); }

std::string Text::slopeTable() const {
  return fmt::format("[{}{}] f32", graph.slopesByRequest ? "B, " : "", heads(1));
}

std::string Text::sinkTable() const {
  return fmt::format("[{}] {}", heads(1), nameOf(graph.sinkType));
}

std::string Text::angleTable() const {
  return fmt::format("[P, {}] {}", rotarySize() / 2, nameOf(graph.angleType));
}

Text checkedText(const StandardGraph& graph) {
  if (!graph.isLatent && graph.headSize > kMaxHeadSize && graph.headSize <= kMaxLatentSize)
    refuse("the head size is {}; it must be from 1 to {}, or up to {} in a latent cache, whose "
           "values are a view of the keys' first columns",
           graph.headSize, kMaxHeadSize, kMaxLatentSize);
  const std::int64_t headSize =
      inRange("the head size", graph.headSize, graph.isLatent ? kMaxLatentSize : kMaxHeadSize);
  const std::int64_t valueSize =
      inRange("the value size", graph.valueSize.value_or(headSize), kMaxHeadSize);
  const std::int64_t keyGroup = inRange("the group size", graph.groupSize, kMaxGroupSize);
  const std::int64_t valueGroup = inRange("the group size of the values",
                                          graph.valueGroupSize.value_or(keyGroup), kMaxGroupSize);
  if (graph.type != DType::F16 && graph.type != DType::BF16 && graph.type != DType::F32)
    refuse("attention on {} is not supported; use f16, bf16 or f32", nameOf(graph.type));
  if (graph.type == DType::F32 &&
      (graph.hasInt8Products ||
       std::ranges::any_of(
           std::array{graph.queryFormat, graph.keyFormat, graph.valueFormat},
           [](const CacheFormat& x) { return x.codes != CacheFormat::Codes::Plain; })))
    refuse("codes can't be read as f32; use f16 or bf16");
  Text out{.graph = graph,
           .queries = {'q', graph.queryFormat, 1, headSize},
           .keys = {'k', graph.keyFormat, keyGroup, headSize, graph.tailSize.value_or(0)},
           .values = {'v', graph.valueFormat, valueGroup, valueSize},
           .queryHeads = inRange("the least common multiple of the group sizes",
                                 std::lcm(keyGroup, valueGroup), kMaxGroupSize)};
  checkPositions(graph);
  checkLayout(graph);
  checkChosen(out);
  checkRotary(graph);
  checkNarrow(out);
  checkGivenFormats(out);
  checkFormat(out.keys, "keys");
  if (graph.isLatent)
    checkLatent(out);
  else
    checkFormat(out.values, "values");
  return out;
}

Text openGraph(const StandardGraph& graph) {
  Text out = checkedText(graph);
  std::vector<std::string> inputs = tensorInputs(out);
  addScalars(out, inputs);
  if (graph.extraInputs) inputs.push_back(*graph.extraInputs);
  out.line("attn.graph @{}(", graph.name);
  out.line("    {})", fmt::to_string(fmt::join(inputs, ",\n    ")));
  out.line("    -> (out{}{}{}){}{} {{", graph.returnsLse ? ", lse" : "",
           graph.returnsKeyWeights ? ", key_weights" : "",
           graph.returnsMaxScores ? ", max_scores" : "", hints(out),
           graph.isBatchInvariant ? " batch_invariant" : "");
  return out;
}

} // namespace attnc::graph
