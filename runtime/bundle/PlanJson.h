// A plan as a bundle stores it.
#pragma once

#include "compiler/Plan.h"

namespace attnc {

std::string jsonOf(const Plan& plan);

/// Gives a plan whose every index is in range. Throws Error with the reason alone.
Plan parsePlan(std::string_view json);

} // namespace attnc
