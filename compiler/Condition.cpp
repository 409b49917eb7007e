#include "compiler/Condition.h"

#include "compiler/Error.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <set>

namespace attnc {
namespace {

constexpr int kMaxNesting = 64;
constexpr std::size_t kLongestQuote = 200;

bool isWordCharacter(unsigned char c) { return std::isalnum(c) != 0 || c == '_'; }

/// Python's `%`, whose result has the divisor's sign.
double remainderOf(double a, double b) {
  const double rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/// Computes a condition as it reads it, in doubles, and allocates nothing.
///
///     condition ::= sum (`==` | `!=` | `<=` | `>=` | `<` | `>`) sum
///     sum       ::= product ((`+` | `-`) product)*
///     product   ::= operand ((`*` | `//` | `/` | `%`) operand)*
///     operand   ::= number | symbol | `%` scalar | `-` operand | `(` sum `)` | `abs(` sum `)`
///                 | (`min` | `max` | `pow`) `(` sum `,` sum `)`
class Evaluation {
public:
  /// `seen`, if there is one, gets `name = value` for each name that the condition uses.
  Evaluation(std::string_view text, const Signature& signature,
             std::span<const std::int64_t> symbols, std::span<const double> scalars,
             std::set<std::string>* seen = nullptr)
      : text_(text), rest_(text), signature_(signature), symbols_(symbols), scalars_(scalars),
        seen_(seen) {}

  bool holds() {
    const bool outcome = comparison();
    skipSpaces();
    if (!rest_.empty()) fail("expected its end; give each comparison a string of its own");
    return outcome;
  }

private:
  [[noreturn]] void fail(std::string_view reason) const {
    throw Error(Error::Kind::InvalidGraph, fmt::format("in the condition {:?}, at character {}: {}",
                                                       text_.substr(0, kLongestQuote),
                                                       text_.size() - rest_.size() + 1, reason));
  }

  void skipSpaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size())); }

  bool take(std::string_view token) {
    skipSpaces();
    if (rest_.substr(0, token.size()) != token) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  double sumUpTo(std::string_view token) {
    const double value = sum();
    if (!take(token)) fail(fmt::format("expected '{}'", token));
    return value;
  }

  bool comparison() {
    const double left = sum();
    if (take("==")) return left == sum();
    if (take("!=")) return left != sum();
    if (take("<=")) return left <= sum();
    if (take(">=")) return left >= sum();
    if (take("<")) return left < sum();
    if (take(">")) return left > sum();
    fail("expected one of ==, !=, <, <=, > and >=");
  }

  double sum() {
    for (double value = product();;)
      if (take("+"))
        value += product();
      else if (take("-"))
        value -= product();
      else
        return value;
  }

  double product() {
    for (double value = operand();;)
      if (take("*"))
        value *= operand();
      else if (take("//"))
        value = std::floor(value / operand());
      else if (take("/"))
        value /= operand();
      else if (take("%"))
        value = remainderOf(value, operand());
      else
        return value;
  }

  double operand() {
    if (++nesting_ > kMaxNesting) fail("it nests too deeply");
    const double value = take("-") ? -operand() : take("(") ? sumUpTo(")") : leafOrCall();
    --nesting_;
    return value;
  }

  double leafOrCall() {
    if (take("abs(")) return std::abs(sumUpTo(")"));
    for (const std::string_view call : {"min(", "max(", "pow("}) {
      if (!take(call)) continue;
      const double a = sumUpTo(",");
      const double b = sumUpTo(")");
      return call == "min(" ? std::min(a, b) : call == "max(" ? std::max(a, b) : std::pow(a, b);
    }
    if (take("%")) return named(signature_.scalars, scalars_, "scalar", "%");
    if (rest_.empty() || std::isdigit(static_cast<unsigned char>(rest_.front())) == 0)
      return named(signature_.symbols, symbols_, "size", "");
    double number = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    if (error != std::errc()) fail("the number is out of range");
    rest_.remove_prefix(end - rest_.data());
    return number;
  }

  template <typename Declared, typename Values>
  double named(const Declared& declared, const Values& values, std::string_view kind,
               std::string_view prefix) {
    const std::string_view name = rest_.substr(
        0, std::find_if_not(rest_.begin(), rest_.end(), isWordCharacter) - rest_.begin());
    if (name.empty()) fail("expected a number, a size such as M, or a scalar such as %scale");
    const auto found =
        std::find_if(declared.begin(), declared.end(), [&](auto& x) { return x.name == name; });
    if (found == declared.end()) fail(fmt::format("the graph has no {} '{}'", kind, name));
    rest_.remove_prefix(name.size());
    const auto value = values[found - declared.begin()];
    if (seen_ != nullptr) seen_->insert(fmt::format("{}{} = {}", prefix, name, value));
    return static_cast<double>(value);
  }

  std::string_view text_, rest_;
  const Signature& signature_;
  std::span<const std::int64_t> symbols_;
  std::span<const double> scalars_;
  std::set<std::string>* seen_;
  int nesting_ = 0;
};

} // namespace

void verifyConditions(const Signature& signature) {
  const std::vector<std::int64_t> symbols(signature.symbols.size(), 1);
  const std::vector<double> scalars(signature.scalars.size(), 1);
  for (const std::string& condition : signature.conditions)
    Evaluation(condition, signature, symbols, scalars).holds();
}

void checkConditions(const Signature& signature, std::span<const std::int64_t> symbols,
                     std::span<const double> scalars) {
  for (const std::string& condition : signature.conditions) {
    if (Evaluation(condition, signature, symbols, scalars).holds()) continue;
    std::set<std::string> seen;
    Evaluation(condition, signature, symbols, scalars, &seen).holds();
    throw Error(
        Error::Kind::InvalidArgument,
        fmt::format("the graph requires {}, but this call has {}; save a graph for these "
                    "values, since its function may do something else with them",
                    condition,
                    seen.empty() ? "no way to meet it" : fmt::to_string(fmt::join(seen, " and "))));
  }
}

} // namespace attnc
