// Python's arithmetic, written as scalar ops. Floats are f32. Integers are exact: each carries the
// range of its values, and is an i32 where that range allows, else an i64.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace attnc::formula {

using Wide = __int128; ///< holds the product of any two integers of a formula

struct Value {
  enum class Type : std::uint8_t { Bool, Int, Float };
  Type type = Type::Int;
  std::string name;       ///< empty for a constant, which is written where it is used
  Wide low = 0, high = 0; ///< of a Bool or an Int
  double real = 0;        ///< of a constant Float

  static Value truth(bool value) { return {Type::Bool, "", value, value}; }
  static Value whole(Wide value) { return {Type::Int, "", value, value}; }
  static Value number(double value) { return {.type = Type::Float, .real = value}; }

  [[nodiscard]] bool isBool() const { return type == Type::Bool; }
  [[nodiscard]] bool isFloat() const { return type == Type::Float; }
  [[nodiscard]] std::optional<double> constant() const;
};

/// As MLIR reads a finite float: with a decimal point.
std::string floatLiteral(double value);

/// Every member may throw Mistake, at the place that was last given to `at`.
class Arithmetic {
public:
  Arithmetic& at(std::string_view place) {
    place_ = place;
    return *this;
  }

  Value add(const Value& a, const Value& b);
  Value subtract(const Value& a, const Value& b);
  Value multiply(const Value& a, const Value& b);
  Value divide(const Value& a, const Value& b);
  Value floorDivide(const Value& a, const Value& b);
  Value remainder(const Value& a, const Value& b);
  Value power(const Value& base, const Value& exponent);
  Value minimum(const Value& a, const Value& b);
  Value maximum(const Value& a, const Value& b);
  Value bitAnd(const Value& a, const Value& b) { return bitwise(/*isAnd=*/true, a, b); }
  Value bitOr(const Value& a, const Value& b) { return bitwise(/*isAnd=*/false, a, b); }
  Value negate(const Value& x);
  Value invert(const Value& x); ///< of a condition, its opposite
  Value absolute(const Value& x);
  Value compare(std::string_view symbol, const Value& a, const Value& b);
  Value select(const Value& condition, const Value& a, const Value& b);
  Value math(std::string_view function, const Value& x); ///< a `math` op on one float

  Value toBool(const Value& x);
  Value toFloat(const Value& x);

  /// The ops so far, then the attn.yield of a Bool or a Float.
  std::vector<std::string> yield(const Value& result) &&;

private:
  struct Range {
    Wide low, high;
  };

  /// Gives the op's result, and writes the op unless it is there already.
  std::string write(std::string_view stem, const std::string& op);
  /// `x` as an MLIR `type`.
  std::string use(const Value& x, std::string_view type);
  Value onFloats(std::string_view stem, std::string_view op, const Value& a, const Value& b);
  Value onIntegers(std::string_view stem, std::string_view op, const Value& a, const Value& b,
                   Range range);
  Value bitwise(bool isAnd, const Value& a, const Value& b);
  void refuseZero(const Value& divisor) const;
  /// 1 in place of 0.
  Value nonZero(const Value& divisor);

  std::string_view place_;
  std::vector<std::string> lines_;
  std::map<std::string, std::string> written_;
};

} // namespace attnc::formula
