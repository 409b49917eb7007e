#include "runtime/api/Options.h"

#include "runtime/OptionTable.h"
#include "runtime/api/Boundary.h"

namespace attnc::api {
namespace {

// Each `read` takes a field from C, where zero stands for the default that `value` already has.

template <typename Number, typename Value>
void read(std::string_view name, Number given, Value& value) {
  if (given == Number{}) return;
  if constexpr (std::is_enum_v<Value>) {
    const Choices choices = choicesOf(value);
    if (given < 0 || given >= std::ssize(choices.names))
      refuse("{} is {}; use one of the {}_* values", name, given, choices.prefix);
  }
  value = static_cast<Value>(given);
}

void read(std::string_view name, attnc_dtype given, DType& value) {
  if (given.code == 0 && given.bits == 0 && given.lanes == 0) return;
  const std::optional<DType> known = typeOf(given);
  if (!known && name == "dtype")
    refuse("attention on dtype {} is not supported; use f16, bf16 or f32", describe(given));
  if (!known)
    refuse("{} is {}; use {}", name, describe(given),
           name == "slot_dtype" ? "i32 or i64" : "f32, f16 or bf16");
  value = *known;
}

void read(std::string_view, const attnc_cache_format& given, CacheFormat& format) {
  read("codes", given.codes, format.codes);
  read("scales", given.scales, format.scales);
  read("group_size", given.group_size, format.groupSize);
  read("scale_dtype", given.scale_dtype, format.scaleType);
}

std::optional<std::int64_t> windowSide(const attnc_attention_options& options, std::int64_t side) {
  if (options.has_window == 0 && side != 0)
    refuse("a side of the window is {} but has_window is 0; set has_window to 1", side);
  return options.has_window != 0 && side != -1 ? std::optional(side) : std::nullopt;
}

} // namespace

StandardGraph readOptions(const attnc_attention_options* given) {
  const attnc_attention_options options =
      readVersioned(given, ATTNC_END_OF(attnc_attention_options, key_length_hint), "options");
  if (options.has_scale == 0 && options.scale != 0)
    refuse("scale is {} but has_scale is 0; set has_scale to 1", options.scale);
  const auto left = windowSide(options, options.window_left);
  const auto right = windowSide(options, options.window_right);

  StandardGraph graph{.headSize = 0}; // which has no default in C
  forEachOption(
      [&](const auto& option) { read(option.name, options.*option.inC, graph.*option.field); });
  // Zero is a value of these, so a flag says whether they are set.
  if (options.has_scale != 0) graph.scale = options.scale;
  graph.windowLeft = left;
  graph.windowRight = right;
  return graph;
}

MergeGraph readOptions(const attnc_merge_options* given) {
  const attnc_merge_options options =
      readVersioned(given, ATTNC_END_OF(attnc_merge_options, value_size), "options");
  MergeGraph graph{.valueSize = options.value_size};
  read("dtype", options.dtype, graph.type);
  read("parts", options.parts, graph.parts);
  return graph;
}

WriteGraph readOptions(const attnc_write_options* given) {
  const attnc_write_options options =
      readVersioned(given, ATTNC_END_OF(attnc_write_options, latent), "options");
  WriteGraph graph{.headSize = options.head_size};
  read("dtype", options.dtype, graph.type);
  read("slot_dtype", options.slot_dtype, graph.slotType);
  read("value_size", options.value_size, graph.valueSize);
  read("key_format", options.key_format, graph.keyFormat);
  read("value_format", options.value_format, graph.valueFormat);
  read("latent", options.latent, graph.isLatent);
  return graph;
}

} // namespace attnc::api
