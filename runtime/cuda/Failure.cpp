// The driver's failures, in words.
#include "compiler/Error.h"
#include "runtime/cuda/Driver.h"

#include <fmt/format.h>

namespace attnc::cuda {

std::string_view describe(Result result) {
  const char* text = nullptr;
  return driver().getErrorString(result, &text) == 0 && text != nullptr ? text : "unknown error";
}

void fail(Result result, std::string_view action) {
  throw Error(Error::Kind::Device,
              fmt::format("can't {}: {} (CUDA error {})", action, describe(result), result));
}

} // namespace attnc::cuda
