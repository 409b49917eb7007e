// A model's layers, and the keys that each kind of layer sees.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace attnc::cli {

class ConfigFields;

inline constexpr std::int64_t kMaxLayers = 4096;

struct LayerKind {
  std::string name; ///< as in `layer_types`: full_attention, sliding_attention, ...
  bool isKnown = true;
  std::optional<std::int64_t> reach; ///< of a window: the keys on either side of a query's own
  std::optional<std::int64_t> chunk;
};

struct ModelLayers {
  std::vector<LayerKind> kinds;   ///< in order of first appearance; at least one
  std::vector<std::size_t> order; ///< each layer's kind

  /// The kind that `--layer` names, by its name or by a layer's number. Throws Error.
  [[nodiscard]] const LayerKind& find(const std::string& layer) const;
};

ModelLayers layersOf(const ConfigFields& fields, bool causal);

} // namespace attnc::cli
