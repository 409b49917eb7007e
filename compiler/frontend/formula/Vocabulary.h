// What the names and numbers of a formula mean. Each function throws Mistake, at its token.
#pragma once

#include "compiler/frontend/formula/Arithmetic.h"
#include "compiler/frontend/formula/Formula.h"

#include <span>

namespace attnc::formula {

Value numberOf(std::string_view digits);
Value variable(std::string_view name, Role role, const Names& names);

struct Function;
const Function& functionNamed(std::string_view name);
Value call(Arithmetic& arithmetic, const Function& function, std::string_view name,
           std::span<const Value> arguments);

/// `; did you mean 'x'?` for the word that `typo` is nearest to, or nothing if none is near.
std::string suggestion(std::string_view typo, std::span<const std::string_view> words);

} // namespace attnc::formula
