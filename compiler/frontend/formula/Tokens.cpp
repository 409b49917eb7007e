#include "compiler/frontend/formula/Tokens.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

namespace attnc::formula {
namespace {

using llvm::StringRef;

constexpr StringRef kKeywords[] = {"and", "or", "not", "if", "else"};
constexpr StringRef kPairs[] = {"**", "//", "<=", ">=", "==", "!="};
constexpr StringRef kSingles = "+-*/%<>&|~(),";

/// What people bring from other notations, and what to write here.
constexpr std::pair<StringRef, std::string_view> kForeign[] = {
    {"&&", "write 'and'"},
    {"||", "write 'or'"},
    {"=<", "write '<='"},
    {"=>", "write '>='"},
    {"<>", "write '!='"},
    {"<<", "multiply by a power of two"},
    {">>", "divide by a power of two, with '//'"},
    {"!", "write 'not'"},
    {"=", "write '==' to compare"},
    {"^", "write '**' for a power, or '!=' between two conditions"},
    {"?", "write 'x if condition else y'"},
    {":", "give the expression alone, as in 'j <= i'"},
    {".", "call functions by their name alone, as in 'tanh(s)'"},
    {"[", "a formula reads no tables, but a graph can"},
    {"\xE2\x89\xA4", "write '<='"},
    {"\xE2\x89\xA5", "write '>='"},
    {"\xE2\x88\x92", "write '-'"},
};

bool isNamePart(char c) { return llvm::isAlnum(c) || c == '_'; }

/// Takes in any letters that follow, so that `2i` is one bad number.
std::size_t numberLength(StringRef text) {
  std::size_t end = 1;
  const auto isExponentSign = [&] {
    return (text[end] == '+' || text[end] == '-') && llvm::toLower(text[end - 1]) == 'e' &&
           !text.starts_with_insensitive("0x");
  };
  while (end < text.size() && (isNamePart(text[end]) || text[end] == '.' || isExponentSign()))
    ++end;
  return end;
}

Token firstToken(StringRef text) {
  if (llvm::isDigit(text[0]) || (text.size() > 1 && text[0] == '.' && llvm::isDigit(text[1])))
    return {Token::Kind::Number, text.take_front(numberLength(text))};
  if (const StringRef word = text.take_while(isNamePart); !word.empty())
    return {llvm::is_contained(kKeywords, word) ? Token::Kind::Symbol : Token::Kind::Name, word};
  if (llvm::is_contained(kPairs, text.take_front(2)))
    return {Token::Kind::Symbol, text.take_front(2)};
  for (const auto& [foreign, advice] : kForeign)
    if (text.starts_with(foreign))
      throw Mistake(text.take_front(foreign.size()), "there is no '{}'; {}", foreign.str(), advice);
  if (kSingles.contains(text[0])) return {Token::Kind::Symbol, text.take_front()};
  throw Mistake(text.take_front(), "this character has no meaning here; write a Python expression, "
                                   "in ASCII");
}

} // namespace

std::vector<Token> tokenize(std::string_view text) {
  std::vector<Token> tokens;
  for (StringRef rest = StringRef(text).ltrim(); !rest.empty();
       rest = rest.drop_front(tokens.back().text.size()).ltrim())
    tokens.push_back(firstToken(rest));
  tokens.push_back({Token::Kind::End, text.substr(StringRef(text).rtrim().size(), 0)});
  return tokens;
}

} // namespace attnc::formula
