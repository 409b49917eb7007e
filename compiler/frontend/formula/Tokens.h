// The words of a formula.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace attnc::formula {

struct Token {
  enum class Kind : std::uint8_t { Name, Number, Symbol, End }; ///< keywords are symbols
  Kind kind = Kind::End;
  std::string_view text; ///< lies in the formula
};

/// What is wrong with a formula. Never leaves `translate`.
struct Mistake : std::runtime_error {
  template <typename... Values>
  Mistake(std::string_view where, std::string_view format, const Values&... values)
      : std::runtime_error(fmt::format(fmt::runtime(format), values...)), place(where) {}
  std::string_view place; ///< lies in the formula
};

/// The last token is the End. Throws Mistake.
std::vector<Token> tokenize(std::string_view text);

} // namespace attnc::formula
