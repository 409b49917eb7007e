// The schedules of a graph with several kernels, as one text. Free of MLIR.
//
// Semicolons part the fields of the attentions, in the order in which they choose. Those past the
// last part are free. A text with no semicolon holds for all.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace attnc {

inline std::vector<std::string> partsOf(std::string_view schedules) {
  std::vector<std::string> parts(1);
  for (const char c : schedules) {
    if (c == ';')
      parts.emplace_back();
    else
      parts.back() += c;
  }
  return parts;
}

inline std::string joinParts(const std::vector<std::string>& parts) {
  std::string schedules;
  for (const std::string& part : parts) schedules += (&part == parts.data() ? "" : ";") + part;
  return schedules;
}

inline std::string fieldsFor(std::string_view schedules, std::size_t attention) {
  const std::vector<std::string> parts = partsOf(schedules);
  if (parts.size() == 1) return parts[0];
  return attention < parts.size() ? parts[attention] : "";
}

} // namespace attnc
