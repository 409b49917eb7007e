#include "runtime/bundle/PlanJson.h"

#include "compiler/Condition.h"
#include "runtime/PlanFields.h"
#include "runtime/bundle/Codec.h"
#include "runtime/launch/Calculator.h"

#include <fmt/ranges.h>

namespace attnc {
namespace {

using Op = Expression::Op;

// These names are stored, so they never change.
constexpr std::array<std::string_view, 12> kOps{"constant",   "symbol",  "scalar",   "again",
                                                "processors", "add",     "subtract", "multiply",
                                                "floordiv",   "ceildiv", "min",      "max"};
static_assert(kOps.size() == static_cast<std::size_t>(Op::Max) + 1);

struct Schema : PlanFields {
  static Names names(DType) { return typeNames(); }
  static Names names(Parameter::Kind) {
    return {"int32", "float32", "view", "tensor_map", "workspace", "packed_map"};
  }

  /// Postfix: `symbol:2 constant:128 ceildiv`.
  static std::string toText(const Expression& expression) {
    std::vector<std::string> words;
    for (const auto [op, value] : expression.terms) {
      words.emplace_back(kOps.at(static_cast<std::size_t>(op)));
      if (op < Op::Processors) words.back() += fmt::format(":{}", value);
    }
    return fmt::to_string(fmt::join(words, " "));
  }

  static void fromText(llvm::StringRef text, Expression& expression) {
    if (text.empty()) return;
    for (const llvm::StringRef word : llvm::split(text, ' ')) {
      const auto [name, number] = word.split(':');
      const auto* found = std::ranges::find(kOps, std::string_view(name));
      Expression::Term term{static_cast<Op>(found - kOps.begin())};
      if (found == kOps.end() || (term.op < Op::Processors && !llvm::to_float(number, term.value)))
        refuse("'{}' is no term that this attnc knows", printable(word));
      expression.terms.push_back(term);
    }
  }
};

void require(bool holds, std::string_view what) {
  if (!holds) refuse("{} is out of range", what);
}

bool isIndex(double index, std::size_t count) {
  return index >= 0 && index < static_cast<double>(count);
}

void check(const Signature& signature) {
  require(!signature.tensors.empty() &&
              std::max(signature.symbols.size(), signature.tensors.size()) <= kMaxArguments &&
              signature.scalars.size() <= kMaxScalars,
          "the number of arguments");
  verifyConditions(signature);
  for (const Signature::Tensor& tensor : signature.tensors) {
    require(tensor.shape.size() <= kMaxRank, "a tensor's rank");
    for (const auto [factor, symbol] : tensor.shape)
      require(factor <= kMaxSize &&
                  (symbol == -1 ? factor >= 0
                                : factor >= 1 && isIndex(symbol, signature.symbols.size())),
              "a tensor's size");
  }
}

void check(const Expression& expression, const Signature& signature) {
  for (const auto [op, value] : expression.terms) {
    if (op == Op::Symbol) require(isIndex(value, signature.symbols.size()), "a symbol");
    if (op == Op::Scalar) require(isIndex(value, signature.scalars.size()), "a scalar");
  }
  Calculator().add(expression);
}

void check(const Parameter& parameter, const Plan& plan) {
  switch (parameter.kind) {
  case Parameter::Kind::Int32:
  case Parameter::Kind::Float32: return check(parameter.value, plan.signature);
  case Parameter::Kind::View:
  case Parameter::Kind::TensorMap:
  case Parameter::Kind::PackedMap:
    return require(
        isIndex(parameter.tensor, plan.signature.tensors.size() + plan.temporaries.size()),
        "a parameter's tensor");
  case Parameter::Kind::Workspace:
    return require(parameter.offset >= 0 && parameter.offset <= plan.workspaceBytes,
                   "an offset into the workspace");
  }
}

} // namespace

std::string jsonOf(const Plan& plan) {
  llvm::json::Value json = Codec<Schema>::encode(plan);
  // A release that knows no conditions refuses the field, as it must only where there are some.
  if (plan.signature.conditions.empty())
    json.getAsObject()->getObject("signature")->erase("conditions");
  return jsonText(json);
}

Plan parsePlan(std::string_view json) {
  Plan plan;
  Codec<Schema>::decodeFields(parseJsonObject(json), plan);
  check(plan.signature);
  require(plan.workspaceBytes >= 0, "the workspace's size");
  require(plan.temporaries.size() <= Temporary::kMost, "the number of temporaries");
  for (const Temporary& temporary : plan.temporaries) {
    require(temporary.sizes.size() <= kMaxRank, "a temporary's rank");
    for (const Expression& size : temporary.sizes) check(size, plan.signature);
  }
  for (const Staging& staging : plan.stagings)
    require(isIndex(staging.tensor, plan.signature.tensors.size()), "a staged tensor");
  for (const Step& step : plan.steps) {
    require(step.threads > 0 && step.sharedBytes >= 0, "a block's size");
    check(step.grid, plan.signature);
    for (const Parameter& parameter : step.parameters) check(parameter, plan);
  }
  return plan;
}

} // namespace attnc
