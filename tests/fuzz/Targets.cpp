#include "tests/fuzz/Targets.h"

#include "compiler/Compiler.h"
#include "compiler/frontend/formula/Formula.h"
#include "compiler/frontend/standard/StandardGraph.h"

#include <array>
#include <optional>

namespace attnc::fuzz {
namespace {

bool acceptsFormulaIn(const StandardGraph& graph, std::string_view text) {
  std::string built;
  try {
    built = buildGraph(graph);
  } catch (const Error& error) {
    const std::string_view message = error.what();
    if (message.find("  ^") == std::string_view::npos && text.size() <= formula::kMaxBytes &&
        message.find("is empty") == std::string_view::npos)
      throw;
    return false;
  }
  Program::parse(built, "formula");
  return true;
}

bool acceptsFormula(std::string_view text) {
  return acceptsFormulaIn({.maskFormula = std::string(text)}, text) ||
         acceptsFormulaIn({.scoreFormula = std::string(text)}, text);
}

/// The seeds for the Ampere family open with this.
constexpr std::string_view kForAmpere = "// a100\n";

const Gpu& gpuFor(std::string_view text) {
  return findGpu(text.starts_with(kForAmpere) ? "a100" : "h100");
}

bool acceptsGraph(std::string_view text) {
  std::optional<Program> program;
  if (!passes([&] { program = Program::parse(text, "graph"); })) return false;
  Program::parse(program->print(), "printed");
  auto emit = [&](Program& some) {
    some.lower(Stage::Scheduled, {&gpuFor(text)});
    static_cast<void>(some.emit(gpuFor(text)));
  };
  if (program->stage() <= Stage::Fused)
    passes([&] {
      Program backward = Program::parse(text, "graph");
      backward.differentiate(std::array<std::string, 3>{"q", "k", "v"});
      emit(backward);
    });
  return passes([&] { emit(*program); });
}

/// The graph, and its dump after each pass.
void addStages(std::vector<std::string>& seeds, const std::string& head,
               const StandardGraph& graph) {
  seeds.push_back(head + buildGraph(graph));
  Program::parse(seeds.back(), "seed")
      .lower(Stage::Scheduled, {&gpuFor(head), "", [&](std::string_view, std::string_view ir) {
                                  seeds.push_back(head + std::string(ir));
                                }});
}

} // namespace

Target formulaTarget() {
  return {acceptsFormula,
          {"j <= i and i - j < 1024", "30 * tanh(s / 30)", "0 <= i + N - M - j < 0x100 or j < 4",
           "(i // 64 == j // 64) | ~(j % (h + 1) != 0) & True", "s if not i * j % 7 > b else -inf",
           "where(abs(i - j) >= 8, sigmoid(s), relu(s) ** 2) - 2 ** -(h + 1) * max(i, j, 1e-3)",
           "clamp(s, -1_000, .5) + log(1 + exp(s)) * sqrt(float(j)) // floor(exp2(min(b, 3)))"},
          {"2147483647", "2147483648", "9223372036854775807", "99999999999999999999", "1e38",
           "1e39", "1e-50", "0.0", "63", "False", "^", "=", "&&", "\n", "\xE2\x89\xA4"}};
}

Target graphTarget() {
  Target target{
      acceptsGraph, {}, {"0",     "-1",         "3",           "7",          "513",
                         "65536", "2147483647", "-2147483648", "4294967296", "9223372036854775807",
                         "0.0",   "0x7F800000", "i1",          "i64",        "f64",
                         "index", "f16",        "i8",          "ui8",        "f8E5M2"}};
  for (const std::string& head : {std::string(), std::string(kForAmpere)}) {
    addStages(target.seeds, head, {.groupSize = 4, .causal = Causal::TopLeft, .returnsLse = true});
    addStages(target.seeds, head,
              {.type = DType::F16,
               .headSize = 64,
               .causal = Causal::BottomRight,
               .windowLeft = 100,
               .rotary = Rotary::Interleaved,
               .rotarySize = 32,
               .softCap = 30,
               .alibi = true,
               .sinks = true});
    addStages(target.seeds, head,
              {.headSize = 72,
               .valueSize = 40,
               .scoreFormula = "s * sigmoid(s) if j % 2 == 0 else s - abs(i - j) / 64",
               .maskFormula = "i // 200 == j // 200 or i * j % 7 == h"});
    const CacheFormat nibbles{CacheFormat::Codes::Int4, CacheFormat::Scales::Group, 32};
    addStages(target.seeds, head,
              {.groupSize = 4,
               .causal = Causal::BottomRight,
               .keyLayout = KeyLayout::Paged,
               .pageSize = 16,
               .keyFormat = {CacheFormat::Codes::E4M3, CacheFormat::Scales::Head},
               .valueFormat = nibbles,
               .appends = true,
               .queryLengthHint = 1});
    addStages(target.seeds, head,
              {.headSize = 64,
               .causal = Causal::BottomRight,
               .returnsLse = true,
               .keyLayout = KeyLayout::Packed,
               .packsQueries = true});
  }
  return target;
}

} // namespace attnc::fuzz
