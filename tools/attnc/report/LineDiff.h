// Compares two texts by lines.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace attnc::cli {

struct DiffLine {
  char mark = ' '; ///< `+` for an added line, and `-` for a removed one
  std::string text;
};

/// Every line of both, in order. A line that only changed its indentation counts as kept.
std::vector<DiffLine> diffLines(std::string_view before, std::string_view after);

} // namespace attnc::cli
