#include "tests/fuzz/Mutator.h"

#include <algorithm>
#include <cctype>
#include <ranges>
#include <set>

namespace attnc::fuzz {
namespace {

using Pieces = std::vector<std::string_view>;

/// A number, a value's name, another word, or punctuation.
char classOf(std::string_view token) {
  const auto first = static_cast<unsigned char>(token[0]);
  if (std::isdigit(first) != 0 || (token.size() > 1 && first == '-')) return '0';
  if (token.size() > 1 && first == '%') return '%';
  if (token.size() > 1 && token.find('.') != std::string_view::npos) return '.';
  return std::isalpha(first) != 0 ? 'a' : '+';
}

Pieces tokensOf(std::string_view text) {
  const auto isWordPart = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '.';
  };
  Pieces tokens;
  for (std::size_t start = 0, end = 0; start < text.size(); start = end) {
    end = start + 1;
    if (text[start] == ' ' || text[start] == '\n') continue;
    if (isWordPart(text[start]) || text[start] == '%')
      while (end < text.size() && isWordPart(text[end])) ++end;
    tokens.push_back(text.substr(start, end - start));
  }
  return tokens;
}

/// The line around `token`, with its end.
std::string_view lineOf(std::string_view text, std::string_view token) {
  const std::size_t at = token.data() - text.data();
  const std::size_t start = text.rfind('\n', at) + 1;
  return text.substr(start, std::min(text.find('\n', at), text.size() - 1) + 1 - start);
}

template <typename Items> const auto& pick(const Items& items, std::mt19937_64& random) {
  return items[random() % items.size()];
}

} // namespace

Mutator::Mutator(const Target& target) : target_(target) {
  std::set<std::string_view> all(target.words.begin(), target.words.end());
  for (const std::string& seed : target.seeds)
    for (const std::string_view token : tokensOf(seed)) all.insert(token);
  for (const std::string_view word : all) words_[classOf(word)].push_back(word);
}

std::string Mutator::mutate(std::string_view text, std::mt19937_64& random) const {
  std::string result(text);
  do mutateOnce(result, random);
  while (random() % 4 == 0);
  return result;
}

void Mutator::mutateOnce(std::string& text, std::mt19937_64& random) const {
  const Pieces tokens = tokensOf(text);
  if (tokens.empty()) {
    text = pick(target_.seeds, random);
    return;
  }
  const auto replace = [&](std::string_view piece, std::string_view with) {
    text.replace(piece.data() - text.data(), piece.size(), std::string(with));
  };
  // Numbers and values' names can change without breaking the syntax, so they are tried first.
  const char wanted = pick(std::string_view("000%%%.a+"), random);
  const auto pickWanted = [&] {
    std::string_view token = pick(tokens, random);
    for (int tries = 0; tries < 20 && classOf(token) != wanted; ++tries)
      token = pick(tokens, random);
    return token;
  };
  const std::string_view token = pickWanted();
  const std::string_view line = lineOf(text, token);
  const std::string_view otherLine = lineOf(text, pick(tokens, random));
  const std::string& seed = pick(target_.seeds, random);
  switch (random() % 12) {
  case 0: return replace(token, "");
  case 1: return replace(token.substr(0, 0), pick(target_.words, random) + " ");
  case 2: return replace(line, "");
  case 3: return replace(line.substr(0, 0), otherLine);
  case 4: return replace(token, "(" + seed.substr(0, seed.find('\n')) + ")");
  case 5: { // moves a line down, or up
    if (line.data() == otherLine.data()) return;
    const auto [first, second] =
        std::minmax({line, otherLine}, [](auto a, auto b) { return a.data() < b.data(); });
    const auto start = text.begin() + (first.data() - text.data());
    const auto end = text.begin() + (second.data() + second.size() - text.data());
    std::rotate(start, random() % 2 == 0 ? start + first.size() : end - second.size(), end);
    return;
  }
  case 6: { // everywhere, so that types and names stay consistent
    const std::string_view with = pickWanted();
    std::string result = text;
    for (const std::string_view other : std::views::reverse(tokens))
      if (other == token) result.replace(other.data() - text.data(), other.size(), with);
    text = std::move(result);
    return;
  }
  case 7:
  case 8:
  case 9: return replace(token, pickWanted());
  default:
    if (const auto alike = words_.find(classOf(token)); alike != words_.end())
      replace(token, pick(alike->second, random));
  }
}

} // namespace attnc::fuzz
