// The one exception that crosses attnc's internal boundaries. The C API turns it into a status.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace attnc {

class Error : public std::runtime_error {
public:
  enum class Kind : std::uint8_t {
    InvalidArgument, ///< a shape, option, file or GPU name that is wrong
    InvalidGraph,    ///< IR that doesn't parse, verify, fuse or fit the GPU
    Unavailable,     ///< no driver, GPU or NVRTC, or one that is too old
    Device,          ///< the driver or NVRTC reported a failure
    Internal,        ///< a bug in attnc
  };

  /// `message` is for the user: it names the cause and the way out.
  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  [[nodiscard]] Kind kind() const { return kind_; }

private:
  Kind kind_;
};

} // namespace attnc
