// JSON as Python writes it.
#pragma once

#include <llvm/Support/JSON.h>

#include <string>
#include <string_view>

namespace attnc {

inline constexpr int kMaxJsonNesting = 64;

/// Parses a JSON object. `Infinity`, `-Infinity` and `NaN` become strings, so that they do no harm
/// in a field that nobody reads and are refused in one that must be a number. Throws Error with
/// the reason alone, for the caller to say which file it was.
llvm::json::Object parseJsonObject(std::string_view text);

/// On one line, with the keys of objects in order.
std::string jsonText(const llvm::json::Value& value);

/// A value, as a message shows it.
std::string describe(const llvm::json::Value& value);

} // namespace attnc
