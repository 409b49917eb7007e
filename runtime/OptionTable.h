// The one list of the standard graph's options. From it the C API reads its struct, a request is
// stored and keyed, and a kernel is named. docs/extending.md has the steps to add one.
#pragma once

#include "compiler/frontend/standard/StandardGraph.h"
#include "runtime/include/attnc/attnc.h"

#include <string_view>
#include <utility>
#include <vector>

namespace attnc {

struct OptionTraits {
  /// What a kernel's name gains where the option is set. The words come in the table's order.
  std::string_view word;
  /// Its value is only the default of the scalar of the same name, so one kernel serves all values.
  bool isScalar = false;
  /// It reads a query's position, which `align_bottom_right` moves.
  bool readsPositions = false;
};

template <typename InC, typename Value> struct Option {
  const char* name; ///< as in attnc.h. Stored requests hold it, so it never changes
  InC attnc_attention_options::* inC;
  Value StandardGraph::* field;
  OptionTraits traits = {};
};

/// Calls `visit` with each Option.
constexpr void forEachOption(auto visit) {
  using C = attnc_attention_options;
  using G = StandardGraph;
  const auto row = [&](const char* name, auto inC, auto field, OptionTraits traits = {}) {
    visit(Option{name, inC, field, traits});
  };
  row("dtype", &C::dtype, &G::type);
  row("head_size", &C::head_size, &G::headSize);
  row("value_size", &C::value_size, &G::valueSize);
  row("group_size", &C::group_size, &G::groupSize);
  row("value_group_size", &C::value_group_size, &G::valueGroupSize);
  row("scale", &C::scale, &G::scale, {.isScalar = true});

  row("causal", &C::causal, &G::causal, {.word = "causal"});
  row("align_bottom_right", &C::align_bottom_right, &G::alignsBottomRight);
  constexpr OptionTraits kWindow{.word = "window", .isScalar = true, .readsPositions = true};
  row("window_left", &C::window_left, &G::windowLeft, kWindow);
  row("window_right", &C::window_right, &G::windowRight, kWindow);
  row("chunk_size", &C::chunk_size, &G::chunkSize, {.word = "chunked", .readsPositions = true});
  row("rotary", &C::rotary, &G::rotary, {.word = "rope", .readsPositions = true});
  row("rotary_size", &C::rotary_size, &G::rotarySize);
  row("angle_dtype", &C::angle_dtype, &G::angleType);
  row("softcap", &C::softcap, &G::softCap, {.word = "softcap", .isScalar = true});
  row("alibi", &C::alibi, &G::alibi, {.word = "alibi", .readsPositions = true});
  row("slopes_by_request", &C::slopes_by_request, &G::slopesByRequest);
  constexpr OptionTraits kScore{.word = "scored", .readsPositions = true};
  row("score_formula", &C::score_formula, &G::scoreFormula, kScore);
  row("score_region", &C::score_region, &G::scoreRegion, kScore);
  constexpr OptionTraits kMask{.word = "masked", .readsPositions = true};
  row("mask_formula", &C::mask_formula, &G::maskFormula, kMask);
  row("mask_region", &C::mask_region, &G::maskRegion, kMask);
  row("extra_inputs", &C::extra_inputs, &G::extraInputs);
  row("sinks", &C::sinks, &G::sinks, {.word = "sinks"});
  row("sink_dtype", &C::sink_dtype, &G::sinkType);
  row("dropout", &C::dropout, &G::dropout, {.word = "dropout", .isScalar = true});

  row("key_layout", &C::key_layout, &G::keyLayout); // nameOf has a word for each layout
  row("packed_queries", &C::packed_queries, &G::packsQueries, {.word = "varlen"});
  row("used_queries", &C::used_queries, &G::hasUsedQueries);
  row("used_keys", &C::used_keys, &G::hasUsedKeys);
  row("page_size", &C::page_size, &G::pageSize);
  row("key_lengths", &C::key_lengths, &G::keyLengths);
  row("slots", &C::slots, &G::hasSlots);
  row("left_pads", &C::left_pads, &G::hasLeftPads);
  row("key_format", &C::key_format, &G::keyFormat, {.word = "quantized"});
  row("value_format", &C::value_format, &G::valueFormat);
  row("query_format", &C::query_format, &G::queryFormat, {.word = "fp8"});
  row("int8_products", &C::int8_products, &G::hasInt8Products, {.word = "int8"});
  row("append", &C::append, &G::appends, {.word = "append"});
  row("append_codes", &C::append_codes, &G::appendsCodes);
  row("packed_new_keys", &C::packed_new_keys, &G::packsNewKeys);
  row("hold_query_positions", &C::hold_query_positions, &G::holdsQueryPositions);
  row("latent", &C::latent, &G::isLatent, {.word = "latent"});
  row("tail_size", &C::tail_size, &G::tailSize);
  row("like_flash_mla", &C::like_flash_mla, &G::isLikeFlashMla);
  row("return_max_scores", &C::return_max_scores, &G::returnsMaxScores);
  row("batch_invariant", &C::batch_invariant, &G::isBatchInvariant);
  row("return_key_weights", &C::return_key_weights, &G::returnsKeyWeights);
  row("return_lse", &C::return_lse, &G::returnsLse, {.word = "lse"});

  row("batch_hint", &C::batch_hint, &G::batchHint);
  row("heads_hint", &C::heads_hint, &G::headsHint);
  row("query_length_hint", &C::query_length_hint, &G::queryLengthHint);
  row("key_length_hint", &C::key_length_hint, &G::keyLengthHint);
}

/// The values of an option that is an enum, which C and C++ number alike from 0.
struct Choices {
  std::string_view prefix;             ///< of the constants in attnc.h
  std::vector<std::string_view> names; ///< stored requests hold them, so they never change
};

inline Choices choicesOf(Causal) {
  static_assert(static_cast<int>(Causal::BottomRight) == ATTNC_CAUSAL_BOTTOM_RIGHT);
  return {"ATTNC_CAUSAL", {"none", "top-left", "bottom-right"}};
}
inline Choices choicesOf(Rotary) {
  static_assert(static_cast<int>(Rotary::Interleaved) == ATTNC_ROTARY_INTERLEAVED);
  return {"ATTNC_ROTARY", {"none", "half", "interleaved"}};
}
inline Choices choicesOf(KeyLayout) {
  static_assert(static_cast<int>(KeyLayout::Chosen) == ATTNC_KEYS_CHOSEN);
  return {"ATTNC_KEYS", {"dense", "cache", "paged", "packed", "chosen"}};
}
inline Choices choicesOf(KeyLengths) {
  static_assert(static_cast<int>(KeyLengths::Same) == ATTNC_LENGTHS_SAME);
  return {"ATTNC_LENGTHS", {"each", "offsets", "same"}};
}
inline Choices choicesOf(CacheFormat::Codes) {
  static_assert(static_cast<int>(CacheFormat::Codes::Int4) == ATTNC_CODES_INT4);
  return {"ATTNC_CODES", {"plain", "e4m3", "e5m2", "int8", "int6", "int4"}};
}
inline Choices choicesOf(CacheFormat::Scales) {
  static_assert(static_cast<int>(CacheFormat::Scales::Block) == ATTNC_SCALES_BLOCK);
  return {"ATTNC_SCALES", {"none", "tensor", "head", "token", "group", "block"}};
}

// A field with no row would be ignored by the C API, or left out of a kernel's key.
namespace detail {

constexpr std::size_t kOptionCount = [] {
  std::size_t count = 0;
  forEachOption([&](const auto&) { ++count; });
  return count;
}();

template <std::size_t> struct AnyField {
  template <typename T> operator T() const&;
};

template <typename Struct, std::size_t... Index>
constexpr bool hasFields(std::index_sequence<Index...>) {
  constexpr bool kTakesAll = requires { Struct{AnyField<Index>()...}; };
  constexpr bool kTakesMore = requires { Struct{AnyField<Index>()..., AnyField<0>()}; };
  return kTakesAll && !kTakesMore;
}

static_assert(hasFields<StandardGraph>(std::make_index_sequence<kOptionCount + 1>()),
              "each field but `name` needs a row in forEachOption");
static_assert(hasFields<attnc_attention_options>(std::make_index_sequence<kOptionCount + 4>()),
              "each field but struct_size, has_scale, has_window and reserved needs a row");

} // namespace detail

} // namespace attnc
