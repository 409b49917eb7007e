// What is fuzzed, under libFuzzer and in the seeded test alike.
#pragma once

#include "compiler/Error.h"

#include <string>
#include <string_view>
#include <vector>

namespace attnc::fuzz {

struct Target {
  /// Whether the input was accepted; false for a clean refusal. Anything thrown is a bug.
  bool (*accepts)(std::string_view input);
  std::vector<std::string> seeds; ///< all accepted
  std::vector<std::string> words; ///< worth trying, besides those of the seeds
};

/// A formula is refused with a caret, or gives a graph that verifies.
Target formulaTarget();

/// IR of any stage is refused, or prints as IR that parses, and is lowered and emitted.
Target graphTarget();

/// A bundle is refused, or its plans launch on the mock driver. Damage to one is always refused.
Target bundleTarget();

/// A line of a recorded list is refused, or is written again as a line with the same key.
Target listTarget();

/// An entry of the cache reads as missing, or as what was stored.
Target cacheTarget();

/// A tuning file is read with or without a notice, and takes a new winner unless it is newer.
Target tuningTarget();

/// A safetensors file is refused, or its tensors load.
Target safetensorsTarget();

/// A config.json is refused, or has a whole number of query heads for each key head.
Target configTarget();

/// Whether `step` ran without a refusal.
template <typename Step> bool passes(const Step& step) {
  try {
    step();
    return true;
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::Internal) throw;
    return false;
  }
}

} // namespace attnc::fuzz
