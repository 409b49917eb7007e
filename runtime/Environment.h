#pragma once

#include <cstdlib>
#include <string_view>

namespace attnc {

/// An environment variable. One that is unset reads as empty.
inline std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

} // namespace attnc
