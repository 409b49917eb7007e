// Runs programs on the interpreter, with tensors as plain lists of numbers.
#pragma once

#include "compiler/Compiler.h"
#include "tests/Catch.h"

#include <limits>
#include <map>
#include <vector>

namespace attnc::test {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// A tensor's elements in row-major order, or one scalar.
using Values = std::vector<double>;
using NamedValues = std::map<std::string, Values>;

struct Call {
  std::map<std::string, std::int64_t> symbols;
  NamedValues inputs;   ///< a scalar that is left out gets its default
  bool strided = false; ///< lay tensors out transposed, backwards and with gaps
};

/// Gives the outputs, and the inputs that the program updates. Outputs start as NaN, as do the gaps
/// in every tensor. Throws if a gap changes.
NamedValues run(const Program& program, const Call& call);
NamedValues run(const std::string& text, const Call& call);

/// Multiples of 1/64 from -2 to 2. Every float type holds them, and f32 their dot products.
Values randomValues(std::int64_t count, unsigned seed);

/// The bits of an element, in the low bytes.
std::uint64_t encode(DType type, double value);
double decode(DType type, std::uint64_t bits);

/// To nearest even.
double roundTo(DType type, double value);

/// Equal, or both NaN.
bool same(double a, double b);

/// Requires each row of `width` elements to be within `tolerance` of the expected one, in the
/// 2-norm and relative to that row's. Infinities, and rows of zeros, must be exact.
void requireRowsClose(const Values& actual, const Values& expected, std::int64_t width,
                      double tolerance);

inline auto says(const std::string& text) { return Catch::Matchers::ContainsSubstring(text); }

} // namespace attnc::test
