#include "tools/attnc/report/LineDiff.h"

#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>

#include <algorithm>

namespace attnc::cli {
namespace {

/// Past this, only lines that are already side by side are matched.
constexpr std::size_t kMostPairs = std::size_t{1} << 25;

llvm::SmallVector<llvm::StringRef> linesOf(llvm::StringRef text) {
  llvm::SmallVector<llvm::StringRef> lines;
  text.split(lines, '\n', -1, /*KeepEmpty=*/false);
  return lines;
}

} // namespace

std::vector<DiffLine> diffLines(std::string_view before, std::string_view after) {
  const auto old = linesOf(before), now = linesOf(after);
  auto trimmed = [](auto lines) {
    for (llvm::StringRef& line : lines) line = line.ltrim();
    return lines;
  };
  const auto a = trimmed(old), b = trimmed(now);

  // The length of the longest common subsequence of a[i...] and b[j...].
  const std::size_t width = b.size() + 1;
  std::vector<std::uint16_t> common(a.size() * b.size() > kMostPairs ? 0 : (a.size() + 1) * width);
  auto at = [&](std::size_t i, std::size_t j) {
    return common.empty() ? 0 : common[i * width + j];
  };
  for (std::size_t i = a.size(); !common.empty() && i-- > 0;)
    for (std::size_t j = b.size(); j-- > 0;)
      common[i * width + j] =
          a[i] == b[j] ? at(i + 1, j + 1) + 1 : std::max(at(i + 1, j), at(i, j + 1));

  std::vector<DiffLine> lines;
  for (std::size_t i = 0, j = 0; i < a.size() || j < b.size();) {
    if (i < a.size() && j < b.size() && a[i] == b[j]) {
      lines.push_back({' ', now[j++].str()});
      ++i;
    } else if (j == b.size() || (i < a.size() && at(i + 1, j) >= at(i, j + 1))) {
      lines.push_back({'-', old[i++].str()});
    } else {
      lines.push_back({'+', now[j++].str()});
    }
  }
  return lines;
}

} // namespace attnc::cli
