#pragma once

#include "compiler/Error.h"

#include <fmt/format.h>

#include <string_view>

namespace attnc {

/// Throws Error (InvalidArgument). Kept out of line, since its callers are on the launch path.
template <typename... Values>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(std::string_view format,
                                                   const Values&... values) {
  throw Error(Error::Kind::InvalidArgument, fmt::format(fmt::runtime(format), values...));
}

} // namespace attnc
