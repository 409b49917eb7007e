// The attention of one layer of a model, from the fields of its config.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace attnc::cli {

class ConfigFields;

/// The keys that each query of a sparse layer sees.
struct KeyLists {
  std::int64_t keys = 0; ///< at most
  /// A list also has every compressed row, each of which stands for this many tokens.
  std::optional<std::int64_t> tokensPerRow;
  bool hasWindow = false; ///< of tokens, in one pool with the compressed rows

  [[nodiscard]] std::int64_t lengthAt(std::int64_t tokens) const {
    return keys + (tokensPerRow ? tokens / *tokensPerRow : 0);
  }

  bool operator==(const KeyLists&) const = default;
};

struct ModelAttention {
  std::int64_t heads = 0;
  std::int64_t kvHeads = 0;
  std::int64_t headDim = 0;
  std::int64_t valueDim = 0;
  std::optional<bool> causal;  ///< empty where the config doesn't tell
  std::optional<double> scale; ///< where the model has its own
  /// MLA caches one latent of this size for each token, and a rotary part beside it.
  std::optional<std::int64_t> latentDim;
  std::int64_t rotaryDim = 0;
  bool valuesAreKeys = false;

  std::optional<std::int64_t> reach; ///< of a window: the keys on either side of a query's own
  std::optional<std::int64_t> chunk;
  std::optional<KeyLists> lists; ///< they hold only visible keys, so there is then no mask
  std::optional<double> softCap;
  bool alibi = false;
  bool sinks = false;

  bool operator==(const ModelAttention&) const = default;
};

bool hasHeads(const ConfigFields& fields);

/// With the window and the chunks, which only some layers may take. Throws Error.
ModelAttention attentionOf(const ConfigFields& fields);

/// What the fields name that no standard graph does, in words: "a relative position bias".
/// `takesTopK` says that the layers account for `index_topk`.
std::vector<std::string> otherFeaturesOf(const ConfigFields& fields, bool takesTopK);

} // namespace attnc::cli
