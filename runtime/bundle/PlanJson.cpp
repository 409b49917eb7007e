// Stored plans outlive this release. A field or an enumerator that Plan gains gets a new name here,
// and a default under which the old plans launch as they did. The structured bindings stop
// compiling until it has one.
#include "runtime/bundle/PlanJson.h"

#include "compiler/Condition.h"
#include "runtime/bundle/Codec.h"
#include "runtime/launch/Calculator.h"

#include <fmt/ranges.h>

namespace attnc {
namespace {

using Op = Expression::Op;

constexpr std::array<std::string_view, 11> kOps{"constant", "symbol",   "scalar",   "processors",
                                                "add",      "subtract", "multiply", "floordiv",
                                                "ceildiv",  "min",      "max"};
static_assert(kOps.size() == static_cast<std::size_t>(Op::Max) + 1);

struct Schema {
  static Names names(DType) { return typeNames(); }
  static Names names(Parameter::Kind) {
    return {"int32", "float32", "view", "tensor_map", "workspace"};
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

  static void fields(Extent& extent, const auto& visit) {
    auto& [factor, symbol] = extent;
    visit("factor", factor), visit("symbol", symbol);
  }
  static void fields(Signature::Symbol& symbol, const auto& visit) {
    auto& [name, hint] = symbol;
    visit("name", name), visit("hint", hint);
  }
  static void fields(Signature::Tensor& tensor, const auto& visit) {
    auto& [name, type, shape, isOutput, isUpdated] = tensor;
    visit("name", name), visit("type", type), visit("shape", shape);
    visit("output", isOutput), visit("updated", isUpdated);
  }
  static void fields(Signature::Scalar& scalar, const auto& visit) {
    auto& [name, type, defaultValue, positive] = scalar;
    visit("name", name), visit("type", type), visit("default", defaultValue);
    visit("positive", positive);
  }
  static void fields(Signature& signature, const auto& visit) {
    auto& [name, symbols, tensors, scalars, conditions] = signature;
    visit("name", name), visit("symbols", symbols), visit("tensors", tensors);
    visit("scalars", scalars), visit("conditions", conditions);
  }
  static void fields(Parameter& parameter, const auto& visit) {
    auto& [kind, name, value, tensor, boxRows, offset] = parameter;
    visit("kind", kind), visit("name", name), visit("value", value), visit("tensor", tensor);
    visit("box_rows", boxRows), visit("offset", offset);
  }
  static void fields(Step& step, const auto& visit) {
    auto& [kernel, grid, threads, sharedBytes, launchesEarly, parameters] = step;
    visit("kernel", kernel), visit("grid", grid), visit("threads", threads);
    visit("shared_bytes", sharedBytes), visit("launches_early", launchesEarly);
    visit("parameters", parameters);
  }
  static void fields(Staging& staging, const auto& visit) {
    auto& [tensor, kernel] = staging;
    visit("tensor", tensor), visit("kernel", kernel);
  }
  static void fields(Temporary& temporary, const auto& visit) {
    auto& [type, sizes] = temporary;
    visit("type", type), visit("sizes", sizes);
  }
  static void fields(Plan& plan, const auto& visit) {
    auto& [signature, steps, stagings, temporaries, workspaceBytes] = plan;
    visit("signature", signature), visit("steps", steps), visit("stagings", stagings);
    visit("temporaries", temporaries), visit("workspace_bytes", workspaceBytes);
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
