// A launcher's CUDA file: the kernels, their plan, and the library's own code that launches plans.
#pragma once

#include "compiler/Compiler.h"

namespace attnc::cli {

/// It defines what launcherHeader declares. Its other names are in a namespace made from `name`.
std::string launcherSource(std::string_view name, const EmittedCode& code, int capability);

} // namespace attnc::cli
