// The layers whose queries choose their keys: which they are, and how long their lists are.
#pragma once

#include "tools/attnc/model/ModelAttention.h"

namespace attnc::cli {

inline constexpr const char* kIndexed = "indexed_attention";

/// The kind of a layer that chooses its keys, from its name in the config. Empty for a dense one.
std::string choosingKindOf(const std::string& name, const ConfigFields& fields);

/// `dense` is what attentionOf gives. Empty where the fields don't tell. Throws Error.
std::optional<KeyLists> listsOf(const std::string& kind, const ModelAttention& dense,
                                const ConfigFields& fields);

/// The layers' names, where a family has its own way to give them without `layer_types`.
std::vector<std::string> sparseLayerNames(const ConfigFields& fields, std::int64_t count);

} // namespace attnc::cli
