// An option at its default is left out, so a stored request keeps its meaning when a later release
// adds an option.
#include "runtime/bundle/RequestJson.h"

#include "runtime/OptionTable.h"
#include "runtime/bundle/Codec.h"
#include "runtime/bundle/StoredSchedule.h"

namespace attnc {
namespace {

struct Line {
  std::optional<std::string> text;
  std::optional<StandardGraph> attention;
  std::optional<MergeGraph> merge;
  std::optional<WriteGraph> write;
  std::vector<std::string> gradients;
  bool deterministic = false;
  std::string schedule;
};

struct Schema {
  static Names names(DType) { return typeNames(); }
  static Names names(auto choice) { return choicesOf(choice).names; }

  static void fields(Line& line, const auto& visit) {
    visit("text", line.text), visit("attention", line.attention), visit("merge", line.merge);
    visit("gradients", line.gradients), visit("deterministic", line.deterministic);
    visit("schedule", line.schedule), visit("write", line.write);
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

  static void fields(WriteGraph& graph, const auto& visit) {
    auto& [name, type, headSize, valueSize, keyFormat, valueFormat, isLatent, slotType] = graph;
    visit("dtype", type), visit("head_size", headSize), visit("value_size", valueSize);
    visit("key_format", keyFormat), visit("value_format", valueFormat);
    visit("latent", isLatent), visit("slot_dtype", slotType);
  }

  static void fields(StandardGraph& graph, const auto& visit) {
    forEachOption([&](const auto& option) { visit(option.name, graph.*option.field); });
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
  if (const auto* write = std::get_if<WriteGraph>(&request.graph)) line.write = *write;
  if (request.standard() != nullptr) line.attention = *request.standard();
  llvm::json::Value json = Json::encode(line);
  dropDefaults<Line>(json.getAsObject());
  dropDefaults<StandardGraph>(json.getAsObject()->getObject("attention"));
  dropDefaults<WriteGraph>(json.getAsObject()->getObject("write"));
  return jsonText(json);
}

KernelRequest parseRequest(std::string_view text) {
  Line line;
  Json::decodeFields(parseJsonObject(text), line);
  if (line.text.has_value() + line.attention.has_value() + line.merge.has_value() +
          line.write.has_value() !=
      1)
    refuse("a request has just one of 'attention', 'merge', 'write' and 'text'");
  if (line.deterministic && line.gradients.empty())
    refuse("'deterministic' is for a backward pass, but there are no 'gradients'");
  const bool isKnown = !line.text || !line.gradients.empty(); // a text may be of either direction
  const auto backward = isKnown ? std::optional(!line.gradients.empty()) : std::nullopt;
  KernelRequest request{line.text.value_or(""), line.gradients, line.deterministic,
                        upgradedSchedule(line.schedule, backward)};
  if (line.attention) {
    buildGraph(*line.attention);
    request.graph = *line.attention;
  } else if (line.merge) {
    buildMerge(*line.merge);
    request.graph = *line.merge;
  } else if (line.write) {
    buildWrite(*line.write);
    request.graph = *line.write;
  }
  return request;
}

} // namespace attnc
