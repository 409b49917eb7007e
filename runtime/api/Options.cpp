#include "runtime/api/Options.h"

#include "runtime/api/Boundary.h"

namespace attnc::api {
namespace {

std::optional<std::int64_t> unlessZero(std::int64_t value) {
  return value != 0 ? std::optional(value) : std::nullopt;
}

std::optional<std::string> unlessNull(const char* text) {
  return text != nullptr ? std::optional<std::string>(text) : std::nullopt;
}

bool isZero(attnc_dtype type) { return type.code == 0 && type.bits == 0 && type.lanes == 0; }

DType elementType(attnc_dtype type) {
  if (isZero(type)) return DType::BF16;
  if (const std::optional<DType> known = typeOf(type)) return *known;
  refuse("attention on dtype {} is not supported; use f16 or bf16", describe(type));
}

DType tableType(attnc_dtype type, std::string_view field) {
  if (isZero(type)) return DType::F32;
  if (const std::optional<DType> known = typeOf(type)) return *known;
  refuse("{} is {}; use f32, f16 or bf16", field, describe(type));
}

/// The C API numbers an enum's values as C++ does, from 0 to `Last`.
template <auto Last, std::int32_t LastInC>
decltype(Last) enumOf(std::int32_t value, std::string_view field, std::string_view family) {
  static_assert(static_cast<std::int32_t>(Last) == LastInC);
  if (value < 0 || value > LastInC)
    refuse("{} is {}; use one of the ATTNC_{}_* values", field, value, family);
  return static_cast<decltype(Last)>(value);
}

std::optional<std::int64_t> windowSide(const attnc_attention_options& options, std::int64_t side) {
  if (options.has_window == 0 && side != 0)
    refuse("a side of the window is {} but has_window is 0; set has_window to 1", side);
  return options.has_window != 0 && side != -1 ? std::optional(side) : std::nullopt;
}

CacheFormat formatOf(const attnc_cache_format& format) {
  return {
      .codes = enumOf<CacheFormat::Codes::Int4, ATTNC_CODES_INT4>(format.codes, "codes", "CODES"),
      .scales =
          enumOf<CacheFormat::Scales::Block, ATTNC_SCALES_BLOCK>(format.scales, "scales", "SCALES"),
      .groupSize = unlessZero(format.group_size),
      .scaleType = tableType(format.scale_dtype, "scale_dtype")};
}

} // namespace

StandardGraph readOptions(const attnc_attention_options* given) {
  const attnc_attention_options options =
      readVersioned(given, ATTNC_END_OF(attnc_attention_options, key_length_hint), "options");
  if (options.has_scale == 0 && options.scale != 0)
    refuse("scale is {} but has_scale is 0; set has_scale to 1", options.scale);
  return {.type = elementType(options.dtype),
          .headSize = options.head_size,
          .valueSize = unlessZero(options.value_size),
          .groupSize = unlessZero(options.group_size).value_or(1),
          .valueGroupSize = unlessZero(options.value_group_size),
          .causal = enumOf<Causal::BottomRight, ATTNC_CAUSAL_BOTTOM_RIGHT>(options.causal, "causal",
                                                                           "CAUSAL"),
          .scale = options.has_scale != 0 ? std::optional(options.scale) : std::nullopt,
          .returnsLse = options.return_lse != 0,
          .alignsBottomRight = options.align_bottom_right != 0,
          .windowLeft = windowSide(options, options.window_left),
          .windowRight = windowSide(options, options.window_right),
          .chunkSize = unlessZero(options.chunk_size),
          .rotary = enumOf<Rotary::Interleaved, ATTNC_ROTARY_INTERLEAVED>(options.rotary, "rotary",
                                                                          "ROTARY"),
          .rotarySize = unlessZero(options.rotary_size),
          .softCap = options.softcap != 0 ? std::optional(options.softcap) : std::nullopt,
          .alibi = options.alibi != 0,
          .scoreFormula = unlessNull(options.score_formula),
          .maskFormula = unlessNull(options.mask_formula),
          .sinks = options.sinks != 0,
          .dropout = options.dropout != 0 ? std::optional(options.dropout) : std::nullopt,
          .slopesByRequest = options.slopes_by_request != 0,
          .sinkType = tableType(options.sink_dtype, "sink_dtype"),
          .angleType = tableType(options.angle_dtype, "angle_dtype"),
          .extraInputs = unlessNull(options.extra_inputs),
          .scoreRegion = unlessNull(options.score_region),
          .maskRegion = unlessNull(options.mask_region),
          .keyLayout = enumOf<KeyLayout::Packed, ATTNC_KEYS_PACKED>(options.key_layout,
                                                                    "key_layout", "KEYS"),
          .pageSize = unlessZero(options.page_size),
          .keyLengths = enumOf<KeyLengths::Same, ATTNC_LENGTHS_SAME>(options.key_lengths,
                                                                     "key_lengths", "LENGTHS"),
          .hasSlots = options.slots != 0,
          .hasLeftPads = options.left_pads != 0,
          .packsQueries = options.packed_queries != 0,
          .keyFormat = formatOf(options.key_format),
          .valueFormat = formatOf(options.value_format),
          .appends = options.append != 0,
          .holdsQueryPositions = options.hold_query_positions != 0,
          .isLatent = options.latent != 0,
          .returnsKeyWeights = options.return_key_weights != 0,
          .isBatchInvariant = options.batch_invariant != 0,
          .queryFormat = formatOf(options.query_format),
          .hasInt8Products = options.int8_products != 0,
          .batchHint = unlessZero(options.batch_hint),
          .headsHint = unlessZero(options.heads_hint),
          .queryLengthHint = unlessZero(options.query_length_hint),
          .keyLengthHint = unlessZero(options.key_length_hint)};
}

MergeGraph readOptions(const attnc_merge_options* given) {
  const attnc_merge_options options =
      readVersioned(given, ATTNC_END_OF(attnc_merge_options, value_size), "options");
  return {.type = elementType(options.dtype),
          .valueSize = options.value_size,
          .parts = unlessZero(options.parts).value_or(2)};
}

} // namespace attnc::api
