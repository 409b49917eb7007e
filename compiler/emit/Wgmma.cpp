// Inline PTX has no loops, so each shape of wgmma needs a wrapper of its own.
#include "compiler/emit/Statements.h"

#include <set>

using namespace mlir;

namespace attnc {
namespace {

/// `count` entries from `entry`, in lines of `perLine` that `lineBreak` divides.
std::string listOf(int64_t count, int64_t perLine, StringRef lineBreak,
                   function_ref<std::string(int64_t)> entry) {
  std::string text;
  for (int64_t n = 0; n < count; ++n)
    text += (n == 0 ? "" : n % perLine == 0 ? "," + lineBreak.str() : ", ") + entry(n);
  return text;
}

std::string wrapper(const std::string& type, int64_t columns, bool inRegisters, bool transposed,
                    bool flipsA) {
  const int64_t d = columns / 2; // operands d, d + 1, ... are `add`, `b` and `a`
  const std::string names =
      listOf(d, 16, "\"\n      \" ", [](int64_t n) { return fmt::format("%{}", n); });
  const bool whole = type == "i8", narrow = whole || type == "e4m3";
  const bool addend = type == "Addend"; // bf16 with no swizzle, and 128 bytes for eight rows
  const std::string bindings = listOf(d, 7, "\n        ", [&](int64_t n) {
    return fmt::format("\"+{}\"(d[{}])", whole ? 'r' : 'f', n);
  });
  // The hardware takes b along its columns, so a plain b is the one that it must transpose.
  const std::string transposes = fmt::format(", {}{}",
                                             inRegisters ? ""
                                             : flipsA    ? "1, "
                                                         : "0, ",
                                             transposed ? 0 : 1);
  const std::string a =
      inRegisters ? fmt::format("{{%{}, %{}, %{}, %{}}}", d + 2, d + 3, d + 4, d + 5) : "a";
  return fmt::format(
      R"(template <> struct Wgmma<{type}, {columns}, {inRegisters}, {transposed}{flips}> {{
  static INLINE void run({sum}* d, {aType} a, u32 b, bool add) {{
    asm volatile("{{ .reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %{add}, 0;"
      " mov.b64 b, {{%{b}, {high}}};{moveA}"
      " wgmma.mma_async.sync.aligned.m64n{columns}{kind}"
      " {{{names}}},"
      " {a}, b, p{flags}; }}"
      : {bindings}
      : "r"(int(add)), "r"(b), {bindA});
  }}
}};
)",
      fmt::arg("type", type), fmt::arg("columns", columns), fmt::arg("inRegisters", inRegisters),
      fmt::arg("transposed", transposed), fmt::arg("flips", flipsA ? ", true" : ""),
      fmt::arg("aType", inRegisters ? "const u32*" : "u32"), fmt::arg("add", d),
      fmt::arg("b", d + 1), fmt::arg("high", addend ? "8" : "0x40000040"),
      fmt::arg("moveA", inRegisters ? "" : fmt::format(" mov.b64 a, {{%{}, 0x40000040}};", d + 2)),
      fmt::arg("names", names), fmt::arg("a", a), fmt::arg("sum", whole ? "int" : "float"),
      fmt::arg("kind",
               whole ? "k32.s32.s8.s8"
                     : fmt::format("k{0}.f32.{1}.{1}", narrow ? 32 : 16, addend ? "bf16" : type)),
      fmt::arg("flags", whole    ? ""
                        : narrow ? ", 1, 1"
                                 : ", 1, 1" + transposes),
      fmt::arg("bindings", bindings),
      fmt::arg("bindA",
               inRegisters ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : R"("r"(a))"));
}

} // namespace

std::string wgmmaWrappers(attn::GraphOp graph) {
  std::set<std::string> wrappers;
  graph.walk([&](tile::MatmulAsyncOp op) {
    wrappers.insert(wrapper(cppType(op.getB().getType().getElementType()),
                            op.getType().getColumns(), isa<tile::TileType>(op.getA().getType()),
                            op.getTransposeB(), op.getTransposeA()));
    if (op.getAddend() && tile::matrixOf(op.getAddend()).rows == 1)
      wrappers.insert(wrapper("Addend", op.getType().getColumns(), true, true, false));
  });
  return fmt::format("{}", fmt::join(wrappers, "\n"));
}

} // namespace attnc
