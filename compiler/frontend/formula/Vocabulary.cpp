#include "compiler/frontend/formula/Vocabulary.h"

#include "compiler/Signature.h"
#include "compiler/frontend/formula/Tokens.h"

#include <fmt/ranges.h>
#include <llvm/ADT/APInt.h>
#include <llvm/ADT/StringRef.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace attnc::formula {

using Values = std::span<const Value>;

struct Function {
  std::string_view name;
  std::string_view parameters; ///< ending in `...` if more may follow
  Value (*apply)(Arithmetic&, Values);
};

namespace {

template <auto Combine> Value reduce(Arithmetic& a, Values x) {
  Value result = x[0];
  for (const Value& next : x.subspan(1)) result = (a.*Combine)(result, next);
  return result;
}

Value sigmoid(Arithmetic& a, Values x) {
  const Value one = Value::number(1);
  return a.divide(one, a.add(one, a.math("exp", a.negate(x[0]))));
}

constexpr std::array<Function, 14> kFunctions{{
    {"min", "x, y, ...", reduce<&Arithmetic::minimum>},
    {"max", "x, y, ...", reduce<&Arithmetic::maximum>},
    {"abs", "x", [](Arithmetic& a, Values x) { return a.absolute(x[0]); }},
    {"tanh", "x", [](Arithmetic& a, Values x) { return a.math("tanh", x[0]); }},
    {"exp", "x", [](Arithmetic& a, Values x) { return a.math("exp", x[0]); }},
    {"exp2", "x", [](Arithmetic& a, Values x) { return a.math("exp2", x[0]); }},
    {"log", "x", [](Arithmetic& a, Values x) { return a.math("log", x[0]); }},
    {"sqrt", "x", [](Arithmetic& a, Values x) { return a.math("sqrt", x[0]); }},
    {"sigmoid", "x", sigmoid},
    {"relu", "x", [](Arithmetic& a, Values x) { return a.maximum(x[0], Value::whole(0)); }},
    {"floor", "x",
     [](Arithmetic& a, Values x) {
       return x[0].isFloat() ? a.math("floor", x[0]) : a.add(x[0], Value::whole(0));
     }},
    {"float", "x", [](Arithmetic& a, Values x) { return a.toFloat(x[0]); }},
    {"clamp", "x, low, high",
     [](Arithmetic& a, Values x) { return a.minimum(a.maximum(x[0], x[1]), x[2]); }},
    {"where", "condition, x, y",
     [](Arithmetic& a, Values x) { return a.select(x[0], x[1], x[2]); }},
}};

constexpr std::string_view kIntegers = "bhijMN";
constexpr std::array<std::string_view, 10> kVariables{"s", "b", "h",   "i",    "j",
                                                      "M", "N", "inf", "True", "False"};

/// What other libraries call things.
constexpr std::pair<std::string_view, std::string_view> kSynonyms[] = {
    {"score", "s"},    {"batch", "b"}, {"head", "h"},      {"q_idx", "i"},
    {"q", "i"},        {"query", "i"}, {"kv_idx", "j"},    {"k_idx", "j"},
    {"k", "j"},        {"key", "j"},   {"minimum", "min"}, {"maximum", "max"},
    {"clip", "clamp"}, {"ln", "log"},  {"pow", "**"},      {"infinity", "inf"}};

const Function* findFunction(std::string_view name) {
  const auto* found = std::ranges::find(kFunctions, name, &Function::name);
  return found == kFunctions.end() ? nullptr : found;
}

[[noreturn]] void refuseUnknown(std::string_view kind, std::string_view name,
                                std::span<const std::string_view> known) {
  throw Mistake(name, "unknown {} '{}'{}{}", kind, name, suggestion(name, known),
                fmt::format("\nnote: the {}s are {}", kind, fmt::join(known, ", ")));
}

} // namespace

std::string suggestion(std::string_view typo, std::span<const std::string_view> words) {
  std::string_view best;
  // Twice the edit distance, less one for the same letters in another order.
  std::size_t least = 2 * (typo.size() / 3) + 2;
  for (const std::string_view word : words) {
    std::size_t distance = 2 * llvm::StringRef(typo).edit_distance_insensitive(word);
    if (distance > 1 && std::ranges::is_permutation(typo, word)) distance = 1;
    if (distance >= least) continue;
    least = distance;
    best = word;
  }
  for (const auto& [synonym, word] : kSynonyms)
    if (synonym == typo) best = word;
  return best.empty() ? "" : fmt::format("; did you mean '{}'?", best);
}

Value numberOf(std::string_view digits) {
  std::string plain(digits);
  std::erase(plain, '_');
  llvm::StringRef text = plain;
  const bool isHex = text.consume_front_insensitive("0x");
  if (llvm::APInt whole; !text.getAsInteger(isHex ? 16 : 10, whole)) {
    if (whole.getActiveBits() > 63)
      throw Mistake(digits, "this integer doesn't fit in 64 bits; write it as a float, as in 1e20");
    return Value::whole(whole.getZExtValue());
  }
  double real = 0;
  if (isHex || !llvm::StringRef("0123456789.").contains(text.back()) || text.getAsDouble(real))
    throw Mistake(digits,
                  "'{}' is not a number; write one as in 1024, 0.5 or 1e-3, and a product "
                  "with '*'",
                  digits);
  if (!std::isfinite(static_cast<float>(real)))
    throw Mistake(digits, "this number is too large for an f32; for infinity, write 'inf'");
  return Value::number(real);
}

Value variable(std::string_view name, Role role, const Names& names) {
  if (name == "True" || name == "False") return Value::truth(name == "True");
  if (name == "inf") return Value::number(INFINITY);
  if (name.size() == 1 && kIntegers.find(name) != std::string_view::npos)
    return {Value::Type::Int, names(name[0]), 0, kMaxSize};
  if (name == "s" && role == Role::Score) return {Value::Type::Float, "%s"};
  if (name == "s")
    throw Mistake(name, "a mask can't read the score 's'; hide by score in the score formula, as "
                        "in 's if s > 0 else -inf'");
  if (const Function* function = findFunction(name))
    throw Mistake(name, "'{0}' is a function; call it as {0}({1})", name, function->parameters);
  refuseUnknown("name", name, std::span(kVariables).subspan(role == Role::Mask ? 1 : 0));
}

const Function& functionNamed(std::string_view name) {
  if (const Function* function = findFunction(name)) return *function;
  if (std::ranges::count(kVariables, name) != 0)
    throw Mistake(name, "'{0}' is not a function; for a product, write '{0} * (...)'", name);
  std::array<std::string_view, kFunctions.size()> names;
  std::ranges::transform(kFunctions, names.begin(), &Function::name);
  refuseUnknown("function", name, names);
}

Value call(Arithmetic& arithmetic, const Function& function, std::string_view name,
           Values arguments) {
  const auto commas = static_cast<std::size_t>(std::ranges::count(function.parameters, ','));
  if (function.parameters.ends_with("...") ? arguments.size() < commas
                                           : arguments.size() != commas + 1)
    throw Mistake(name, "'{0}' got {1} argument{2}; call it as {0}({3})", name, arguments.size(),
                  arguments.size() == 1 ? "" : "s", function.parameters);
  return function.apply(arithmetic.at(name), arguments);
}

} // namespace attnc::formula
