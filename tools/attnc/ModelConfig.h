// What a Hugging Face config.json says about a model's attention.
#pragma once

#include "tools/attnc/ModelLayers.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace attnc::cli {

inline constexpr std::size_t kMaxConfigBytes = std::size_t{4} << 20;

struct ModelAttention {
  std::int64_t heads = 0;
  std::int64_t kvHeads = 0;
  std::int64_t headDim = 0;
  std::int64_t valueDim = 0;
  std::string dtype;           ///< as the config spells it, or empty
  std::optional<bool> causal;  ///< empty where the config doesn't tell
  bool encoderDecoder = false; ///< then the fields describe the encoder's self-attention
  std::optional<double> scale; ///< where the model has its own
  /// MLA caches one latent of this size for each token, and a rotary part beside it.
  std::optional<std::int64_t> latentDim;
  std::int64_t rotaryDim = 0;

  ModelLayers layers;
  std::optional<double> softCap;
  bool alibi = false;
  bool scalesAlibi = false; ///< it adds the bias before the scale
  bool sinks = false;
  /// What no standard graph does, in words, such as "a relative position bias".
  std::vector<std::string> otherFeatures;
};

/// `path` is a config.json, or a folder that holds one.
ModelAttention readModelConfig(const std::string& path);

} // namespace attnc::cli
