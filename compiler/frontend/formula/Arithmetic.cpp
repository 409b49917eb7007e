#include "compiler/frontend/formula/Arithmetic.h"

#include "compiler/Signature.h"
#include "compiler/frontend/formula/Formula.h"
#include "compiler/frontend/formula/Tokens.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace attnc::formula {
namespace {

using Type = Value::Type;

/// A whole exponent up to this is multiplied out.
constexpr double kMaxUnrolledPower = 64;

Wide magnitude(const Value& x) { return std::max(-x.low, x.high); }

/// The most negative value of each width is left out, so that no negation or division overflows.
std::string_view integerType(Wide largest) { return largest <= INT32_MAX ? "i32" : "i64"; }

std::string_view typeOf(const Value& x) {
  return x.isFloat() ? "f32" : x.isBool() ? "i1" : integerType(magnitude(x));
}

/// The type in which two numbers meet.
std::string_view commonType(const Value& a, const Value& b) {
  return a.isFloat() || b.isFloat() ? "f32" : integerType(std::max(magnitude(a), magnitude(b)));
}

bool mayBeZero(const Value& x) { return x.low <= 0 && x.high >= 0; }

Wide floorQuotient(Wide a, Wide b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }

std::string constantOp(const Value& x, std::string_view type) {
  if (type == "i1") return x.low != 0 ? "arith.constant true" : "arith.constant false";
  if (type != "f32") return fmt::format("arith.constant {} : {}", x.low, type);
  const auto rounded = static_cast<float>(*x.constant());
  return fmt::format("arith.constant {} : f32",
                     std::isfinite(rounded)
                         ? floatLiteral(*x.constant())
                         : fmt::format("{:#x}", std::bit_cast<std::uint32_t>(rounded)));
}

/// Folds two constants of which one is a float.
template <typename Fold> std::optional<Value> folded(const Value& a, const Value& b, Fold fold) {
  if (!a.constant() || !b.constant()) return std::nullopt;
  return Value::number(fold(*a.constant(), *b.constant()));
}

} // namespace

std::optional<double> Value::constant() const {
  if (!name.empty()) return std::nullopt;
  return isFloat() ? real : static_cast<double>(low);
}

std::string floatLiteral(double value) {
  std::string text = fmt::format("{}", value);
  if (text.find('.') == std::string::npos) text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

std::string Arithmetic::write(std::string_view stem, const std::string& op) {
  std::string& name = written_[op];
  if (!name.empty()) return name;
  if (lines_.size() == kMaxOps)
    throw Mistake(place_, "it takes more than {} operations; write it as a graph", kMaxOps);
  name = fmt::format("%{}_{}", stem, lines_.size());
  lines_.push_back(fmt::format("{} = {}", name, op));
  return name;
}

std::string Arithmetic::use(const Value& x, std::string_view type) {
  if (x.constant()) return write("constant", constantOp(x, type));
  const std::string_view own = typeOf(x);
  if (own == type) return x.name;
  const std::string_view cast =
      type == "f32" ? (x.isBool() ? "uitofp" : "sitofp") : (x.isBool() ? "extui" : "extsi");
  return write(type == "f32" ? "real" : "wide",
               fmt::format("arith.{} {} : {} to {}", cast, x.name, own, type));
}

Value Arithmetic::onFloats(std::string_view stem, std::string_view op, const Value& a,
                           const Value& b) {
  const std::string first = use(a, "f32");
  return {Type::Float, write(stem, fmt::format("{} {}, {} : f32", op, first, use(b, "f32")))};
}

Value Arithmetic::onIntegers(std::string_view stem, std::string_view op, const Value& a,
                             const Value& b, Range range) {
  Value result{Type::Int, "", range.low, range.high};
  if (magnitude(result) > INT64_MAX)
    throw Mistake(place_, "this integer could overflow 64 bits, since an index may reach 2**29; "
                          "make an operand a float, as in 'float(i - j)'");
  if (range.low == range.high) return result;
  const std::string_view type =
      integerType(std::max({magnitude(a), magnitude(b), magnitude(result)}));
  const std::string first = use(a, type);
  result.name = write(stem, fmt::format("{} {}, {} : {}", op, first, use(b, type), type));
  if (type != typeOf(result))
    result.name = write(stem, fmt::format("arith.trunci {} : i64 to i32", result.name));
  return result;
}

Value Arithmetic::add(const Value& a, const Value& b) {
  if (commonType(a, b) != "f32")
    return onIntegers("sum", "arith.addi", a, b, {a.low + b.low, a.high + b.high});
  if (const auto result = folded(a, b, std::plus())) return *result;
  return onFloats("sum", "arith.addf", a, b);
}

Value Arithmetic::subtract(const Value& a, const Value& b) {
  if (commonType(a, b) != "f32")
    return onIntegers("difference", "arith.subi", a, b, {a.low - b.high, a.high - b.low});
  if (const auto result = folded(a, b, std::minus())) return *result;
  return onFloats("difference", "arith.subf", a, b);
}

Value Arithmetic::multiply(const Value& a, const Value& b) {
  if (commonType(a, b) != "f32") {
    const auto [low, high] =
        std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
    return onIntegers("product", "arith.muli", a, b, {low, high});
  }
  if (const auto result = folded(a, b, std::multiplies())) return *result;
  return onFloats("product", "arith.mulf", a, b);
}

void Arithmetic::refuseZero(const Value& divisor) const {
  if (divisor.constant() == 0)
    throw Mistake(place_, "this divides by zero; for infinity, write 'inf'");
}

Value Arithmetic::nonZero(const Value& divisor) {
  return mayBeZero(divisor) ? select(divisor, divisor, Value::whole(1)) : divisor;
}

Value Arithmetic::divide(const Value& a, const Value& b) {
  refuseZero(b);
  if (const auto result = folded(a, b, std::divides())) return *result;
  return onFloats("quotient", "arith.divf", a, b);
}

Value Arithmetic::floorDivide(const Value& a, const Value& b) {
  refuseZero(b);
  if (commonType(a, b) == "f32") return math("floor", divide(a, b));
  if (mayBeZero(b)) {
    const Range range{a.low >= 0 && b.low >= 0 ? 0 : -magnitude(a), magnitude(a)};
    return select(b, onIntegers("quotient", "arith.floordivsi", a, nonZero(b), range),
                  Value::whole(0));
  }
  const auto [low, high] =
      std::minmax({floorQuotient(a.low, b.low), floorQuotient(a.low, b.high),
                   floorQuotient(a.high, b.low), floorQuotient(a.high, b.high)});
  return onIntegers("quotient", "arith.floordivsi", a, b, {low, high});
}

Value Arithmetic::remainder(const Value& a, const Value& b) {
  refuseZero(b);
  if (commonType(a, b) == "f32") return subtract(a, multiply(floorDivide(a, b), b));
  if (a.constant() && b.constant())
    return Value::whole(a.low - floorQuotient(a.low, b.low) * b.low);
  return onIntegers("remainder", "attn.remainder", a, nonZero(b),
                    {std::min<Wide>(b.low + 1, 0), std::max<Wide>(b.high - 1, 0)});
}

Value Arithmetic::power(const Value& base, const Value& exponent) {
  const double count = exponent.constant().value_or(-1);
  if (count >= 0 && count <= kMaxUnrolledPower && count == std::floor(count)) {
    const Value factor = exponent.isFloat() ? toFloat(base) : base;
    if (count == 0) return factor.isFloat() ? Value::number(1) : Value::whole(1);
    const auto bits = static_cast<unsigned>(count);
    Value result = factor.isBool() ? add(factor, Value::whole(0)) : factor;
    for (unsigned bit = std::bit_floor(bits) / 2; bit != 0; bit /= 2) {
      result = multiply(result, result);
      if ((bits & bit) != 0) result = multiply(result, factor);
    }
    return result;
  }
  if (count < 0 && exponent.constant()) refuseZero(base);
  if (const auto result = folded(base, exponent, [](double x, double y) { return std::pow(x, y); }))
    return *result;
  if (base.constant() == 2) return math("exp2", exponent);
  return onFloats("power", "math.powf", base, exponent);
}

Value Arithmetic::minimum(const Value& a, const Value& b) {
  if (a.isBool() && b.isBool()) return bitAnd(a, b);
  if (commonType(a, b) == "f32") return onFloats("least", "arith.minimumf", a, b);
  return onIntegers("least", "arith.minsi", a, b,
                    {std::min(a.low, b.low), std::min(a.high, b.high)});
}

Value Arithmetic::maximum(const Value& a, const Value& b) {
  if (a.isBool() && b.isBool()) return bitOr(a, b);
  if (commonType(a, b) == "f32") return onFloats("most", "arith.maximumf", a, b);
  return onIntegers("most", "arith.maxsi", a, b,
                    {std::max(a.low, b.low), std::max(a.high, b.high)});
}

Value Arithmetic::bitwise(bool isAnd, const Value& a, const Value& b) {
  if (commonType(a, b) == "f32")
    throw Mistake(place_, "this takes conditions or integers, and binds tighter than a comparison; "
                          "put each comparison in brackets, or write 'and' and 'or'");
  const std::string_view op = isAnd ? "arith.andi" : "arith.ori";
  const std::string_view stem = isAnd ? "both" : "either";
  if (a.isBool() && b.isBool()) {
    const std::string first = use(a, "i1");
    return {Type::Bool, write(stem, fmt::format("{} {}, {} : i1", op, first, use(b, "i1"))), 0, 1};
  }
  const auto largest = static_cast<std::uint64_t>(std::max(magnitude(a), magnitude(b)));
  const Wide bound = Wide{1} << std::bit_width(largest);
  // Setting a bit raises a number, or takes it to a negative operand or above.
  Range range{isAnd ? -bound : std::min(a.low, b.low),
              isAnd ? std::max(a.high, b.high) : bound - 1};
  if (isAnd && (a.low >= 0 || b.low >= 0))
    range = {0, std::min(a.low >= 0 ? a.high : bound, b.low >= 0 ? b.high : bound)};
  if (a.constant() && b.constant()) range.low = range.high = isAnd ? a.low & b.low : a.low | b.low;
  return onIntegers(stem, op, a, b, range);
}

Value Arithmetic::negate(const Value& x) {
  if (!x.isFloat()) return subtract(Value::whole(0), x);
  if (x.constant()) return Value::number(-x.real);
  return {Type::Float, write("negated", fmt::format("arith.negf {} : f32", x.name))};
}

Value Arithmetic::invert(const Value& x) {
  if (x.isFloat()) throw Mistake(place_, "'~' takes a condition or an integer; write 'not (...)'");
  if (!x.isBool()) return subtract(Value::whole(-1), x);
  if (x.constant()) return Value::truth(x.low == 0);
  const std::string all = use(Value::truth(true), "i1");
  return {Type::Bool, write("opposite", fmt::format("arith.xori {}, {} : i1", x.name, all)), 0, 1};
}

Value Arithmetic::absolute(const Value& x) {
  if (x.isFloat()) return math("absf", x);
  if (x.isBool()) return add(x, Value::whole(0));
  if (x.low >= 0) return x;
  if (x.high <= 0) return negate(x);
  return {Type::Int, write("magnitude", fmt::format("math.absi {} : {}", x.name, typeOf(x))), 0,
          magnitude(x)};
}

Value Arithmetic::compare(std::string_view symbol, const Value& a, const Value& b) {
  static const std::map<std::string_view, std::pair<const char*, const char*>> predicates{
      {"<", {"cmpi slt", "cmpf olt"}}, {"<=", {"cmpi sle", "cmpf ole"}},
      {">", {"cmpi sgt", "cmpf ogt"}}, {">=", {"cmpi sge", "cmpf oge"}},
      {"==", {"cmpi eq", "cmpf oeq"}}, {"!=", {"cmpi ne", "cmpf une"}}};
  const auto& [onWhole, onReal] = predicates.at(symbol);
  const std::string_view type = commonType(a, b);
  const std::string first = use(a, type);
  const std::string op = fmt::format("arith.{}, {}, {} : {}", type == "f32" ? onReal : onWhole,
                                     first, use(b, type), type);
  return {Type::Bool, write("holds", op), 0, 1};
}

Value Arithmetic::select(const Value& condition, const Value& a, const Value& b) {
  const bool conditions = a.isBool() && b.isBool();
  const std::string_view type = conditions ? "i1" : commonType(a, b);
  const std::string test = use(toBool(condition), "i1");
  const std::string first = use(a, type);
  const std::string op =
      fmt::format("arith.select {}, {}, {} : {}", test, first, use(b, type), type);
  if (type == "f32") return {Type::Float, write("chosen", op)};
  Value result{conditions ? Type::Bool : Type::Int, "", std::min(a.low, b.low),
               std::max(a.high, b.high)};
  if (result.low != result.high) result.name = write("chosen", op);
  return result;
}

Value Arithmetic::math(std::string_view function, const Value& x) {
  return {Type::Float, write("value", fmt::format("math.{} {} : f32", function, use(x, "f32")))};
}

Value Arithmetic::toBool(const Value& x) {
  return x.isBool() ? x : compare("!=", x, Value::whole(0));
}

Value Arithmetic::toFloat(const Value& x) {
  return x.constant() ? Value::number(*x.constant()) : Value{Type::Float, use(x, "f32")};
}

std::vector<std::string> Arithmetic::yield(const Value& result) && {
  const std::string name = use(result, typeOf(result));
  lines_.push_back(fmt::format("attn.yield {} : {}", name, typeOf(result)));
  return std::move(lines_);
}

} // namespace attnc::formula
