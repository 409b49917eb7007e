// Works out all of a plan's expressions at once, and each part that they share only once.
#pragma once

#include "compiler/Plan.h"

#include <llvm/ADT/SmallVector.h>

#include <map>
#include <tuple>

namespace attnc {

/// Throws Error (Internal) for a malformed expression.
class Calculator {
public:
  using Results = llvm::SmallVector<double, 512>;

  /// Gives the place that the expression's value has among the results.
  int add(const Expression& expression);

  void run(const Arguments& arguments, int processors, Results& results) const;

private:
  /// An op, its operand, and the places of the two values that it combines.
  using Instruction = std::tuple<Expression::Op, double, int, int>;

  std::vector<Instruction> program_;
  std::map<Instruction, int> places_;
};

} // namespace attnc
