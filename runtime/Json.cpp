#include "runtime/Json.h"

#include "compiler/Refuse.h"

#include <llvm/Support/raw_ostream.h>

namespace attnc {
namespace {

/// The length of the string literal that opens `text`.
std::size_t stringLength(std::string_view text) {
  std::size_t at = 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return at + 1;
}

std::size_t nonFiniteLength(std::string_view text) {
  for (const std::string_view word : {"Infinity", "-Infinity", "NaN"})
    if (text.starts_with(word)) return word.size();
  return 0;
}

/// Quotes Python's non-finite literals, and bounds the nesting: LLVM's parser recurses.
std::string prepared(std::string_view text) {
  std::string result;
  int depth = 0;
  while (!text.empty()) {
    const std::size_t nonFinite = nonFiniteLength(text);
    const std::string_view token =
        text.substr(0, text[0] == '"' ? stringLength(text) : std::max<std::size_t>(nonFinite, 1));
    if (token == "[" || token == "{") ++depth;
    if (token == "]" || token == "}") --depth;
    if (depth > kMaxJsonNesting) refuse("it nests deeper than the limit of {}", kMaxJsonNesting);
    if (nonFinite != 0) result += '"';
    result += token;
    if (nonFinite != 0) result += '"';
    text.remove_prefix(token.size());
  }
  return result;
}

} // namespace

llvm::json::Object parseJsonObject(std::string_view text) {
  std::string source = prepared(text);
  // A stray byte in a label or a path must not cost the user the whole file.
  if (!llvm::json::isUTF8(source)) source = llvm::json::fixUTF8(source);
  auto value = llvm::json::parse(source);
  if (!value) refuse("it is not valid JSON: {}", llvm::toString(value.takeError()));
  llvm::json::Object* object = value->getAsObject();
  if (object == nullptr) refuse("it holds {}, not a JSON object", describe(*value));
  return std::move(*object);
}

std::string jsonText(const llvm::json::Value& value) {
  std::string text;
  llvm::raw_string_ostream(text) << value;
  return text;
}

std::string describe(const llvm::json::Value& value) { return printable(jsonText(value)); }

} // namespace attnc
