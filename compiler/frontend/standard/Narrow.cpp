// Queries and keys of 8 bits. Their scales multiply the products, so that the tensor cores can take
// the codes as they are.
#include "compiler/frontend/formula/Arithmetic.h"
#include "compiler/frontend/standard/Parts.h"

namespace attnc::graph {
namespace {

using Scales = CacheFormat::Scales;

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

/// An offset that all keys share would take up the range of their codes. The pivot stands in for
/// it: the mean of a few keys from all along the sequence, of which none is the first, often a
/// sink. A batch-invariant graph takes just that one, which alone every length has.
Tensor writePivot(Text& out, const Tensor& keys) {
  const int samples = out.graph.isBatchInvariant ? 1 : 16;
  const Tensor mean = keys.with({.name = "%kMean", .rows = "1", .element = "f32"});
  out.line("  {} = attn.map -> {} {{", mean.name, mean.type());
  Region region(out, Region::Kind::Map);
  const std::string batch = region.index('b'), head = region.index('h'), column = region.index('j');
  const std::string count = region.define("%keyCount", "attn.dim \"N\"");
  const std::string step =
      region.integer("%step", "floordivsi", count, region.constant(samples + 1));
  std::string row = region.constant(0), sum = region.define("%sum", "arith.constant 0.0 : f32");
  region.integer("%stride", "maxsi", step, region.constant(1));
  for (int n = 0; n < samples; ++n) {
    if (samples > 1) row = region.integer(fmt::format("%row{}", n), "addi", row, "%stride");
    out.line("    %key{} = attn.lookup {}[{}, {}, {}, {}] : {}", n, keys.name, batch, head, row,
             column, keys.type());
    sum =
        region.define(fmt::format("%sum{}", n), fmt::format("arith.addf {}, %key{} : f32", sum, n));
  }
  out.line("    %share = arith.constant {} : f32", formula::floatLiteral(1.0 / samples));
  out.line("    %mean = arith.mulf {}, %share : f32", sum);
  out.yield("%mean");
  return writeStored(out, mean, "%kPivot", "f32");
}

/// Each key less the pivot, if that makes it smaller: a pivot that padding or NaN has spoiled then
/// does no harm. The sign says which it was, and goes into the key's scale.
struct Centred {
  Tensor keys, signs;
};
Centred writeCentred(Text& out, const Tensor& keys, const Tensor& pivot) {
  const Tensor gains = keys.with({.name = "%kGains"});
  openMap(out, gains, {{"%x", keys}, {"%pivot", pivot}});
  out.line("    %twice = arith.addf %x, %x : f32"); // x^2 - (x - pivot)^2
  out.line("    %rest = arith.subf %twice, %pivot : f32");
  out.line("    %gain = arith.mulf %rest, %pivot : f32");
  out.yield("%gain");
  const Tensor gain = writeReduced(out, "sum", gains, "%kGain");
  const Centred result{keys.with({.name = "%kCentred"}), gain.with({.name = "%kSigns"})};
  auto choose = [&](std::string_view yes, std::string_view no) {
    out.line("    %zero = arith.constant 0.0 : f32");
    out.line("    %gains = arith.cmpf ogt, %gain, %zero : f32");
    out.line("    %y = arith.select %gains, {}, {} : f32", yes, no);
    out.yield("%y");
  };
  openMap(out, result.keys, {{"%x", keys}, {"%pivot", pivot}, {"%gain", gain}});
  out.line("    %negated = arith.subf %pivot, %x : f32");
  choose("%negated", "%x");
  openMap(out, result.signs, {{"%gain", gain}});
  out.line("    %minus = arith.constant -1.0 : f32");
  out.line("    %plus = arith.constant 1.0 : f32");
  choose("%minus", "%plus");
  return result;
}

Tensor writeProduct(Text& out, const Tensor& a, const Tensor& b, std::string name) {
  Tensor product = a.with({.name = std::move(name), .element = "f32"});
  openMap(out, product, {{"%x", a}, {"%y", b}});
  out.line("    %z = arith.mulf %x, %y : f32");
  out.yield("%z");
  return product;
}

/// Each query times the pivot.
Tensor pivotProducts(const Text& out) {
  return out.query().with({.name = "%qOffsets", .columns = "1", .element = "f32"});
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

Int8Operands writeAsInt8(Text& out, const Tensor& queries, const Tensor& keys) {
  auto widened = [&](const Tensor& input, const Operand& operand) {
    const Tensor exact = input.with({.name = operand.name("Exact"), .element = "f32"});
    out.line("  {} = attn.cast {} : {} to f32", exact.name, input.name, input.type());
    return exact;
  };
  auto quantized = [&](const Tensor& exact, Operand operand, const std::optional<Tensor>& signs) {
    const std::string scalesName = int8Scales(out, operand).name;
    operand.format = {CacheFormat::Codes::Int8, Scales::Token};
    const auto [codes, scales] = writeQuantized(out, exact, operand);
    if (scales) {
      const Tensor tainted = writeWithNaN(out, *scales, exact, operand);
      writeStored(out, signs ? writeProduct(out, tainted, *signs, "%kSigned") : tainted, scalesName,
                  "f32");
    }
    return writeDequantized(out, {writeStored(out, codes, operand.name("Int8"), "i8")}, operand);
  };
  const Tensor q = widened(queries, out.queries), k = widened(keys, out.keys);
  const Tensor pivot = writePivot(out, k);
  const Tensor terms =
      writeProduct(out, q, writeRepeated(out, pivot, "%pivots", out.keys.group), "%qTerms");
  writeStored(out, writeReduced(out, "sum", terms, "%qOffset"), pivotProducts(out).name, "f32");
  const Centred centred = writeCentred(out, k, pivot);
  return {quantized(q, out.queries, {}), quantized(centred.keys, out.keys, centred.signs)};
}

std::string writeDescaled(Text& out, Region& region) {
  const auto ofQuery = writeFactor(out, region, out.queries),
             ofKey = writeFactor(out, region, out.keys);
  if (!ofQuery && !ofKey) return "%s";
  const std::string factor =
      ofQuery && ofKey
          ? region.define("%factors", fmt::format("arith.mulf {}, {} : f32", *ofQuery, *ofKey))
          : ofQuery.value_or(ofKey.value_or(""));
  std::string product = region.define("%descaled", fmt::format("arith.mulf %s, {} : f32", factor));
  if (!out.graph.hasInt8Products) return product;
  const std::string batch = region.index('b'), head = region.index('h'), row = region.index('i');
  out.line("    %offset = attn.lookup {}[{}, {}, {}, {}] : {}", pivotProducts(out).name, batch,
           head, row, region.constant(0), pivotProducts(out).type());
  out.line("    %zero = arith.constant 0.0 : f32");
  out.line("    %isCentred = arith.cmpf olt, %kFactor, %zero : f32");
  out.line("    %ownOffset = arith.select %isCentred, %offset, %zero : f32");
  return region.define("%whole", "arith.addf %descaled, %ownOffset : f32");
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
