// What a Hugging Face config.json says about a model's attention.
#pragma once

#include "tools/attnc/model/ModelLayers.h"

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace attnc::cli {

inline constexpr std::size_t kMaxConfigBytes = std::size_t{4} << 20;

/// Of a model that has both. Any other has one set of layers.
enum class ModelSide : std::uint8_t { Encoder, Decoder };

struct Model {
  ModelLayers layers;
  std::string dtype;           ///< as the config spells it, or empty
  bool encoderDecoder = false; ///< then the layers are those of one side
  bool scalesAlibi = false;    ///< it adds the bias before the scale
  /// Why the layers are only what the fields suggest. Empty for a verified family.
  std::string doubt;
  std::vector<std::string> otherFeatures; ///< as otherFeaturesOf gives them
};

/// `path` is a config.json, or a folder that holds one.
Model readModelConfig(const std::string& path, ModelSide side = ModelSide::Encoder);

} // namespace attnc::cli
