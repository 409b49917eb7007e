// Seeded choices. ATTNC_TEST_SEED sets the first seed of each random test, and ATTNC_TEST_COUNT how
// many seeds it tries.
#pragma once

#include "runtime/Environment.h"

#include <cstdint>
#include <initializer_list>
#include <random>
#include <string>

namespace attnc::test {

inline int numberFromEnvironment(const char* name, int otherwise) {
  const std::string text(environment(name));
  return text.empty() ? otherwise : std::stoi(text);
}

inline int firstSeed() { return numberFromEnvironment("ATTNC_TEST_SEED", 0); }
inline int endSeed(int usualCount) {
  return firstSeed() + numberFromEnvironment("ATTNC_TEST_COUNT", usualCount);
}

class Random {
public:
  explicit Random(int seed) : engine_(seed) {}

  /// Includes both ends.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(high - low + 1));
  }
  bool oneIn(std::int64_t count) { return between(1, count) == 1; }
  template <typename T> T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

private:
  std::mt19937_64 engine_;
};

} // namespace attnc::test
