// The families of models whose attention is verified against Transformers, and how each reads its
// config. families.txt lists them.
#pragma once

#include <llvm/Support/JSON.h>

#include <optional>
#include <string>
#include <vector>

namespace attnc::cli {

struct ModelFamily {
  std::string name;       ///< its `model_type`
  std::string inner;      ///< of a composite model: its language model's, where the config has none
  bool mayBeFlat = false; ///< that model's fields may lie at the top level

  std::vector<std::string> reads;    ///< the family ignores all other fields
  std::vector<std::string> required; ///< those whose default the reader can't work out
  /// Other names of fields, each with the field that it overrides.
  std::vector<std::pair<std::string, std::string>> aliases;
  llvm::json::Object defaults;
  llvm::json::Object implied; ///< what its code does with no field to say so
  llvm::json::Object pinned;  ///< fields that change its attention, and the one verified value
  llvm::json::Object barred;  ///< likewise, and the one value that isn't verified

  /// The fields that count, as one flat object, without the defaults.
  [[nodiscard]] llvm::json::Object fieldsIn(const llvm::json::Object& config) const;

  /// Why this config is beyond what is verified, or nothing.
  [[nodiscard]] std::string doubtAbout(const llvm::json::Object& config) const;
};

std::optional<ModelFamily> findFamily(llvm::StringRef modelType);

} // namespace attnc::cli
