// What is fuzzed, under libFuzzer and in the seeded test alike.
#pragma once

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

} // namespace attnc::fuzz
