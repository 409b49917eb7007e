#pragma once

#include "compiler/Refuse.h"

#include <cstdlib>
#include <string_view>

namespace attnc {

/// An environment variable. One that is unset reads as empty.
inline std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// Throws Error for anything but 1, 0 and nothing.
inline bool isSwitchedOn(const char* name) {
  const std::string_view value = environment(name);
  if (!value.empty() && value != "0" && value != "1")
    refuse("{} is '{}'; use 1 or 0", name, printable(value));
  return value == "1";
}

} // namespace attnc
