// Options go by their names in attnc.h. One at its default is left out, so a stored request keeps
// its meaning when a later release adds an option. The structured bindings stop compiling when a
// struct gains a field, so none can be left out of a kernel's key.
#include "runtime/bundle/RequestJson.h"

#include "runtime/bundle/Codec.h"
#include "runtime/bundle/StoredSchedule.h"

namespace attnc {
namespace {

struct Line {
  std::optional<std::string> text;
  std::optional<StandardGraph> attention;
  std::optional<MergeGraph> merge;
  std::vector<std::string> gradients;
  bool deterministic = false;
  std::string schedule;
};

struct Schema {
  static Names names(DType) { return typeNames(); }
  static Names names(Causal) { return {"none", "top-left", "bottom-right"}; }
  static Names names(Rotary) { return {"none", "half", "interleaved"}; }
  static Names names(KeyLayout) { return {"dense", "cache", "paged", "packed"}; }
  static Names names(KeyLengths) { return {"each", "offsets", "same"}; }
  static Names names(CacheFormat::Codes) {
    return {"plain", "e4m3", "e5m2", "int8", "int6", "int4"};
  }
  static Names names(CacheFormat::Scales) {
    return {"none", "tensor", "head", "token", "group", "block"};
  }

  static void fields(Line& line, const auto& visit) {
    visit("text", line.text), visit("attention", line.attention), visit("merge", line.merge);
    visit("gradients", line.gradients), visit("deterministic", line.deterministic);
    visit("schedule", line.schedule);
  }

  static void fields(CacheFormat& format, const auto& visit) {
    auto& [codes, scales, groupSize, scaleType] = format;
    visit("codes", codes), visit("scales", scales), visit("group_size", groupSize);
    visit("scale_dtype", scaleType);
  }

  static void fields(MergeGraph& graph, const auto& visit) {
    auto& [name, type, valueSize, parts] = graph;
    visit("dtype", type), visit("value_size", valueSize), visit("parts", parts);
  }

  static void fields(StandardGraph& graph, const auto& visit) {
    auto& [name, type, headSize, valueSize, groupSize, valueGroupSize, causal, scale, returnsLse,
           alignsBottomRight, windowLeft, windowRight, chunkSize, rotary, rotarySize, softCap,
           alibi, scoreFormula, maskFormula, sinks, dropout, slopesByRequest, sinkType, angleType,
           extraInputs, scoreRegion, maskRegion, keyLayout, pageSize, keyLengths, hasSlots,
           hasLeftPads, packsQueries, keyFormat, valueFormat, appends, holdsQueryPositions,
           isLatent, returnsKeyWeights, isBatchInvariant, queryFormat, hasInt8Products, batchHint,
           headsHint, queryLengthHint, keyLengthHint] = graph;
    visit("dtype", type), visit("head_size", headSize), visit("value_size", valueSize);
    visit("group_size", groupSize), visit("value_group_size", valueGroupSize);
    visit("causal", causal), visit("scale", scale), visit("return_lse", returnsLse);
    visit("align_bottom_right", alignsBottomRight), visit("chunk_size", chunkSize);
    visit("window_left", windowLeft), visit("window_right", windowRight);
    visit("rotary", rotary), visit("rotary_size", rotarySize), visit("angle_dtype", angleType);
    visit("softcap", softCap), visit("alibi", alibi), visit("slopes_by_request", slopesByRequest);
    visit("score_formula", scoreFormula), visit("mask_formula", maskFormula);
    visit("sinks", sinks), visit("sink_dtype", sinkType), visit("dropout", dropout);
    visit("extra_inputs", extraInputs);
    visit("score_region", scoreRegion), visit("mask_region", maskRegion);
    visit("key_layout", keyLayout), visit("page_size", pageSize), visit("key_lengths", keyLengths);
    visit("slots", hasSlots), visit("left_pads", hasLeftPads);
    visit("packed_queries", packsQueries);
    visit("key_format", keyFormat), visit("value_format", valueFormat);
    visit("append", appends), visit("hold_query_positions", holdsQueryPositions);
    visit("latent", isLatent), visit("return_key_weights", returnsKeyWeights);
    visit("batch_invariant", isBatchInvariant);
    visit("query_format", queryFormat), visit("int8_products", hasInt8Products);
    visit("batch_hint", batchHint), visit("heads_hint", headsHint);
    visit("query_length_hint", queryLengthHint), visit("key_length_hint", keyLengthHint);
  }
};

using Json = Codec<Schema>;

template <typename T> void dropDefaults(llvm::json::Object* object) {
  static const llvm::json::Value defaults = Json::encode(T{});
  if (object == nullptr) return;
  for (const auto& [name, value] : *defaults.getAsObject())
    if (name.str() != "dtype" && name.str() != "head_size" && *object->get(name) == value)
      object->erase(name);
}

} // namespace

std::string lineOf(const KernelRequest& request) {
  Line line{.gradients = request.gradients,
            .deterministic = request.deterministic,
            .schedule = request.schedule};
  if (const auto* text = std::get_if<std::string>(&request.graph)) line.text = *text;
  if (const auto* merge = std::get_if<MergeGraph>(&request.graph)) line.merge = *merge;
  if (request.standard() != nullptr) line.attention = *request.standard();
  llvm::json::Value json = Json::encode(line);
  dropDefaults<Line>(json.getAsObject());
  dropDefaults<StandardGraph>(json.getAsObject()->getObject("attention"));
  return jsonText(json);
}

KernelRequest parseRequest(std::string_view text) {
  Line line;
  Json::decodeFields(parseJsonObject(text), line);
  if (line.text.has_value() + line.attention.has_value() + line.merge.has_value() != 1)
    refuse("a request has just one of 'attention', 'merge' and 'text'");
  if (line.deterministic && line.gradients.empty())
    refuse("'deterministic' is for a backward pass, but there are no 'gradients'");
  KernelRequest request{line.text.value_or(""), line.gradients, line.deterministic,
                        upgradedSchedule(line.schedule)};
  if (line.attention) {
    buildGraph(*line.attention);
    request.graph = *line.attention;
  } else if (line.merge) {
    buildMerge(*line.merge);
    request.graph = *line.merge;
  }
  return request;
}

} // namespace attnc
