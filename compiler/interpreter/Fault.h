// What the interpreted program did wrong.
#pragma once

#include <fmt/format.h>

#include <stdexcept>

namespace attnc::interpreter {

/// Holds only the cause, as what follows an op's name in a sentence. Whoever was running the op
/// turns it into an Error that says where.
class Fault : public std::runtime_error {
public:
  template <typename... Values>
  explicit Fault(fmt::format_string<Values...> format, Values&&... values)
      : std::runtime_error(fmt::format(format, std::forward<Values>(values)...)) {}
};

} // namespace attnc::interpreter
