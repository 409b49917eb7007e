#include "runtime/launch/Calculator.h"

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
  case Op::Max: return std::fmax(a, b);
  default: malformed();
  }
}

} // namespace

int Calculator::add(const Expression& expression) {
  std::vector<int> stack, results;
  for (const auto [op, operand] : expression.terms) {
    Instruction instruction{op, operand, -1, -1};
    if (op >= Op::Add) {
      if (stack.size() < 2) malformed();
      instruction = {op, 0, stack.end()[-2], stack.back()};
      stack.resize(stack.size() - 2);
    }
    if (stack.size() == Expression::kMaxDepth || std::isnan(operand)) malformed();
    if (op == Op::Again) {
      stack.push_back(static_cast<int>(
          element<int>(results, static_cast<double>(results.size()) - std::floor(operand))));
    } else {
      const auto [place, isNew] = places_.try_emplace(instruction, program_.size());
      if (isNew) program_.push_back(instruction);
      stack.push_back(place->second);
    }
    results.push_back(stack.back());
  }
  if (stack.size() != 1) malformed();
  return stack.front();
}

void Calculator::run(const Arguments& arguments, int processors, Results& results) const {
  results.resize_for_overwrite(program_.size());
  double* result = results.data();
  for (const auto& [op, operand, a, b] : program_) switch (op) {
    case Op::Constant: *result++ = operand; break;
    case Op::Symbol: *result++ = element(arguments.symbols, operand); break;
    case Op::Scalar: *result++ = element(arguments.scalars, operand); break;
    case Op::Processors: *result++ = processors; break;
    default: *result++ = combine(op, results[a], results[b]);
    }
}

} // namespace attnc
