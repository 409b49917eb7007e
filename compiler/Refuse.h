#pragma once

#include "compiler/Error.h"

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace attnc {

/// Throws Error (InvalidArgument). Kept out of line, since its callers are on the launch path.
template <typename... Values>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(std::string_view format,
                                                   const Values&... values) {
  throw Error(Error::Kind::InvalidArgument, fmt::format(fmt::runtime(format), values...));
}

/// Gives `value`, if it is from 1 to `limit`.
inline std::int64_t inRange(std::string_view what, std::int64_t value, std::int64_t limit) {
  if (value < 1 || value > limit) refuse("{} is {}; it must be from 1 to {}", what, value, limit);
  return value;
}

/// A name from a file, cut short and free of control characters.
inline std::string printable(std::string_view name, std::size_t longest = 64) {
  std::string result(name.substr(0, longest));
  for (char& c : result)
    if (c < ' ' || c > '~') c = '?';
  return name.size() > longest ? result + "..." : result;
}

} // namespace attnc
