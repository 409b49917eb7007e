// Fusion, on random graphs: every stage computes what the unfused graph does.
#include "runtime/cuda/Nvrtc.h"
#include "runtime/cuda/NvrtcSearch.h"
#include "tests/compiler/Random.h"
#include "tests/compiler/RandomGraph.h"

#include <algorithm>
#include <cmath>

using namespace attnc;
using namespace attnc::test;

namespace {

void checkStages(const RandomGraph& variant) {
  CAPTURE(variant.name, variant.recipe);
  variant.save();
  const NamedValues expected = run(variant.graph, variant.call);
  REQUIRE(std::ranges::all_of(expected.at("out"), [](double x) { return std::isfinite(x); }));
  variant.forEachStage([&](const Program& program) {
    const NamedValues actual = run(program, variant.call);
    for (const auto& [output, values] : expected) {
      CAPTURE(output);
      requireRowsClose(actual.at(output), values, output == "out" ? variant.width : 1,
                       variant.tolerance);
    }
  });
}

} // namespace

TEST_CASE("every stage of a random graph agrees with the graph", "[graphs]") {
  checkStages(RandomGraph(GENERATE(range(firstSeed(), endSeed(40)))));
}

TEST_CASE("every stage of a random graph over a cache agrees with the graph", "[cached]") {
  checkStages(RandomGraph(GENERATE(range(firstSeed(), endSeed(12))), /*cached=*/true));
}

TEST_CASE("NVRTC compiles random graphs", "[nvrtc]") {
  addNvrtcFolder(ATTNC_LIBRARY_DIR "/nvrtc");
  const int seed = GENERATE(range(firstSeed(), endSeed(5)));
  const RandomGraph variant(seed, /*cached=*/seed % 5 == 4);
  const Gpu& gpu = findGpu(seed % 2 == 0 ? "h100" : "a100");
  CAPTURE(seed, variant.recipe, gpu.name);
  Program program = Program::parse(variant.graph, variant.name + ".mlir");
  program.lower(Stage::Scheduled, {&gpu});
  CHECK(!runNvrtc(program.emit(gpu).cuda, gpu.capability).cubin.empty());
}
