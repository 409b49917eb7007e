// One-line formulas for masks and scores: Python expressions over s, b, h, i, j, M and N, turned
// into the ops of a stage 1 region. Runs no MLIR.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace attnc::formula {

inline constexpr std::size_t kMaxBytes = 4096;
inline constexpr int kMaxNesting = 32; ///< of brackets, calls, prefix operators, powers and `else`
inline constexpr std::size_t kMaxOps = 512;

/// A score's region has %s.
enum class Role : std::uint8_t { Mask, Score };

/// Gives the region's value for `b`, `h`, `i`, `j`, `M` or `N`: an i32 from 0 to kMaxSize.
using Names = std::function<std::string(char)>;

/// The region's lines: the formula as a comment, its ops, and the attn.yield. Each value that they
/// define has a name that ends in `_` and a number. Throws Error, with a caret under the mistake.
std::vector<std::string> translate(std::string_view text, Role role, const Names& names);

} // namespace attnc::formula
