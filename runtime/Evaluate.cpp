#include "runtime/Evaluate.h"

#include "compiler/Error.h"

#include <algorithm>
#include <cmath>

namespace attnc {
namespace {

using Op = Expression::Op;

[[noreturn]] void malformed() {
  throw Error(Error::Kind::Internal, "a plan holds a malformed expression");
}

template <typename T> double element(std::span<const T> values, double index) {
  if (!(index >= 0 && index < static_cast<double>(values.size()))) malformed();
  return static_cast<double>(values[static_cast<std::size_t>(index)]);
}

double combine(Op op, double a, double b) {
  switch (op) {
  case Op::Add: return a + b;
  case Op::Subtract: return a - b;
  case Op::Multiply: return a * b;
  case Op::FloorDivide: return b == 0 ? 0 : std::floor(a / b);
  case Op::CeilDivide: return b == 0 ? 0 : std::ceil(a / b);
  case Op::Min: return std::min(a, b);
  case Op::Max: return std::max(a, b);
  default: malformed();
  }
}

} // namespace

double evaluate(const Expression& expression, const Arguments& arguments, int processors) {
  std::array<double, Expression::kMaxDepth> stack;
  std::size_t depth = 0;
  for (const auto [op, operand] : expression.terms) {
    double value = 0;
    switch (op) {
    case Op::Constant: value = operand; break;
    case Op::Symbol: value = element(arguments.symbols, operand); break;
    case Op::Scalar: value = element(arguments.scalars, operand); break;
    case Op::Processors: value = processors; break;
    default:
      if (depth < 2) malformed();
      depth -= 2;
      value = combine(op, stack[depth], stack[depth + 1]);
    }
    if (depth == stack.size()) malformed();
    stack[depth++] = value;
  }
  if (depth != 1) malformed();
  return stack[0];
}

} // namespace attnc
