#include "tests/compiler/GraphWriter.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <memory>
#include <regex>
#include <utility>

namespace attnc::test {
namespace {

/// `%a, %b words : types`
std::string operands(const std::vector<Node>& nodes, std::string_view words = "") {
  std::vector<std::string> names, types;
  for (const Node& node : nodes) {
    names.push_back(node.name);
    types.push_back(node.typeText());
  }
  return fmt::format("{}{} : {}", fmt::join(names, ", "), words, fmt::join(types, ", "));
}

Shape withLast(Shape shape, std::string size) {
  shape.back() = std::move(size);
  return shape;
}

DType inRegions(DType type) { return byteSize(type) == 2 ? DType::F32 : type; }

} // namespace

std::string Node::typeText() const {
  return fmt::format("[{}] {}", fmt::join(shape, ", "), nameOf(type));
}

GraphWriter::GraphWriter(std::map<std::string, int64_t> symbols)
    : call_{std::move(symbols)}, hints_(call_.symbols) {}

int64_t GraphWriter::sizeOf(const std::string& size) const {
  if (const size_t star = size.find('*'); star != std::string::npos)
    return std::stoll(size) * call_.symbols.at(size.substr(star + 1));
  return call_.symbols.contains(size) ? call_.symbols.at(size) : std::stoll(size);
}

std::string GraphWriter::finish(const Node& out, const std::optional<Node>& lse) const {
  std::vector<std::string> hints;
  for (const auto& [name, value] : hints_)
    if (!fixed_.contains(name)) hints.push_back(fmt::format("{} = {}", name, value));
  std::string text = fmt::format(
      "attn.graph @generated(\n    {})\n    -> (out{}) hints {{{}}}{} {{\n{}  attn.return {}\n}}\n",
      fmt::join(inputs_, ",\n    "), lse ? ", lse" : "", fmt::join(hints, ", "),
      batchInvariant_ ? " batch_invariant" : "", body_.text,
      lse ? operands({out, *lse}) : operands({out}));
  for (const std::string& symbol : fixed_)
    text = std::regex_replace(text, std::regex(fmt::format(R"(\b{}\b)", symbol)),
                              std::to_string(sizeOf(symbol)));
  return text;
}

Node GraphWriter::input(std::string name, const Shape& shape, DType type,
                        const std::function<double(int64_t)>& element) {
  if (call_.inputs.contains(name)) name += std::to_string(inputs_.size());
  int64_t count = 1;
  for (const std::string& size : shape) count *= sizeOf(size);
  Values& values = call_.inputs[name];
  for (int64_t n = 0; n < count; ++n) values.push_back(element(n));
  Node node{"%" + name, shape, type};
  inputs_.push_back(fmt::format("{}: {}", node.name, node.typeText()));
  return node;
}

Term GraphWriter::scalar(double value, DType type, bool positive) {
  const std::string name = fmt::format("%scalar{}", inputs_.size());
  inputs_.push_back(fmt::format("{}: {} {{default = {:.{}f}{}}}", name, nameOf(type), value,
                                type == DType::F32 ? 12 : 0, positive ? ", positive" : ""));
  return {body_, name, type, [value](const Position&) { return static_cast<int64_t>(value); }};
}

Term GraphWriter::dim(const std::string& symbol) {
  if (fixed_.contains(symbol)) return constant(static_cast<double>(sizeOf(symbol)), DType::I32);
  return {body_, body_.define(fmt::format("attn.dim \"{}\"", symbol)), DType::I32,
          [size = sizeOf(symbol)](const Position&) { return size; }};
}

Term GraphWriter::lookUp(const Node& table, const Terms& indices) {
  std::vector<std::string> names;
  std::vector<std::pair<Term::Evaluate, int64_t>> axes;
  for (const Term& index : indices) {
    names.push_back(index.name);
    axes.emplace_back(index.at, sizeOf(table.shape.at(axes.size())));
  }
  const auto values = std::make_shared<Values>(call_.inputs.at(table.name.substr(1)));
  return {body_,
          body_.define(fmt::format("attn.lookup {}[{}] : {}", table.name, fmt::join(names, ", "),
                                   table.typeText())),
          inRegions(table.type), [axes, values](const Position& p) -> int64_t {
            if (values->empty()) return 0;
            int64_t offset = 0;
            for (const auto& [index, size] : axes)
              offset = offset * size + std::clamp<int64_t>(index(p), 0, size - 1);
            return static_cast<int64_t>((*values)[offset]);
          }};
}

Indices GraphWriter::indicesNamed(const std::function<std::string(int)>& name) {
  auto index = [&](int axis, int64_t Position::* field) {
    return Term(body_, name(axis), DType::I32, [field](const Position& p) { return p.*field; });
  };
  return {index(0, &Position::b), index(1, &Position::h), index(2, &Position::i),
          index(3, &Position::j)};
}

Indices GraphWriter::indices() {
  return indicesNamed([&](int axis) { return body_.define(fmt::format("attn.index {}", axis)); });
}

std::pair<std::string, DType> GraphWriter::region(const Terms& arguments,
                                                  const std::function<Term()>& body) {
  std::vector<std::string> declared;
  for (const Term& argument : arguments)
    declared.push_back(fmt::format("{}: {}", argument.name, nameOf(argument.type)));
  std::string outside = std::exchange(body_.text, "");
  const Term result = body();
  return {fmt::format("{{\n  ^bb0({}):\n{}  attn.yield {} : {}\n  }}", fmt::join(declared, ", "),
                      std::exchange(body_.text, std::move(outside)), result.name,
                      nameOf(result.type)),
          result.type};
}

Node GraphWriter::map(const std::vector<Node>& inputs,
                      const std::function<Term(const Terms&)>& function, Shape least) {
  Node result{"", std::move(least)};
  Terms elements;
  for (const Node& input : inputs) {
    result.shape.resize(input.shape.size(), "1");
    for (size_t axis = 0; axis < input.shape.size(); ++axis)
      if (input.shape[axis] != "1") result.shape[axis] = input.shape[axis];
    elements.emplace_back(body_, body_.newName(), inRegions(input.type));
  }
  const auto [text, type] = region(elements, [&] { return function(elements); });
  result.type = type;
  result.name = body_.define(fmt::format(
      "attn.map {} -> {} {}", inputs.empty() ? "" : operands(inputs), result.typeText(), text));
  return result;
}

Node GraphWriter::mask(const Node& scores, const std::function<Term(const Indices&)>& visible) {
  const Indices at = indicesNamed([&](int) { return body_.newName(); });
  const std::string text = region({at.b, at.h, at.i, at.j}, [&] { return visible(at); }).first;
  return {body_.define(fmt::format("attn.mask {} {}", operands({scores}), text)), scores.shape,
          scores.type};
}

Node GraphWriter::matmul(const Node& a, const Node& b, bool transposeB) {
  return {body_.define("attn.matmul " + operands({a, b}, transposeB ? " transpose_b" : "")),
          withLast(a.shape, b.shape[transposeB ? 2 : 3])};
}

Node GraphWriter::repeatHeads(const Node& input, int64_t count) {
  if (count == 1) return input;
  Shape shape = input.shape;
  shape[1] = fmt::format("{}*{}", count, shape[1]);
  return {body_.define("attn.repeat_heads " + operands({input}, fmt::format(" by {}", count))),
          shape, input.type};
}

Node GraphWriter::cast(const Node& input, DType to) {
  if (input.type == to) return input;
  return {body_.define(fmt::format("attn.cast {} to {}", operands({input}), nameOf(to))),
          input.shape, to};
}

Node GraphWriter::softmax(const Node& input) {
  return {body_.define("attn.softmax " + operands({input})), input.shape, input.type};
}

Node GraphWriter::reduce(const std::string& op, const Node& input, const std::string& rest) {
  Shape shape = withLast(input.shape, "1");
  if (op == "logsumexp" && rest.empty()) shape.pop_back();
  return {body_.define(fmt::format("attn.{} {}", op, operands({input}, rest))), shape};
}

Node GraphWriter::slice(const Node& input, int64_t from, int64_t count, int64_t step) {
  return {body_.define("attn.slice " + operands({input}, fmt::format(" from {} count {} step {}",
                                                                     from, count, step))),
          withLast(input.shape, std::to_string(count)), input.type};
}

Node GraphWriter::concat(const std::vector<Node>& inputs, bool interleaved) {
  int64_t width = 0;
  for (const Node& input : inputs) width += sizeOf(input.shape.back());
  return {body_.define("attn.concat " + operands(inputs, interleaved ? " interleaved" : "")),
          withLast(inputs[0].shape, std::to_string(width)), inputs[0].type};
}

Node GraphWriter::move(const std::string& head, Node result, const Place& place) {
  const Indices at = indicesNamed([&](int) { return body_.newName(); });
  std::string outside = std::exchange(body_.text, "");
  const Terms to = place(at);
  const std::string inside = std::exchange(body_.text, std::move(outside));
  result.name = body_.define(fmt::format(
      "{} -> {} {{\n  ^bb0({}: i32, {}: i32, {}: i32):\n{}  attn.place {}, {}, {}{}\n  }}", head,
      result.typeText(), at.b.name, at.h.name, at.i.name, inside, to[0].name, to[1].name,
      to[2].name, to.size() > 3 ? " of " + to[3].name : ""));
  return result;
}

Node GraphWriter::gather(const Node& source, const Shape& shape, const Place& place) {
  return move("attn.gather " + operands({source}), {"", shape, source.type}, place);
}

Node GraphWriter::scatter(const Node& input, const Node& target, const Place& place) {
  return move("attn.scatter " +
                  operands({input}, target.name.empty() ? "" : " into " + target.name),
              target, place);
}

Node GraphWriter::dequantize(const Node& codes, const std::optional<Node>& scales, int bits,
                             DType to) {
  const std::string words = bits == 8 ? "" : fmt::format(" bits {}", bits);
  return {body_.define(fmt::format(
              "attn.dequantize {} to {}",
              scales ? operands({codes, *scales}, words) : operands({codes}, words), nameOf(to))),
          withLast(codes.shape, std::to_string(sizeOf(codes.shape.back()) * 8 / bits)), to};
}

} // namespace attnc::test
