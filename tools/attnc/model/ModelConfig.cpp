#include "tools/attnc/model/ModelConfig.h"

#include "tools/attnc/inputs/Files.h"
#include "tools/attnc/model/ConfigFields.h"
#include "tools/attnc/model/ModelFamilies.h"

#include <llvm/Support/FileSystem.h>

namespace attnc::cli {
namespace {

using llvm::json::Object;

constexpr const char* kLanguageModel[] = {"text_config", "llm_config", "language_config",
                                          "thinker_config"};

/// A composite config's language model, else the config itself, as one flat object.
struct LanguageModel {
  explicit LanguageModel(Object whole) : config(std::move(whole)) {
    // Transformers loads such a config as a Ministral, unless it is part of another.
    if (config.getString("model_type") == "mistral" && config.get("layer_types") != nullptr)
      config["model_type"] = "ministral";
    enter("");
    while (!family || !family->inner.empty()) {
      const Object* nested = ConfigFields(config).object(kLanguageModel);
      if (nested == nullptr && family)
        nested = ConfigFields(family->defaults).object(kLanguageModel);
      if (nested == nullptr && !(family && family->mayBeFlat)) break;
      if (!family && hasHeads(ConfigFields(config)) && !hasHeads(ConfigFields(*nested))) break;
      if (family) doubt(family->doubtAbout(config));
      if (!family && !type.empty()) doubtType();
      if (nested != nullptr)
        config = Object(*nested);
      else
        config.erase("model_type");
      enter(family ? family->inner : "");
    }
    // MPT and DBRX list what they read there, and models derived from them have no entry.
    if (const Object* nested = ConfigFields(config).object({"attn_config"});
        nested != nullptr && !family)
      for (const auto& [key, value] : Object(*nested)) config.try_emplace(key, value);
    if (family && !family->inner.empty()) doubt("it has no 'text_config'"), family.reset();
    if (family)
      doubt(family->doubtAbout(config));
    else
      doubtType();
  }

  /// A composite model has defaults of its own for its usual language model.
  void enter(const std::string& usualType) {
    const ConfigFields fields(config);
    if (fields.has({"dtype", "torch_dtype"})) dtype = fields.text({"dtype", "torch_dtype"});
    type = fields.has({"model_type"}) ? fields.text({"model_type"}) : usualType;
    if (type != usualType) defaults.clear();
    family = findFamily(type);
    if (family)
      for (const auto& [key, value] : family->defaults) defaults.try_emplace(key, value);
  }

  void doubt(const std::string& why) {
    if (firstDoubt.empty()) firstDoubt = why;
  }

  void doubtType() {
    doubt(type.empty() ? "it has no 'model_type'"
                       : fmt::format("the family '{}' isn't verified", printable(type)));
  }

  Object config, defaults;
  std::string type, dtype, firstDoubt;
  std::optional<ModelFamily> family;
};

/// What differs in the decoder of a model that also has an encoder.
Object decoderSizesOf(const ConfigFields& fields) {
  Object sizes;
  if (fields.flag({"is_encoder_decoder"}) != true) return sizes;
  if (const auto heads = fields.size({"decoder_attention_heads"}))
    sizes["num_attention_heads"] = *heads;
  return sizes;
}

Model modelOf(const LanguageModel& language, ModelSide side) {
  const Object given =
      language.family ? language.family->fieldsIn(language.config) : language.config;
  const ConfigFields whole = ConfigFields(language.defaults).under(given);
  const Object sizes = side == ModelSide::Decoder ? decoderSizesOf(whole) : Object();
  const ConfigFields fields = whole.under(sizes);
  const Object implied = language.family ? language.family->implied : Object();
  Model model{.layers = layersOf(fields),
              .dtype = language.dtype,
              .encoderDecoder = fields.flag({"is_encoder_decoder"}) == true,
              .scalesAlibi = fields.flag({"scales_alibi"}) == true,
              .doubt = language.firstDoubt};
  const bool takesTopK = language.family ? fields.has({"index_topk"}) : model.layers.chooseKeys();
  model.otherFeatures = otherFeaturesOf(ConfigFields(language.config).under(implied), takesTopK);
  if (model.doubt.empty() && !model.otherFeatures.empty())
    model.doubt = "it has " + model.otherFeatures[0];
  // Where a family's code takes them by layer, it lists the field.
  if (const Object* overrides = ConfigFields(language.config).object({"per_layer_config"});
      model.doubt.empty() && overrides != nullptr && !overrides->empty() &&
      !fields.has({"per_layer_config"}))
    model.doubt = fmt::format("a '{}' isn't verified with 'per_layer_config'", language.type);
  return model;
}

} // namespace

Model readModelConfig(const std::string& path, ModelSide side) {
  const std::string file = llvm::sys::fs::is_directory(path) ? path + "/config.json" : path;
  const std::string text = readText(file, kMaxConfigBytes, "a model's config.json");
  try {
    return modelOf(LanguageModel(parseJsonObject(text)), side);
  } catch (const Error& error) {
    refuse("can't use the config {}: {}; fix it, or give --heads, --kv-heads and --head-dim in "
           "place of --model",
           displayName(file), error.what());
  }
}

} // namespace attnc::cli
