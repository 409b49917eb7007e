// Single ops, with their result types.
#include "compiler/frontend/standard/Parts.h"

#include <fmt/ranges.h>

namespace attnc::graph {

void openMap(Text& out, const Tensor& result,
             const std::vector<std::pair<std::string, Tensor>>& inputs) {
  std::vector<std::string> names, types, arguments;
  for (const auto& [argument, input] : inputs) {
    names.push_back(input.name);
    types.push_back(input.type());
    arguments.push_back(argument + ": f32");
  }
  out.text += fmt::format("  {} = attn.map {} : {} -> {} {{\n  ^bb0({}):\n", result.name,
                          fmt::join(names, ", "), fmt::join(types, ", "), result.element,
                          fmt::join(arguments, ", "));
}

Tensor writeSlice(Text& out, const Tensor& input, std::string name, std::int64_t from,
                  std::int64_t count, std::int64_t step) {
  if (count == input.width()) return input;
  out.line("  {} = attn.slice {} from {} count {}{} : {}", name, input.name, from, count,
           step == 1 ? "" : fmt::format(" step {}", step), input.type());
  return input.with({.name = std::move(name), .columns = std::to_string(count)});
}

Tensor writeConcat(Text& out, const std::vector<Tensor>& inputs, std::string name,
                   bool interleaved) {
  if (inputs.size() == 1) return inputs[0];
  std::vector<std::string> names, types;
  std::int64_t width = 0;
  for (const Tensor& input : inputs) {
    names.push_back(input.name);
    types.push_back(input.type());
    width += input.width();
  }
  out.text += fmt::format("  {} = attn.concat {}{} : {}\n", name, fmt::join(names, ", "),
                          interleaved ? " interleaved" : "", fmt::join(types, ", "));
  return inputs[0].with({.name = std::move(name), .columns = std::to_string(width)});
}

Tensor writeProducts(Text& out, const Tensor& rows, const Tensor& columns, std::string name) {
  out.line("  {} = attn.matmul {}, {} transpose_b : {}, {}", name, rows.name, columns.name,
           rows.type(), columns.type());
  return rows.with({.name = std::move(name), .columns = columns.rows, .element = "f32"});
}

Tensor writeStored(Text& out, const Tensor& input, std::string name, std::string element) {
  Tensor stored = input.with({.name = std::move(name), .element = std::move(element)});
  out.line("  {} = attn.scatter {} : {} -> {} {{", stored.name, input.name, input.type(),
           stored.type());
  out.line("  ^bb0(%b: i32, %h: i32, %row: i32):");
  out.line("    attn.place %b, %h, %row");
  out.line("  }}");
  return stored;
}

Tensor writeReduced(Text& out, std::string_view op, const Tensor& input, std::string name) {
  out.line("  {} = attn.{} {} : {}", name, op, input.name, input.type());
  return input.with({.name = std::move(name), .columns = "1"});
}

Tensor writeRepeated(Text& out, const Tensor& input, std::string name, std::int64_t group) {
  if (group == 1) return input;
  out.line("  {} = attn.repeat_heads {} by {} : {}", name, input.name, group, input.type());
  return input.with({.name = std::move(name), .heads = out.heads(1)});
}

} // namespace attnc::graph
