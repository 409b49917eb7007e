// The passes: every later stage computes what the graph does, for both families of schedules.
#include "tests/compiler/Attention.h"

#include <cmath>

using namespace attnc;
using namespace attnc::test;

namespace {

/// Both sides round the output, and a kernel also rounds the weights.
constexpr double kRoundings = 2;

const std::vector<std::string> kGpus{"h100", "a100", "l4"};

void checkStages(const Attention& attention, const std::vector<Call>& calls,
                 const std::vector<std::string>& gpus = kGpus, const std::string& schedule = "") {
  const std::string graph = attention.graph();
  const Program unfused = Program::parse(graph, "attention.mlir");
  std::vector<NamedValues> expected(calls.size());
  std::ranges::transform(calls, expected.begin(),
                         [&](const Call& call) { return run(unfused, call); });
  for (const std::string& gpu : gpus)
    for (const Stage stage : {Stage::Fused, Stage::Tiled, Stage::Scheduled}) {
      if (stage == Stage::Fused && gpu != gpus.front()) continue;
      CAPTURE(gpu, stage, schedule, attention.mask.name, nameOf(attention.type), attention.keySize,
              attention.valueSize);
      Program program = Program::parse(graph, "attention.mlir");
      program.lower(stage, {&findGpu(gpu), schedule});
      REQUIRE(program.stage() == stage);
      for (size_t n = 0; n < calls.size(); ++n) {
        INFO("M = " << calls[n].symbols.at("M") << ", N = " << calls[n].symbols.at("N"));
        attention.requireClose(run(program, calls[n]), expected[n], kRoundings);
      }
    }
}

std::vector<Call> callsFor(const Attention& attention, const std::vector<Lengths>& lengths) {
  std::vector<Call> calls(lengths.size());
  std::ranges::transform(lengths, calls.begin(),
                         [&](Lengths each) { return attention.randomCall(each); });
  return calls;
}

} // namespace

TEST_CASE("stages agree under each mask, at uneven lengths") {
  const Attention attention{.mask = GENERATE(from_range(allMasks()))};
  checkStages(
      attention,
      callsFor(attention,
               {{1, 1}, {1, 300}, {300, 1}, {256, 256}, {129, 515}, {600, 191}, {777, 777}}));
}

TEST_CASE("stages agree where a size is zero") {
  Attention attention{.mask = maskNamed(GENERATE("none", "top-left", "bottom-right", "chunks"))};
  std::vector<Call> calls = callsFor(attention, {{0, 70}, {270, 0}, {0, 0}});
  attention.batches = 0;
  calls.push_back(attention.randomCall({5, 5}));
  checkStages(attention, calls);
}

TEST_CASE("stages agree for each head size and type") {
  using Sizes = std::pair<int, int>;
  const Sizes sizes = GENERATE(Sizes{8, 8}, Sizes{72, 72}, Sizes{128, 128}, Sizes{192, 128},
                               Sizes{256, 256}, Sizes{512, 512});
  const DType type = GENERATE(DType::F16, DType::BF16);
  const Attention attention{.type = type,
                            .keySize = sizes.first,
                            .valueSize = sizes.second,
                            .scale = 1 / std::sqrt(sizes.first),
                            .returnsLse = type == DType::F16,
                            .mask = maskNamed(type == DType::F16 ? "bottom-right" : "none")};
  checkStages(attention, callsFor(attention, {{sizes.first > 128 ? 140 : 530, 270}}));
}

TEST_CASE("stages agree for batches of grouped heads, in strided tensors") {
  const Attention attention{.keySize = 32,
                            .valueSize = 16,
                            .keyGroup = 3,
                            .valueGroup = GENERATE(1, 3),
                            .batches = 2,
                            .groups = 2,
                            .mask = maskNamed(GENERATE("top-left", "chunks", "scattered"))};
  Call call = attention.randomCall({210, 150});
  call.strided = true;
  checkStages(attention, {call});
}

TEST_CASE("stages agree under a score function") {
  const Attention attention{.type = GENERATE(DType::F16, DType::BF16),
                            .groups = 3,
                            .mask = maskNamed(GENERATE("none", "window")),
                            .score = cappedAndBiased()};
  checkStages(attention, callsFor(attention, {{140, 400}}));
}

TEST_CASE("stages agree for a scale that isn't positive") {
  const Attention attention{.scale = GENERATE(0.0, -0.125), .mask = maskNamed("top-left")};
  checkStages(attention, callsFor(attention, {{200, 200}}));
}

TEST_CASE("stages agree on huge logits") {
  const Attention attention{.type = GENERATE(DType::F16, DType::BF16),
                            .scale = GENERATE(16.0, 0x1p14, 0x1p40),
                            .mask = maskNamed("bottom-right")};
  CAPTURE(attention.scale);
  checkStages(attention, callsFor(attention, {{140, 400}}));
}

TEST_CASE("stages agree on logits that rise or fall along the keys") {
  const Attention attention{.type = GENERATE(DType::F16, DType::BF16),
                            .mask = maskNamed(GENERATE("none", "window"))};
  constexpr Lengths kLengths{200, 640};
  Call call = attention.randomCall(kLengths);
  // The first column adds from -1/4 to 1/4 for each key, by the query, to a start far from zero.
  for (int64_t i = 0; i < kLengths.queries; ++i)
    call.inputs["q"][i * attention.keySize] = static_cast<double>(i % 17 - 8) / 4;
  for (int64_t j = 0; j < kLengths.keys; ++j)
    call.inputs["k"][j * attention.keySize] = static_cast<double>(j - 500);
  checkStages(attention, {call});
}

TEST_CASE("stages agree under schedules that aren't the default") {
  const Attention attention{.keySize = 128,
                            .valueSize = 128,
                            .groups = 2,
                            .mask = maskNamed(GENERATE("bottom-right", "window"))};
  const std::vector<Call> calls = callsFor(attention, {{390, 300}});
  for (const char* schedule :
       {"blockM=64", "blockM=192,blockN=64", "blockN=32", "stages=2", "parts=1", "parts=2",
        "queryInRegisters=0", "queryInRegisters=1", "storeColumns=0", "lazyMaximum=0"})
    checkStages(attention, calls, {"h100"}, schedule);
  for (const char* schedule :
       {"blockM=16", "blockN=16", "stages=1", "stages=3", "bandRows=16", "bandRows=32",
        "queryInRegisters=0", "queryInRegisters=1", "lazyMaximum=0"})
    checkStages(attention, calls, {"a100"}, schedule);
}

TEST_CASE("every dump parses back, gives the same result, and lowers to the same kernel") {
  const Gpu& gpu = findGpu(GENERATE(from_range(kGpus)));
  Attention attention{.keySize = 72,
                      .keyGroup = 2,
                      .valueGroup = 2,
                      .mask = maskNamed(GENERATE("bottom-right", "chunks"))};
  if (attention.mask.name == "chunks") attention.score = cappedAndBiased();
  const Call call = attention.randomCall({140, 200});
  Program program = Program::parse(attention.graph(), "attention.mlir");
  const NamedValues expected = run(program, call);
  std::vector<std::pair<std::string, std::string>> dumps;
  program.lower(Stage::Scheduled,
                {.gpu = &gpu, .afterPass = [&](std::string_view pass, std::string_view ir) {
                   dumps.emplace_back(pass, ir);
                 }});
  const NamedValues last = run(program, call);

  REQUIRE(dumps.size() >= 3);
  for (const auto& [pass, ir] : dumps) {
    CAPTURE(gpu.name, attention.mask.name, pass);
    Program dump = Program::parse(ir, "dump.mlir");
    attention.requireClose(run(dump, call), expected, kRoundings);
    dump.lower(Stage::Scheduled, {&gpu});
    CHECK((run(dump, call) == last));
  }
}
