// A launcher's C interface.
#pragma once

#include "compiler/Signature.h"

namespace attnc::cli {

/// Refuses a name that a function can't have in both C and C++.
void checkLauncherName(std::string_view name);

/// Differs between signatures whose structs of arguments differ, and is never 0.
std::uint64_t stampOf(const Signature& signature);

std::string launcherHeader(std::string_view name, const Signature& signature, int capability);

} // namespace attnc::cli
