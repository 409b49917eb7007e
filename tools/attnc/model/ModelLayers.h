// A model's layers, and the attention of each kind.
#pragma once

#include "tools/attnc/model/ModelAttention.h"

namespace attnc::cli {

inline constexpr std::int64_t kMaxLayers = 4096;

struct LayerKind {
  std::string name; ///< as in `layer_types`: full_attention, sliding_attention, ...
  std::optional<ModelAttention> attention; ///< empty where no standard graph describes it
  bool hasSoftmax = true;                  ///< unlike a recurrence, a convolution or an MLP
  /// In place of `attention`, where the queries choose keys and the config doesn't tell how many.
  std::optional<ModelAttention> withoutLists;

  [[nodiscard]] bool choosesKeys() const { return attention && attention->lists; }
};

struct ModelLayers {
  std::vector<LayerKind> kinds;   ///< in order of first appearance; at least one
  std::vector<std::size_t> order; ///< each layer's kind; empty where the config doesn't list them

  /// The kind that `--layer` names, by its name or by a layer's number. Throws Error.
  [[nodiscard]] const LayerKind& find(const std::string& layer) const;

  /// Whether the queries of some layer do.
  [[nodiscard]] bool chooseKeys() const;
};

ModelLayers layersOf(const ConfigFields& fields);

} // namespace attnc::cli
