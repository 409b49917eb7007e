// What the runtime's tests share.
#pragma once

#include "tests/Catch.h"

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string>

#define CHECK_REFUSED(expression, words)                                                           \
  CHECK_THROWS_WITH(expression, Catch::Matchers::ContainsSubstring(words))
#define CHECK_CONTAINS(text, words)                                                                \
  CHECK_THAT(std::string(text), Catch::Matchers::ContainsSubstring(words))

namespace attnc::test {

/// Sets an environment variable, or with null unsets it, for a scope.
class ScopedVariable {
public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* previous = std::getenv(name)) previous_ = previous;
    set(value);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { set(previous_ ? previous_->c_str() : nullptr); }

private:
  void set(const char* value) const {
    value != nullptr ? setenv(name_, value, 1) : unsetenv(name_);
  }

  const char* name_;
  std::optional<std::string> previous_;
};

/// An empty folder that serves as the cache for a scope, in which ATTNC_GPU is unset.
struct PrivateCache {
  static std::filesystem::path makeFolder() {
    std::string name = std::filesystem::temp_directory_path() / "attnc-test-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("can't create " + name);
    return name;
  }
  ~PrivateCache() {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  }

  std::filesystem::path folder = makeFolder();
  ScopedVariable place{"ATTNC_CACHE_DIR", folder.c_str()};
  ScopedVariable size{"ATTNC_CACHE_SIZE", nullptr};
  ScopedVariable tuning{"ATTNC_TUNING", nullptr};
  ScopedVariable gpu{"ATTNC_GPU", nullptr};
};

/// Stands for device memory, which the host never reads.
inline void* fakeAddress(std::size_t slot, std::size_t offset = 0) {
  return reinterpret_cast<void*>(((slot + 1) << 40) + offset);
}

} // namespace attnc::test
