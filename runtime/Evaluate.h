#pragma once

#include "compiler/Plan.h"

namespace attnc {

/// An expression's value at one launch. Throws Error (Internal) if it is malformed.
double evaluate(const Expression& expression, const Arguments& arguments, int processors);

} // namespace attnc
