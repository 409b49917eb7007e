#include "compiler/Compiler.h"
#include "runtime/StandardGraph.h"
#include "runtime/api/Boundary.h"

using namespace attnc;

namespace {

std::optional<std::int64_t> unlessZero(std::int64_t value) {
  return value != 0 ? std::optional(value) : std::nullopt;
}

DType elementType(attnc_dtype type) {
  if (type.code == 0 && type.bits == 0 && type.lanes == 0) return DType::BF16;
  if (const std::optional<DType> known = api::typeOf(type)) return *known;
  refuse("attention on dtype {} is not supported; use f16 or bf16", api::describe(type));
}

Causal causalOf(std::int32_t causal) {
  switch (causal) {
  case ATTNC_CAUSAL_NONE: return Causal::None;
  case ATTNC_CAUSAL_TOP_LEFT: return Causal::TopLeft;
  case ATTNC_CAUSAL_BOTTOM_RIGHT: return Causal::BottomRight;
  default: refuse("causal is {}; use one of the ATTNC_CAUSAL_* values", causal);
  }
}

Rotary rotaryOf(std::int32_t rotary) {
  switch (rotary) {
  case ATTNC_ROTARY_NONE: return Rotary::None;
  case ATTNC_ROTARY_HALF: return Rotary::Half;
  case ATTNC_ROTARY_INTERLEAVED: return Rotary::Interleaved;
  default: refuse("rotary is {}; use one of the ATTNC_ROTARY_* values", rotary);
  }
}

std::optional<std::int64_t> windowSide(const attnc_attention_options& options, std::int64_t side) {
  if (options.has_window == 0 && side != 0)
    refuse("a side of the window is {} but has_window is 0; set has_window to 1", side);
  return options.has_window != 0 && side != -1 ? std::optional(side) : std::nullopt;
}

std::optional<std::string> unlessNull(const char* text) {
  return text != nullptr ? std::optional<std::string>(text) : std::nullopt;
}

StandardGraph standardGraph(const attnc_attention_options& options) {
  if (options.has_scale == 0 && options.scale != 0)
    refuse("scale is {} but has_scale is 0; set has_scale to 1", options.scale);
  return {.type = elementType(options.dtype),
          .headSize = options.head_size,
          .valueSize = unlessZero(options.value_size),
          .groupSize = unlessZero(options.group_size).value_or(1),
          .valueGroupSize = unlessZero(options.value_group_size),
          .causal = causalOf(options.causal),
          .scale = options.has_scale != 0 ? std::optional(options.scale) : std::nullopt,
          .returnsLse = options.return_lse != 0,
          .alignsBottomRight = options.align_bottom_right != 0,
          .windowLeft = windowSide(options, options.window_left),
          .windowRight = windowSide(options, options.window_right),
          .chunkSize = unlessZero(options.chunk_size),
          .rotary = rotaryOf(options.rotary),
          .rotarySize = unlessZero(options.rotary_size),
          .softCap = options.softcap != 0 ? std::optional(options.softcap) : std::nullopt,
          .alibi = options.alibi != 0,
          .scoreFormula = unlessNull(options.score_formula),
          .maskFormula = unlessNull(options.mask_formula),
          .sinks = options.sinks != 0,
          .batchHint = unlessZero(options.batch_hint),
          .headsHint = unlessZero(options.heads_hint),
          .queryLengthHint = unlessZero(options.query_length_hint),
          .keyLengthHint = unlessZero(options.key_length_hint)};
}

} // namespace

int64_t attnc_length_class(int64_t length) { return lengthClass(length); }

attnc_status attnc_graph_create_attention(const attnc_attention_options* options,
                                          attnc_graph** graph) {
  return api::guarded([&] {
    attnc_graph*& result = api::resultIn(graph, "graph");
    const attnc_attention_options read = api::readVersioned(
        options, ATTNC_END_OF(attnc_attention_options, key_length_hint), "options");
    result = new attnc_graph{buildGraph(standardGraph(read)), "attention"};
  });
}

attnc_status attnc_graph_parse(const char* text, size_t size, const char* file_name,
                               attnc_graph** graph) {
  return api::guarded([&] {
    attnc_graph*& result = api::resultIn(graph, "graph");
    const std::string_view source(&api::required(text, "text"), size);
    const char* name = file_name != nullptr ? file_name : "graph";
    Program::parse(source, name);
    result = new attnc_graph{std::string(source), name};
  });
}

const char* attnc_graph_text(const attnc_graph* graph) {
  return graph != nullptr ? graph->text.c_str() : "";
}

void attnc_graph_destroy(attnc_graph* graph) { delete graph; }
