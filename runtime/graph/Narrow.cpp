// Queries and keys of 8 bits. Their scales multiply the products, so that the tensor cores can take
// the codes as they are.
#include "runtime/graph/Parts.h"

namespace attnc::graph {
namespace {

using Scales = CacheFormat::Scales;

/// A copy in memory, in the type `element`.
Tensor writeStored(Text& out, const Tensor& input, std::string name, std::string element) {
  Tensor stored = input.with({.name = std::move(name), .element = std::move(element)});
  out.line("  {} = attn.scatter {} : {} -> {} {{", stored.name, input.name, input.type(),
           stored.type());
  out.line("  ^bb0(%b: i32, %h: i32, %row: i32):");
  out.line("    attn.place %b, %h, %row");
  out.line("  }}");
  return stored;
}

/// NaN for each row of `input` that isn't finite, which its codes can't show.
Tensor writeWithNaN(Text& out, const Tensor& scales, const Tensor& input, const Operand& operand) {
  const Tensor zeros = input.with({.name = operand.name("Zeros")});
  openMap(out, zeros, {{"%x", input}});
  out.line("    %y = arith.subf %x, %x : f32");
  out.yield("%y");
  const Tensor taints = writeReduced(out, "sum", zeros, operand.name("Taints"));
  Tensor tainted = scales.with({.name = operand.name("Tainted")});
  openMap(out, tainted, {{"%x", scales}, {"%taint", taints}});
  out.line("    %y = arith.addf %x, %taint : f32");
  out.yield("%y");
  return tainted;
}

Tensor int8Scales(const Text& out, const Operand& operand) {
  const Tensor whole = operand.letter == 'q' ? out.query() : out.stored(operand);
  return whole.with({.name = operand.name("RowScales"), .columns = "1", .element = "f32"});
}

/// The scale of the query `i` or the key `j`, if the products need one.
std::optional<std::string> writeFactor(Text& out, Region& region, const Operand& operand) {
  const bool ofQueries = operand.letter == 'q';
  const Scales scales = operand.format.scales;
  if (ofQueries && scales == Scales::Tensor) return "%q_scale";
  if (!out.graph.hasInt8Products && scales != Scales::Block &&
      !(ofQueries && scales == Scales::Head))
    return std::nullopt;
  auto divided = [&](std::string_view name, const std::string& index, std::int64_t by) {
    return by == 1 ? index
                   : region.integer(operand.name(name), "floordivsi", index, region.constant(by));
  };
  const std::string batch = region.index('b');
  const std::string head =
      divided("Head", region.index('h'), scales == Scales::Head ? out.keys.group : operand.group);
  std::string entry =
      fmt::format("{}[{}, {}] : {}", operand.name("_scales"), batch, head, out.headScales(operand));
  if (out.graph.hasInt8Products) {
    const Tensor table = int8Scales(out, operand);
    const std::string row = region.index(ofQueries ? 'i' : 'j');
    entry = fmt::format("{}[{}, {}, {}, {}] : {}", table.name, batch, head, row, region.constant(0),
                        table.type());
  } else if (scales == Scales::Block) {
    const std::string block =
        divided("Block", region.index(ofQueries ? 'i' : 'j'), operand.format.groupSize.value_or(1));
    entry = fmt::format("{}[{}, {}, {}] : {}", operand.name("_scales"), batch, head, block,
                        out.blockScales(operand));
  }
  return region.define(operand.name("Factor"), "attn.lookup " + entry);
}

} // namespace

Tensor writeAsInt8(Text& out, const Tensor& input, Operand operand) {
  const std::string scalesName = int8Scales(out, operand).name;
  operand.format = {CacheFormat::Codes::Int8, Scales::Token};
  const Tensor exact = input.with({.name = operand.name("Exact"), .element = "f32"});
  out.line("  {} = attn.cast {} : {} to f32", exact.name, input.name, input.type());
  const auto [codes, scales] = writeQuantized(out, exact, operand);
  if (scales) writeStored(out, writeWithNaN(out, *scales, exact, operand), scalesName, "f32");
  return writeDequantized(out, {writeStored(out, codes, operand.name("Int8"), "i8")}, operand);
}

std::string writeDescaled(Text& out, Region& region) {
  const auto ofQuery = writeFactor(out, region, out.queries),
             ofKey = writeFactor(out, region, out.keys);
  if (!ofQuery && !ofKey) return "%s";
  const std::string factor =
      ofQuery && ofKey
          ? region.define("%factors", fmt::format("arith.mulf {}, {} : f32", *ofQuery, *ofKey))
          : ofQuery.value_or(ofKey.value_or(""));
  return region.define("%descaled", fmt::format("arith.mulf %s, {} : f32", factor));
}

Tensor writeScalesByRow(Text& out, const Operand& operand) {
  Tensor scales = out.stored(operand).with(
      {.name = operand.name("RowScales"), .columns = "1", .element = "f32"});
  out.line("  {} = attn.map -> {} {{", scales.name, scales.type());
  Region region(out, Region::Kind::Map);
  const std::string batch = region.index('b'), head = region.index('h'), row = region.index('i');
  region.integer("%block", "floordivsi", row,
                 region.constant(operand.format.groupSize.value_or(1)));
  out.line("    %factor = attn.lookup {}[{}, {}, %block] : {}", operand.name("_scales"), batch,
           head, out.blockScales(operand));
  out.yield("%factor");
  return scales;
}

} // namespace attnc::graph
