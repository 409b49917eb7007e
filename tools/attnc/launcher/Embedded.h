// The library's own launch path, as text for a launcher. tools/attnc/CMakeLists.txt lists its
// files.
#pragma once

#include <string_view>

namespace attnc::cli::embedded {

extern const std::string_view includes; ///< of the standard library and the CUDA runtime
extern const std::string_view code;     ///< includes nothing, so it can stand in a namespace

} // namespace attnc::cli::embedded
