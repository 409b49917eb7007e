#include "compiler/emit/LaunchComment.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

namespace attnc {
namespace {

constexpr size_t kWidth = 100, kLongestTerm = 32;

using Terms = std::vector<std::string>;

/// A name from the graph, with nothing in it that could end a comment.
std::string tame(std::string_view name) {
  std::string text(name.substr(0, 40));
  std::ranges::replace_if(text, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return text;
}

/// Long subexpressions go into `terms`, and are written t1, t2 and so on.
std::string textOf(const Expression& expression, const Signature& signature, Terms& terms) {
  using Op = Expression::Op;
  std::vector<std::string> stack, results;
  auto bare = [](const std::string& text) {
    return text.starts_with('(') ? text.substr(1, text.size() - 2) : text;
  };
  auto combine = [&](std::string_view pattern, bool isCall) {
    const std::string b = std::move(stack.back());
    stack.pop_back();
    stack.back() = isCall ? fmt::format(fmt::runtime(pattern), bare(stack.back()), bare(b))
                          : fmt::format(fmt::runtime(pattern), stack.back(), b);
    if (stack.back().size() <= kLongestTerm) return;
    const std::string term = bare(stack.back());
    const auto index = std::ranges::find(terms, term) - terms.begin();
    if (index == std::ssize(terms)) terms.push_back(term);
    stack.back() = fmt::format("t{}", index + 1);
  };
  for (const auto& [op, value] : expression.terms) {
    switch (op) {
    case Op::Constant: stack.push_back(fmt::format("{:.10g}", value)); break;
    case Op::Symbol:
      stack.push_back(tame(signature.symbols[static_cast<size_t>(value)].name));
      break;
    case Op::Scalar:
      stack.push_back(tame(signature.scalars[static_cast<size_t>(value)].name));
      break;
    case Op::Again: stack.push_back(results[results.size() - static_cast<size_t>(value)]); break;
    case Op::Processors: stack.emplace_back("SMs"); break;
    case Op::Add: combine("({} + {})", false); break;
    case Op::Subtract: combine("({} - {})", false); break;
    case Op::Multiply: combine("({} * {})", false); break;
    case Op::FloorDivide: combine("({} / {})", false); break;
    case Op::CeilDivide: combine("ceilDivide({}, {})", true); break;
    case Op::Min: combine("min({}, {})", true); break;
    case Op::Max: combine("max({}, {})", true); break;
    }
    results.push_back(stack.back());
  }
  return bare(stack.back());
}

std::string textOf(const Signature::Tensor& tensor, const Signature& signature) {
  std::vector<std::string> sizes;
  for (const auto& [factor, symbol] : tensor.shape) {
    const std::string name = symbol < 0 ? "" : tame(signature.symbols[symbol].name);
    sizes.push_back(symbol < 0    ? std::to_string(factor)
                    : factor == 1 ? name
                                  : fmt::format("{}*{}", factor, name));
  }
  return fmt::format("[{}] {}", fmt::join(sizes, ", "), nameOf(tensor.type));
}

std::string textOf(const Parameter& parameter, const Signature& signature, Terms& terms) {
  auto tensor = [&] {
    const auto past = parameter.tensor - std::ssize(signature.tensors);
    return past < 0 ? tame(signature.tensors[parameter.tensor].name)
                    : fmt::format("temporary{}", past + 1);
  };
  switch (parameter.kind) {
  case Parameter::Kind::Int32:
  case Parameter::Kind::Float32: return textOf(parameter.value, signature, terms);
  case Parameter::Kind::View:
    return fmt::format("{}'s address, strides in elements, and sizes", tensor());
  case Parameter::Kind::TensorMap:
    return fmt::format("a tensor map of {}, with boxes of {} bytes by {} rows", tensor(),
                       Parameter::kBoxBytes, parameter.boxRows);
  case Parameter::Kind::PackedMap:
    return fmt::format(
        "a tensor map of {} in 5 dimensions, with boxes of {} bytes by {} rows. Its "
        "sizes are the columns, 2^30, the heads, 2^31 - 1 and 2^31 - 1. With s for "
        "a row's stride in bytes, its strides are s, a head's, s, and -s modulo 2^34",
        tensor(), Parameter::kBoxBytes, parameter.boxRows);
  case Parameter::Kind::Workspace:
    return "8 aligned bytes of device memory, holding anything, that no overlapping launch uses";
  }
  return {};
}

/// Adds `text` as comment lines, of which the later ones are indented further.
void addLines(std::string& comment, size_t indent, std::string_view text) {
  for (size_t hanging = 0;; hanging = indent == 0 ? 0 : 4) {
    const size_t room = kWidth - 3 - indent - hanging;
    const size_t cut =
        text.size() <= room ? text.size() : std::min(text.rfind(' ', room), text.size());
    comment += text.empty()
                   ? "//\n"
                   : fmt::format("// {:{}}{}\n", "", indent + hanging, text.substr(0, cut));
    if (cut == text.size()) return;
    text.remove_prefix(cut + 1);
  }
}

} // namespace

std::string launchComment(const Plan& plan, const Gpu& gpu) {
  const Signature& signature = plan.signature;
  std::string comment;
  auto say = [&](std::string_view text, size_t indent = 0) { addLines(comment, indent, text); };
  const std::string architecture = architectureName(gpu.capability);
  say(fmt::format(
      "The graph {}, compiled by attnc for the {}. This file includes nothing. Build it with "
      "NVRTC (-arch={} -std=c++17) or nvcc (-gencode=arch=compute_{},code={}).",
      tame(signature.name), gpu.name, architecture, architecture.substr(3), architecture));
  say("");
  for (const Signature::Tensor& tensor : signature.tensors)
    say(fmt::format("{:6} {}: {}",
                    tensor.isOutput    ? "output"
                    : tensor.isUpdated ? "update"
                                       : "input",
                    tame(tensor.name), textOf(tensor, signature)),
        2);
  for (const Signature::Scalar& scalar : signature.scalars)
    say(fmt::format("scalar {}: {}{}{}", tame(scalar.name), nameOf(scalar.type),
                    scalar.positive ? ", positive" : "",
                    scalar.defaultValue ? fmt::format(", usually {:.9g}", *scalar.defaultValue)
                                        : ""),
        2);
  for (const std::string& condition : signature.conditions)
    say(fmt::format("right only where {}", condition), 2);

  Terms sizeTerms;
  for (const Temporary& temporary : plan.temporaries) {
    std::vector<std::string> sizes;
    sizes.reserve(temporary.sizes.size());
    for (const Expression& size : temporary.sizes)
      sizes.push_back(textOf(size, signature, sizeTerms));
    say(fmt::format("temporary{}: [{}] {}", &temporary - plan.temporaries.data() + 1,
                    fmt::join(sizes, ", "), nameOf(temporary.type)),
        2);
  }

  for (size_t n = 0; n < sizeTerms.size(); ++n)
    say(fmt::format("where t{} = {}", n + 1, sizeTerms[n]), 4);

  for (const Step& step : plan.steps) {
    Terms terms;
    say("");
    say(fmt::format("{} {} with", &step == plan.steps.data() ? "Launch" : "Then launch",
                    step.kernel));
    say(fmt::format("grid: {} blocks", textOf(step.grid, signature, terms)), 2);
    say(fmt::format("block: {} threads", step.threads), 2);
    say(fmt::format("dynamic shared memory: {} bytes (raise the function's "
                    "MAX_DYNAMIC_SHARED_SIZE_BYTES attribute first)",
                    step.sharedBytes),
        2);
    say("and these arguments:");
    for (const Parameter& parameter : step.parameters)
      say(fmt::format("{} = {}", parameter.name, textOf(parameter, signature, terms)), 2);
    say(terms.empty() ? "where / rounds down." : "where / rounds down, and");
    for (size_t n = 0; n < terms.size(); ++n) say(fmt::format("t{} = {}", n + 1, terms[n]), 2);
  }
  say("");
  say("Skip a launch of no blocks. An empty tensor has a null address, and strides of zero.");
  if (gpu.family == Family::Hopper)
    say("Make tensor maps with cuTensorMapEncodeTiled: 4 dimensions unless said, innermost first, "
        "no "
        "interleave, "
        "128-byte swizzle and zero fill. Programmatic stream serialization is safe, and saves "
        "time, except for the first launch after one that was skipped.");
  say("A tensor of rank 4 needs a stride of 1 along its last axis, and an address and other "
      "strides "
      "that are multiples of 16 bytes. The attnc_copy kernels convert any other view, "
      "with any grid of 256 threads a block.");
  return comment;
}

} // namespace attnc
