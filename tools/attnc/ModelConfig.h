// What a Hugging Face config.json says about a model's attention.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace attnc::cli {

inline constexpr std::size_t kMaxConfigBytes = std::size_t{4} << 20;

/// One of the model's kinds of layer, and what it adds to plain attention.
struct LayerKind {
  std::string name; ///< as in `layer_types`: full_attention, sliding_attention, ...
  std::optional<std::int64_t> window;
  std::optional<std::int64_t> chunk;
};

struct ModelAttention {
  std::int64_t heads = 0;
  std::int64_t kvHeads = 0;
  std::int64_t headDim = 0;
  std::int64_t valueDim = 0;
  std::string dtype;           ///< as the config spells it, or empty
  std::optional<bool> causal;  ///< empty where the config doesn't tell
  bool encoderDecoder = false; ///< then the fields describe the encoder's self-attention
  std::optional<double> scale; ///< where the model has its own

  std::vector<LayerKind> layerKinds; ///< at least one
  std::optional<double> softCap;
  bool alibi = false;
  bool sinks = false;
  std::vector<std::string> otherFeatures; ///< in words, such as "a relative position bias"
};

/// `path` is a config.json, or a folder that holds one.
ModelAttention readModelConfig(const std::string& path);

/// In words, all that the model does to its scores and the standard graph doesn't.
std::vector<std::string> featuresBeyondStandardGraph(const ModelAttention& model);

} // namespace attnc::cli
