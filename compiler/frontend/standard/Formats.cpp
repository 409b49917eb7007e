// Between a cache's codes and scales, and the numbers that they stand for.
#include "compiler/frontend/formula/Arithmetic.h"
#include "compiler/frontend/standard/Parts.h"

#include <numeric>

namespace attnc::graph {
namespace {

using Codes = CacheFormat::Codes;
using Scales = CacheFormat::Scales;

double largestCode(Codes codes) {
  constexpr double kLargestE4M3 = 448, kLargestE5M2 = 57344;
  if (codes == Codes::E4M3) return kLargestE4M3;
  if (codes == Codes::E5M2) return kLargestE5M2;
  return (1 << ((codes == Codes::Int8 ? 8 : packedBits(codes)) - 1)) - 1;
}

/// `%result = op %x, number`.
void writeWithNumber(Text& out, std::string_view result, std::string_view op, std::string_view x,
                     double number) {
  out.line("    {}Number = arith.constant {} : f32", result, formula::floatLiteral(number));
  out.line("    {0} = arith.{1} {2}, {0}Number : f32", result, op, x);
}

/// Multiplies or divides by the scale of the tensor, or of the head.
Tensor writeWithScale(Text& out, const Tensor& input, const Tensor& result, std::string_view op,
                      const Operand& operand, std::int64_t group) {
  const Scales scales = operand.format.scales;
  if (scales != Scales::Tensor && scales != Scales::Head) return input;
  openMap(out, result, {{"%x", input}});
  std::string factor = operand.name("_scale");
  if (scales == Scales::Head) {
    Region region(out, Region::Kind::Map);
    const std::string batch = region.index('b');
    std::string head = region.index('h');
    if (group != 1) head = region.integer("%head", "floordivsi", head, region.constant(group));
    factor =
        region.define("%factor", fmt::format("attn.lookup {}[{}, {}] : {}", operand.name("_scales"),
                                             batch, head, out.headScales(operand)));
  }
  out.line("    %y = arith.{} %x, {} : f32", op, factor);
  out.yield("%y");
  return result;
}

/// The scale at which a group's largest magnitude gets the largest code. It is rounded up to a
/// normal number of the type that stores it, so that the codes are made with the scale that reads
/// them.
Tensor writeGroupScales(Text& out, const Tensor& largest, const Operand& operand) {
  const CacheFormat& format = operand.format;
  Tensor scale = largest.with({.name = operand.name("Scales")});
  openMap(out, scale, {{"%x", largest}});
  const bool isF16 = format.scaleType == DType::F16;
  constexpr double kLeastF16 = 0x1p-14, kMostF16 = 65504, kBound = 0x1p100;
  writeWithNumber(out, "%exact", "divf", "%x", largestCode(format.codes));
  writeWithNumber(out, "%normal", "maxnumf", "%exact", isF16 ? kLeastF16 : 1 / kBound);
  writeWithNumber(out, "%finite", "minnumf", "%normal", isF16 ? kMostF16 : kBound);
  if (format.scaleType == DType::F32) {
    out.yield("%finite");
    return scale;
  }
  const std::int64_t unit = isF16 ? 1 << 13 : 1 << 16; // the last place, in an f32's bits
  Region region(out, Region::Kind::Map);
  out.line("    %bits = arith.bitcast %finite : f32 to i32");
  region.integer("%raised", "addi", "%bits", region.constant(unit - 1));
  region.integer("%cut", "andi", "%raised", region.constant(-unit));
  out.line("    %rounded = arith.bitcast %cut : i32 to f32");
  out.yield("%rounded");
  return scale;
}

/// In a map that has the float `code`: its nearest integer that fits, as `bits` unsigned bits.
std::string writeField(Text& out, Region& region, const std::string& code, int bits) {
  const int half = 1 << (bits - 1);
  writeWithNumber(out, code + "Up", "addf", code, 0.5);
  out.line("    {0}Near = math.floor {0}Up : f32", code);
  writeWithNumber(out, code + "Low", "maxnumf", code + "Near", -half);
  writeWithNumber(out, code + "High", "minnumf", code + "Low", half - 1);
  out.line("    {0}Whole = arith.fptosi {0}High : f32 to i32", code);
  return region.integer(code + "Field", "andi", code + "Whole", region.constant(2 * half - 1));
}

/// A run is the fewest codes that fill whole bytes. Each of its bytes is one map.
Tensor writeBytes(Text& out, const Tensor& codes, const Operand& operand, int bits) {
  const int runBits = std::lcm(bits, 8), runCodes = runBits / bits;
  std::vector<Tensor> members, bytes;
  members.reserve(runCodes);
  for (int code = 0; code < runCodes; ++code)
    members.push_back(writeSlice(out, codes, operand.name(fmt::format("Member{}", code)), code,
                                 operand.size / runCodes, runCodes));
  for (int bit = 0; bit < runBits; bit += 8) {
    const int first = bit / bits; // this code and the next fill the byte
    bytes.push_back(
        members[0].with({.name = operand.name(fmt::format("Byte{}", bit / 8)), .element = "f32"}));
    openMap(out, bytes.back(), {{"%x", members[first]}, {"%y", members[first + 1]}});
    Region region(out, Region::Kind::Map);
    const std::string low = writeField(out, region, "%x", bits);
    const std::string high = writeField(out, region, "%y", bits);
    region.integer("%above", "shli", high, region.constant(bits));
    region.integer("%both", "ori", low, "%above");
    region.integer("%moved", "shrui", "%both", region.constant(bit % bits));
    region.integer("%byte", "andi", "%moved", region.constant(UINT8_MAX));
    out.line("    %number = arith.sitofp %byte : i32 to f32");
    out.yield("%number");
  }
  return writeConcat(out, bytes, operand.name("Bytes"), /*interleaved=*/true);
}

/// Only the maxima are written out group by group, since kernels grow with each copy of `input`.
Quantized writeByGroups(Text& out, const Tensor& input, const Operand& operand) {
  const std::int64_t size = operand.format.groupSize.value_or(operand.size);
  const Tensor sizes = input.with({.name = operand.name("Sizes"), .element = "f32"});
  openMap(out, sizes, {{"%x", input}});
  out.line("    %y = math.absf %x : f32");
  out.yield("%y");
  std::vector<Tensor> maxima;
  for (std::int64_t first = 0; first < operand.size; first += size) {
    const std::string stem = operand.name(fmt::format("Group{}", first / size));
    maxima.push_back(
        writeReduced(out, "max", writeSlice(out, sizes, stem, first, size), stem + "Largest"));
  }
  Tensor scales = writeGroupScales(out, writeConcat(out, maxima, operand.name("Largest")), operand);

  Tensor codes = input.with({.name = operand.name("Codes"), .element = "f32"});
  openMap(out, codes, {{"%x", input}});
  for (int axis = 0; axis < 4; ++axis) out.line("    %at{0} = attn.index {0}", axis);
  Region region(out, Region::Kind::Map);
  region.integer("%group", "floordivsi", "%at3", region.constant(size));
  out.line("    %factor = attn.lookup {}[%at0, %at1, %at2, %group] : {}", scales.name,
           scales.type());
  out.line("    %y = arith.divf %x, %factor : f32");
  out.yield("%y");
  return {std::move(codes), std::move(scales)};
}

} // namespace

Quantized writeQuantized(Text& out, const Tensor& input, const Operand& operand) {
  const Tensor divided = input.with({.name = operand.name("Codes"), .element = "f32"});
  Quantized result{input};
  if (operand.format.hasRowScales())
    result = writeByGroups(out, input, operand);
  else if (!out.graph.appendsCodes)
    result.codes = writeWithScale(out, input, divided, "divf", operand, 1);
  if (const int bits = packedBits(operand.format.codes))
    result.codes = writeBytes(out, result.codes, operand, bits);
  return result;
}

Tensor writeDequantized(Text& out, const Quantized& pool, const Operand& operand) {
  if (operand.format.codes == Codes::Plain) return pool.codes;
  const int bits = packedBits(operand.format.codes);
  Tensor numbers = pool.codes.with({.name = operand.name("Numbers"),
                                    .columns = std::to_string(operand.size),
                                    .element = std::string(nameOf(out.graph.type))});
  std::string operands = pool.codes.name, types = pool.codes.type();
  if (pool.scales) operands += ", " + pool.scales->name, types += ", " + pool.scales->type();
  if (bits != 0) operands += fmt::format(" bits {}", bits);
  if (operand.tail != 0) operands += " then " + out.tail().name, types += ", " + out.tail().type();
  out.line("  {} = attn.dequantize {} : {} to {}", numbers.name, operands, types, numbers.element);
  return numbers;
}

Tensor writeScaled(Text& out, const Tensor& input, const Operand& operand, std::int64_t group) {
  const Tensor result =
      input.with({.name = fmt::format("{}By{:c}", input.name, std::toupper(operand.letter))});
  return writeWithScale(out, input, result, "mulf", operand, group);
}

} // namespace attnc::graph
