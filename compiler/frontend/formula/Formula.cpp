// Python's grammar of expressions. Nothing in a formula has an effect, so one pass both parses it
// and writes its ops.
#include "compiler/frontend/formula/Formula.h"

#include "compiler/Refuse.h"
#include "compiler/frontend/formula/Tokens.h"
#include "compiler/frontend/formula/Vocabulary.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <array>

namespace attnc::formula {
namespace {

struct Infix {
  std::string_view symbol;
  int level; ///< a higher one binds tighter
  Value (Arithmetic::*apply)(const Value&, const Value&);
};

constexpr int kBitwiseLevels = 2;
constexpr std::array<Infix, 8> kInfixes{{{"|", 0, &Arithmetic::bitOr},
                                         {"&", 1, &Arithmetic::bitAnd},
                                         {"+", 2, &Arithmetic::add},
                                         {"-", 2, &Arithmetic::subtract},
                                         {"*", 3, &Arithmetic::multiply},
                                         {"/", 3, &Arithmetic::divide},
                                         {"//", 3, &Arithmetic::floorDivide},
                                         {"%", 3, &Arithmetic::remainder}}};
constexpr std::array<std::string_view, 6> kComparisons{"<", "<=", ">", ">=", "==", "!="};
constexpr std::array<std::string_view, 4> kInfixWords{"and", "or", "if", "else"};

class Parser {
public:
  Parser(std::string_view text, Role role, const Names& names)
      : tokens_(tokenize(text)), role_(role), names_(names) {}

  std::vector<std::string> parse() && {
    const Value result = conditional();
    if (next().kind != Token::Kind::End) refuseNext("an operator");
    const std::string_view whole(tokens_.front().text.begin(), next().text.begin());
    if (role_ == Role::Mask && !result.isBool())
      throw Mistake(whole, "it gives a number, and a mask is a condition; compare it, as in "
                           "'i - j < 1024'");
    if (role_ == Role::Score && result.isBool())
      throw Mistake(whole, "it gives a condition, and a score is a number; give it as the mask, or "
                           "write 's if ... else -inf'");
    const Value yielded = role_ == Role::Mask ? result : arithmetic_.toFloat(result);
    return std::move(arithmetic_).yield(yielded);
  }

private:
  [[nodiscard]] const Token& next() const { return tokens_[position_]; }
  std::string_view take() { return tokens_[position_++].text; }

  /// The token, if it is the next one.
  std::optional<std::string_view> accept(std::string_view symbol) {
    return next().text == symbol ? std::optional(take()) : std::nullopt;
  }

  [[noreturn]] void refuseNext(std::string_view wanted) const {
    const std::string_view found = next().text;
    if (found.empty()) throw Mistake(found, "it ends where {} should follow", wanted);
    const std::string advice =
        next().kind == Token::Kind::Name && found.size() > 1 ? suggestion(found, kInfixWords) : "";
    throw Mistake(found, "expected {}, not '{}'{}", wanted, found, advice);
  }

  void close(std::string_view opening) {
    if (accept(")")) return;
    if (next().kind == Token::Kind::End)
      throw Mistake(opening, "this '(' is never closed; add ')'");
    refuseNext("an operator or ')'");
  }

  /// Every cycle of the grammar goes through here.
  Value nested(Value (Parser::*rule)()) {
    if (++depth_ > kMaxNesting)
      throw Mistake(next().text, "it nests deeper than the limit of {}; flatten it", kMaxNesting);
    Value value = (this->*rule)();
    --depth_;
    return value;
  }

  Value conditional() {
    Value chosen = disjunction();
    const auto word = accept("if");
    if (!word) return chosen;
    const Value condition = disjunction();
    if (!accept("else")) refuseNext("'else'");
    const Value other = nested(&Parser::conditional);
    return arithmetic_.at(*word).select(condition, chosen, other);
  }

  // On numbers, `or` and `and` give one of their operands.
  Value disjunction() {
    Value left = conjunction();
    while (const auto word = accept("or")) {
      const Value right = conjunction();
      left = left.isBool() && right.isBool() ? arithmetic_.at(*word).bitOr(left, right)
                                             : arithmetic_.at(*word).select(left, left, right);
    }
    return left;
  }

  Value conjunction() {
    Value left = negation();
    while (const auto word = accept("and")) {
      const Value right = negation();
      left = left.isBool() && right.isBool() ? arithmetic_.at(*word).bitAnd(left, right)
                                             : arithmetic_.at(*word).select(left, right, left);
    }
    return left;
  }

  Value negation() {
    const auto word = accept("not");
    if (!word) return comparison();
    const Value operand = nested(&Parser::negation);
    return arithmetic_.invert(arithmetic_.at(*word).toBool(operand));
  }

  [[nodiscard]] bool atComparison() const { return llvm::is_contained(kComparisons, next().text); }

  Value comparison() {
    Value left = infix(0, infixOperand());
    std::optional<Value> all;
    while (atComparison()) {
      const std::string_view symbol = take();
      Value right = infixOperand();
      const std::string_view after = next().text;
      right = infix(0, right);
      // Python reads `a < b & c < d` as `a < (b & c) < d`, which nobody means.
      if ((after == "&" || after == "|") && atComparison())
        throw Mistake(after,
                      "'{}' binds tighter than a comparison; put each comparison in "
                      "brackets, or write '{}'",
                      after, after == "&" ? "and" : "or");
      const Value holds = arithmetic_.at(symbol).compare(symbol, left, right);
      all = all ? arithmetic_.bitAnd(*all, holds) : holds;
      left = right;
    }
    return all.value_or(left);
  }

  /// A sum: all that binds tighter than `&`.
  Value infixOperand() { return infix(kBitwiseLevels, prefix()); }

  /// Continues `left` with the operators from `level` up.
  Value infix(int level, Value left) {
    for (;;) {
      const auto* op = std::ranges::find(kInfixes, next().text, &Infix::symbol);
      if (op == kInfixes.end() || op->level < level) return left;
      const std::string_view symbol = take();
      const Value right = infix(op->level + 1, prefix());
      left = (arithmetic_.at(symbol).*op->apply)(left, right);
    }
  }

  Value prefix() {
    if (next().text != "-" && next().text != "+" && next().text != "~") return power();
    const std::string_view symbol = take();
    const Value operand = nested(&Parser::prefix);
    arithmetic_.at(symbol);
    if (symbol == "+") return operand.isBool() ? arithmetic_.absolute(operand) : operand;
    return symbol == "-" ? arithmetic_.negate(operand) : arithmetic_.invert(operand);
  }

  Value power() {
    Value base = atom();
    const auto symbol = accept("**");
    if (!symbol) return base;
    const Value exponent = nested(&Parser::prefix);
    return arithmetic_.at(*symbol).power(base, exponent);
  }

  Value atom() {
    if (next().kind == Token::Kind::Number) return numberOf(take());
    if (const auto opening = accept("(")) {
      Value inner = nested(&Parser::conditional);
      close(*opening);
      return inner;
    }
    if (next().kind != Token::Kind::Name) refuseNext("a number, a name or '('");
    const std::string_view name = take();
    const auto opening = accept("(");
    if (!opening) return variable(name, role_, names_);
    const Function& function = functionNamed(name);
    std::vector<Value> arguments;
    while (next().text != ")") {
      arguments.push_back(nested(&Parser::conditional));
      if (!accept(",")) break;
    }
    close(*opening);
    return call(arithmetic_, function, name, arguments);
  }

  std::vector<Token> tokens_;
  std::size_t position_ = 0;
  int depth_ = 0;
  Role role_;
  const Names& names_;
  Arithmetic arithmetic_;
};

/// With one character for each byte, on one line.
std::string flattened(std::string_view text) {
  std::string line(text);
  for (char& c : line) c = llvm::isSpace(c) ? ' ' : llvm::isPrint(c) ? c : '?';
  return line;
}

/// The formula around `place`, and a caret under that.
std::string quote(std::string_view text, std::string_view place) {
  constexpr std::size_t kContext = 60;
  const std::size_t column = place.data() == nullptr ? 0 : place.data() - text.data();
  const std::size_t start = column - std::min(column, kContext);
  const std::string_view shown = text.substr(start, column - start + kContext);
  const std::string_view lead = start > 0 ? "  ..." : "  ";
  return fmt::format("{}{}{}\n{:{}}{:~<{}}", lead, flattened(shown),
                     start + shown.size() < text.size() ? "..." : "", "",
                     lead.size() + column - start, "^",
                     std::clamp<std::size_t>(place.size(), 1, kContext));
}

} // namespace

std::vector<std::string> translate(std::string_view text, Role role, const Names& names) {
  const std::string_view what = role == Role::Mask ? "mask" : "score";
  if (text.size() > kMaxBytes)
    refuse("the {} formula has {} bytes, over the limit of {}; write it as a graph", what,
           text.size(), kMaxBytes);
  if (llvm::StringRef(text).trim().empty())
    refuse("the {} formula is empty; write one such as '{}', or leave it out", what,
           role == Role::Mask ? "j <= i" : "30 * tanh(s / 30)");
  try {
    std::vector<std::string> lines = Parser(text, role, names).parse();
    lines.insert(lines.begin(), "// " + flattened(llvm::StringRef(text).trim()));
    return lines;
  } catch (const Mistake& mistake) {
    const auto [message, note] = llvm::StringRef(mistake.what()).split('\n');
    refuse("in the {} formula: {}\n{}{}{}", what, message.str(), quote(text, mistake.place),
           note.empty() ? "" : "\n", note.str());
  }
}

} // namespace attnc::formula
