#pragma once

#include <string_view>
#include <vector>

namespace attnc::cli {

/// Collects the names of the flags that were given, for a message that refuses them.
struct GivenFlags {
  std::vector<std::string_view> names;

  void add(std::string_view flag, const auto& given) {
    if (given) names.push_back(flag);
  }
  /// For a pair such as `--causal` and `--no-causal`.
  void add(std::string_view yes, std::string_view no, const auto& given) {
    add(given == true ? yes : no, given);
  }
};

} // namespace attnc::cli
