// The backward pass: stage 2 has the slopes of the unfused graph, and every later stage agrees with
// it.
#include "compiler/Error.h"
#include "compiler/frontend/standard/StandardGraph.h"
#include "runtime/cuda/Nvrtc.h"
#include "runtime/cuda/NvrtcSearch.h"
#include "tests/compiler/Attention.h"
#include "tests/compiler/Random.h"
#include "tests/compiler/RandomGraph.h"

#include <cmath>
#include <numeric>
#include <regex>

using namespace attnc;
using namespace attnc::test;

namespace {

double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Values plusTimes(Values a, double factor, const Values& b) {
  for (size_t n = 0; n < a.size(); ++n) a[n] += factor * b[n];
  return a;
}

/// The gradients of as many of a graph's float tensors as fit, under a random upstream gradient.
struct Backward : Generated {
  explicit Backward(const Generated& given, bool deterministic = false) : forward(given) {
    Program program = Program::parse(forward.graph, "forward.mlir");
    for (const Signature::Tensor& tensor : program.signature().tensors)
      if (!tensor.isOutput &&
          (tensor.type == DType::F16 || tensor.type == DType::BF16 || tensor.type == DType::F32))
        inputs.push_back(tensor.name);
    inputs.resize(std::min(inputs.size(), kMaxArguments - program.signature().tensors.size() -
                                              program.signature().scalars.size() - 2));
    name = forward.name + "-backward";
    call = forward.call;
    for (const auto& [output, values] : run(program, forward.call)) {
      call.inputs[output] = values;
      Values& upstream = call.inputs["d_" + output] =
          randomValues(std::ssize(values), output.size());
      for (size_t n = 0; n < values.size(); ++n)
        if (!std::isfinite(values[n])) upstream[n] = 0;
    }
    program.differentiate(inputs, deterministic);
    graph = program.print();
    expected = run(program, call);
  }

  /// Against central differences of the unfused graph in f32, along a random direction.
  void checkSlopes() const {
    constexpr double kStep = 1.0 / 2048, kTolerance = 0.05;
    const Program exact = Program::parse(
        std::regex_replace(forward.graph, std::regex("\\bb?f16\\b"), "f32"), "exact.mlir");
    for (const std::string& input : inputs) {
      const Values& gradient = expected.at("d_" + input);
      const Values direction = randomValues(std::ssize(gradient), 99);
      auto lossAt = [&](double step) {
        Call moved = forward.call;
        moved.inputs[input] = plusTimes(moved.inputs[input], step, direction);
        double loss = 0;
        for (auto& [output, values] : run(exact, moved)) {
          std::ranges::replace_if(values, [](double x) { return !std::isfinite(x); }, 0);
          loss += dot(values, call.inputs.at("d_" + output));
        }
        return loss;
      };
      CAPTURE(input);
      CHECK_THAT(dot(gradient, direction),
                 Catch::Matchers::WithinAbs((lossAt(kStep) - lossAt(-kStep)) / (2 * kStep),
                                            kTolerance * sizeOf(gradient)));
    }
  }

  void check(const Program& program) const {
    constexpr double kTolerance = 0.02;
    if (program.stage() == Stage::Fused) return;
    for (const auto& [output, values] : run(program, call)) {
      CAPTURE(output);
      const Values miss = plusTimes(values, -1, expected.at(output));
      REQUIRE(std::sqrt(dot(miss, miss)) <= kTolerance * sizeOf(expected.at(output)));
    }
  }

  void checkStages(const std::string& schedule = "",
                   const std::vector<std::string>& gpus = {"h100", "a100", "l4"}) const {
    save();
    forEachStage([&](const Program& program) { check(program); }, schedule, gpus);
  }

  /// A gradient that is small by cancellation still has the errors of the terms that it sums.
  [[nodiscard]] double sizeOf(const Values& gradient) const {
    double largest = 0;
    for (const auto& [output, values] : expected) largest = std::max(largest, dot(values, values));
    return std::sqrt(dot(gradient, gradient)) + 0.1 * std::sqrt(largest);
  }

  Generated forward;
  std::vector<std::string> inputs;
  NamedValues expected; ///< at stage 2
};

Generated generated(const Attention& attention, Lengths lengths) {
  return {"attention", attention.graph(), attention.randomCall(lengths)};
}

/// Four requests, of which two lack queries or keys, and then three spare rows.
Generated packed(StandardGraph graph) {
  graph.headSize = 32;
  graph.groupSize = 2;
  graph.keyLayout = KeyLayout::Packed;
  graph.packsQueries = true;
  auto rows = [](int64_t heads, int64_t used, unsigned seed) {
    return randomValues(heads * (used + 3) * 32, seed);
  };
  return {"packed",
          buildGraph(graph),
          {{{"B", 4}, {"H", 1}, {"M", 224}, {"N", 343}},
           {{"q", rows(2, 221, 1)},
            {"k", rows(1, 340, 2)},
            {"v", rows(1, 340, 3)},
            {"query_starts", {0, 0, 130, 214}},
            {"query_ends", {0, 130, 214, 221}},
            {"key_starts", {0, 53, 227, 340}},
            {"key_ends", {53, 227, 340, 340}},
            {"slopes", {0.25, 0.0625}},
            {"sinks", {1, -1}},
            {"seed", {5, 7}}}}};
}

int64_t countOf(const std::string& text, const std::string& word) {
  const std::regex pattern(word);
  return std::distance(std::sregex_iterator(text.begin(), text.end(), pattern),
                       std::sregex_iterator());
}

} // namespace

TEST_CASE("every stage of a random graph's backward pass has the graph's slopes", "[gradients]") {
  const int seed = GENERATE(range(firstSeed(), endSeed(20)));
  const RandomGraph variant(seed);
  CAPTURE(variant.name, variant.recipe);
  try {
    const Backward backward(variant, /*deterministic=*/seed % 3 == 0);
    // Differences see the step at a threshold, and miss what a huge bias rounds away.
    if (countOf(variant.graph, "kth_largest|arith.cmpf") +
            countOf(variant.recipe, "minus-1e9|lowest-float") ==
        0)
      backward.checkSlopes();
    backward.checkStages();
  } catch (const Error& error) {
    REQUIRE(variant.graph.find("attn.max") != std::string::npos);
    REQUIRE_THAT(error.what(), says("a maximum's gradient"));
  }
}

TEST_CASE("backward stages agree under each mask", "[gradients]") {
  const Attention attention{.keySize = 16,
                            .valueSize = 16,
                            .keyGroup = 2,
                            .valueGroup = 2,
                            .mask = GENERATE(from_range(allMasks()))};
  CAPTURE(attention.mask.name);
  for (const Lengths lengths : {Lengths{129, 315}, Lengths{400, 191}})
    Backward(generated(attention, lengths)).checkStages("", {"h100", "l4"});
}

TEST_CASE("backward stages agree for each size, and however the gradients are joined",
          "[gradients]") {
  using Case = std::tuple<int, int, std::string>;
  const auto [keySize, valueSize, schedule] = GENERATE(
      Case{64, 64, "loop=dkdvdq|dkdvdq-warpgroup"}, Case{24, 40, "loop=dkdvdq|dkdvdq-warpgroup"},
      Case{128, 128, "loop=dkdvdq|dkdvdq-warpgroup,queryBuffers=1,storeColumns=64"},
      Case{128, 128, "loop=dkdv"}, Case{128, 64, "loop=gradient,blockM=64"}, Case{72, 72, ""},
      Case{192, 128, ""}, Case{256, 256, ""}, Case{320, 320, ""});
  CAPTURE(keySize, valueSize);
  const Attention attention{
      .keySize = keySize, .valueSize = valueSize, .groups = 2, .mask = maskNamed("bottom-right")};
  const Backward backward(generated(attention, {200, 270}));
  backward.checkStages(schedule, schedule.empty() ? std::vector<std::string>{"h100", "a100", "l4"}
                                                  : std::vector<std::string>{"h100"});
}

TEST_CASE("backward stages agree with and without a dQ warpgroup", "[gradients]") {
  const std::string schedule = GENERATE("loop=dkdvdq", "loop=dkdvdq-warpgroup");
  const auto [size, group] = GENERATE(std::pair{64, 1}, std::pair{128, 4});
  CAPTURE(size, group);
  const Attention attention{.keySize = size,
                            .valueSize = size,
                            .keyGroup = group,
                            .valueGroup = group,
                            .mask = maskNamed("bottom-right")};
  Backward(generated(attention, {150, 270})).checkStages(schedule, {"h100"});
}

TEST_CASE("a dQ warpgroup serves a loop that has its GEMMs in another order", "[gradients]") {
  const int size = GENERATE(64, 128);
  const Backward backward(
      generated(Attention{.keySize = size, .valueSize = size, .mask = maskNamed("bottom-right")},
                {150, 270}));
  Program tiled = Program::parse(backward.graph, "backward.mlir");
  tiled.lower(Stage::Tiled, {&findGpu("h100"), "loop=dkdvdq"});
  Program edited = Program::parse(
      std::regex_replace(tiled.print(), std::regex("loop=dkdvdq,"), "loop=dkdvdq-warpgroup,"),
      "edited.mlir");
  edited.lower(Stage::Scheduled, {&findGpu("h100")});
  REQUIRE_THAT(edited.print(), Catch::Matchers::ContainsSubstring("tile.role \"dq\""));
  backward.check(edited);
}

TEST_CASE("the matmuls add a row's LSE and delta under any scale", "[gradients]") {
  const double scale = GENERATE(0.125, -0.25, 0.0, 1e-36);
  CAPTURE(scale);
  // The first queries see no key.
  const Attention attention{.scale = scale, .mask = maskNamed("bottom-right")};
  Backward(generated(attention, {200, 140})).checkStages("loop=dkdvdq-warpgroup", {"h100"});
}

TEST_CASE("backward stages agree where two consumers divide a round", "[gradients]") {
  const auto [keySize, valueSize] = GENERATE(std::pair{32, 16}, std::pair{72, 136});
  const Mask mask = GENERATE(from_range(allMasks()));
  const int group = mask.name == "chunks" ? 1 : 2; // a mask by head would gather shared keys
  const Attention attention{.keySize = keySize,
                            .valueSize = valueSize,
                            .keyGroup = group,
                            .valueGroup = group,
                            .mask = mask};
  CAPTURE(keySize, mask.name);
  Backward(generated(attention, {190, 150})).checkStages("loop=dkdv-split;", {"h100"});
}

TEST_CASE("backward stages agree where a size is zero", "[gradients]") {
  for (const Lengths lengths : {Lengths{0, 70}, Lengths{70, 0}})
    Backward(generated({}, lengths)).checkStages();
}

TEST_CASE("keys past the last add nothing to dQ, however low the scores are", "[gradients]") {
  Generated low = generated({.keySize = 16, .valueSize = 16, .scale = 4}, {64, 70});
  std::ranges::fill(low.call.inputs["q"], 2);
  for (double& x : low.call.inputs["k"]) x = roundTo(DType::BF16, x / 64 - 2);
  Backward(low).checkStages("loop=dkdvdq|dkdvdq-warpgroup", {"h100"});
}

TEST_CASE("no kernel reads the spare rows of packed sequences, and their gradients are zeros",
          "[gradients]") {
  Backward backward(
      packed(GENERATE(StandardGraph{.causal = Causal::BottomRight, .returnsLse = true},
                      StandardGraph{.alibi = true, .sinks = true, .dropout = 0.25})));
  for (const char* name : {"q", "k", "v", "out"}) {
    Values& values = backward.call.inputs.at(name);
    std::fill(values.end() - 3 * int64_t{32}, values.end(), kNan);
  }
  backward.checkStages();
}

TEST_CASE("a sink's gradient takes no pass over the scores", "[gradients]") {
  const Backward backward(
      packed({.causal = Causal::BottomRight, .returnsLse = true, .sinks = true}));
  CHECK(countOf(backward.graph, "attn.attention") == 3);
  backward.checkSlopes();
  backward.checkStages();
}

TEST_CASE("an LSE with another sink than the weights' is no shortcut", "[gradients]") {
  Generated other = packed({.causal = Causal::BottomRight, .returnsLse = true, .sinks = true});
  const std::string own = "%sink = attn.lookup %sinks[%h]";
  other.graph.replace(other.graph.rfind(own), own.size(),
                      "%first = arith.constant 0 : i32\n%sink = attn.lookup %sinks[%first]");
  const Backward backward(other);
  CHECK(countOf(backward.graph, "attn.attention") > 3);
  backward.checkSlopes();
}

TEST_CASE("packed sequences have the graph's slopes, under rotary embedding too", "[gradients]") {
  Generated rotary = packed({.causal = Causal::BottomRight, .rotary = Rotary::Half});
  rotary.call.symbols["P"] = 200;
  for (const char* table : {"cos", "sin"})
    rotary.call.inputs[table] = randomValues(200 * int64_t{16}, table[0]);
  const Backward backward(rotary);
  backward.checkSlopes();
  backward.checkStages("", {"h100"});
}

TEST_CASE("only a deterministic backward pass does without floating-point atomics", "[gradients]") {
  const bool deterministic = GENERATE(false, true);
  Program program =
      Program::parse(buildGraph({.headSize = 64, .returnsLse = true, .alibi = true}), "alibi.mlir");
  program.differentiate(std::vector<std::string>{"q", "k", "v", "slopes"}, deterministic);
  program.lower(Stage::Tiled, {&findGpu("h100")});
  CHECK((countOf(program.print(), "tile.add_product") == 0) == deterministic);
  CHECK(countOf(program.print(), "tile.atomic_add.* under ") == (deterministic ? 1 : 0));
}

TEST_CASE("NVRTC compiles the backward passes of random graphs", "[nvrtc]") {
  addNvrtcFolder(ATTNC_LIBRARY_DIR "/nvrtc");
  const int seed = GENERATE(range(firstSeed(), endSeed(2)));
  const RandomGraph variant(seed);
  const Gpu& gpu = findGpu(seed % 2 == 0 ? "h100" : "a100");
  CAPTURE(seed, variant.recipe, gpu.name);
  Program program = Program::parse(Backward(variant, seed % 3 == 0).graph, "backward.mlir");
  program.lower(Stage::Scheduled, {&gpu});
  CHECK(!runNvrtc(program.emit(gpu).cuda, gpu.capability).cubin.empty());
}
