// Changes text a token or a line at a time, which gets past a parser far more often than changed
// bytes do.
#pragma once

#include "tests/fuzz/Targets.h"

#include <cstdint>
#include <map>
#include <random>

namespace attnc::fuzz {

class Mutator {
public:
  /// `target` must outlive it.
  explicit Mutator(const Target& target);

  /// Alike under every standard library.
  [[nodiscard]] std::string mutate(std::string_view text, std::mt19937_64& random) const;

private:
  void mutateOnce(std::string& text, std::mt19937_64& random) const;

  const Target& target_;
  std::map<char, std::vector<std::string_view>> words_; ///< by their class
};

} // namespace attnc::fuzz
