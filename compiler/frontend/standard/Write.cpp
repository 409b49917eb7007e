// Rows to the flat slots of a paged pool, quantized as appended ones are.
#include "compiler/Refuse.h"
#include "compiler/frontend/standard/Parts.h"

#include <fmt/ranges.h>

namespace attnc {
namespace {

using namespace graph;
using Scales = CacheFormat::Scales;

class Writer {
public:
  Writer(Text& out, DType slotType)
      : out_(out), slot_(nameOf(slotType)), operands_{out.keys, out.values} {
    if (out.graph.isLatent) operands_.pop_back();
  }

  void write(std::string_view name) {
    out_.line("attn.graph @{}(", name);
    out_.line("    {})", fmt::to_string(fmt::join(inputs(), ",\n    ")));
    out_.line("    -> () {{");
    for (const Operand& x : operands_) {
      const auto [codes, scales] = writeQuantized(out_, fresh(x), x);
      scatter(codes, out_.stored(x));
      if (scales) scatter(*scales, out_.rowScales(x));
    }
    out_.line("  attn.return\n}}");
  }

private:
  [[nodiscard]] Tensor fresh(const Operand& x) const { return out_.fresh(x).with({.rows = "M"}); }

  [[nodiscard]] std::vector<std::string> inputs() const {
    std::vector<std::string> all;
    const auto add = [&](const Tensor& x) { all.push_back(x.name + ": " + x.type()); };
    for (const Operand& x : operands_) add(out_.stored(x));
    for (const Operand& x : operands_) {
      if (x.format.scales == Scales::Head) all.push_back(x.name("_scales: ") + out_.headScales(x));
      if (x.format.hasRowScales()) add(out_.rowScales(x));
    }
    for (const Operand& x : operands_) add(fresh(x));
    all.push_back(fmt::format("%slots: [B, M] {}", slot_));
    for (const Operand& x : operands_)
      if (x.format.scales == Scales::Tensor) all.push_back(x.scalarScale());
    return all;
  }

  /// A scatter drops a row whose page doesn't exist, as that of a negative slot doesn't.
  void scatter(const Tensor& rows, const Tensor& pool) {
    out_.line("  {0}Updated = attn.scatter {1} into {0} : {2} -> {3} {{", pool.name, rows.name,
              rows.type(), pool.type());
    out_.line("  ^bb0(%b: i32, %h: i32, %row: i32):");
    out_.line("    %slot = attn.lookup %slots[%b, %row] : [B, M] {}", slot_);
    Region region(out_, Region::Kind::Indexed);
    const std::string rowsOfPage = region.define("%rows", "attn.dim \"N\"");
    region.integer("%size", "maxsi", rowsOfPage, region.constant(1)); // a divisor
    if (slot_ == "i32") {
      out_.line("    %page = arith.floordivsi %slot, %size : i32");
      out_.line("    %inPage = attn.remainder %slot, %size : i32");
    } else {
      out_.line(R"(    %wideSize = arith.extsi %size : i32 to i64
    %widePage = arith.floordivsi %slot, %wideSize : i64
    %before = arith.constant -1 : i64
    %beyond = arith.constant {} : i64
    %raised = arith.maxsi %widePage, %before : i64
    %bounded = arith.minsi %raised, %beyond : i64
    %page = arith.trunci %bounded : i64 to i32
    %wideRow = attn.remainder %slot, %wideSize : i64
    %inPage = arith.trunci %wideRow : i64 to i32)",
                kMaxSize);
    }
    out_.line("    attn.place %page, %h, %inPage");
    out_.line("  }}");
  }

  Text& out_;
  std::string_view slot_;
  std::vector<Operand> operands_;
};

} // namespace

std::string buildWrite(const WriteGraph& graph) {
  if (graph.slotType != DType::I32 && graph.slotType != DType::I64)
    refuse("the slots are {}; use i32 or i64", nameOf(graph.slotType));
  if (graph.isLatent && (graph.valueSize || graph.valueFormat != CacheFormat()))
    refuse("a latent cache has only keys; leave the values' size and format out");
  // A pool has the tensors of a cache with slots: a page for each entry, of any size.
  const StandardGraph cache{.type = graph.type,
                            .headSize = graph.headSize,
                            .valueSize =
                                graph.isLatent ? 1 : graph.valueSize.value_or(graph.headSize),
                            .keyLayout = KeyLayout::Cache,
                            .hasSlots = true,
                            .keyFormat = graph.keyFormat,
                            .valueFormat = graph.isLatent ? graph.keyFormat : graph.valueFormat,
                            .isLatent = graph.isLatent};
  Text out = checkedText(cache);
  Writer(out, graph.slotType).write(graph.name);
  return std::move(out.text);
}

} // namespace attnc
