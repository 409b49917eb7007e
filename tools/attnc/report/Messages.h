// How the tool speaks to its user: refusals, notes, and the numbers and names in them.
#pragma once

#include "compiler/Refuse.h"

#include <fmt/format.h>

#include <cstdio>
#include <string>
#include <string_view>

namespace attnc::cli {

/// Tells the user, on standard error, of something that doesn't end the command.
inline void note(std::string_view text) {
  std::fputs(fmt::format("attnc: note: {}\n", text).c_str(), stderr);
}

inline std::string formatSeconds(double seconds) {
  if (seconds >= 1) return fmt::format("{:.2f} s", seconds);
  return seconds >= 1e-3 ? fmt::format("{:.2f} ms", seconds * 1e3)
                         : fmt::format("{:.1f} us", seconds * 1e6);
}

inline std::string formatBytes(double bytes) {
  if (bytes < 1024) return fmt::format("{:.0f} bytes", bytes);
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    bytes /= 1024;
    if (bytes < 1024)
      return fmt::format("{:.{}f} {}", bytes, bytes == static_cast<int>(bytes) ? 0 : 1, unit);
  }
  return fmt::format("{:.4g} TiB", bytes / 1024);
}

} // namespace attnc::cli
