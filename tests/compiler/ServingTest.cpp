// Caches and packed requests: every stage computes what plain loops do.
#include "tests/compiler/Serving.h"
#include "runtime/cuda/Nvrtc.h"
#include "runtime/cuda/NvrtcSearch.h"
#include "tests/compiler/Random.h"

#include <fmt/format.h>

#include <algorithm>

using namespace attnc;
using namespace attnc::test;

namespace {

const std::vector<std::string> kGpus{"h100", "a100"};

/// Empty requests, single tokens on short and long pasts, a few speculative ones, and a chunk.
const std::vector<Request> kMixed{{1, 700, 1}, {0, 0, 2},   {70, 200, 3}, {1, 1, 4},
                                  {0, 40, 5},  {4, 129, 6}, {2, 0, 7}};
const std::vector<Request> kDecoding{{1, 900, 1}, {1, 0, 2}, {1, 64, 3}, {1, 333, 4}};

/// Only kernels promise not to read unused slots, so only they find NaN there.
void checkStages(const Serving& serving, const std::string& schedule = "",
                 const std::vector<std::string>& gpus = kGpus, const std::string& name = "") {
  INFO(serving.describe());
  const NamedValues expected = serving.reference();
  const Generated clean = serving.generate(1);
  Generated dirty = serving.generate(kNan);
  if (!name.empty()) {
    dirty.name = name;
    dirty.save();
  }
  auto check = [&](const Program& program) {
    const Generated& given = program.stage() < Stage::Tiled ? clean : dirty;
    const NamedValues actual = run(program, given.call);
    serving.requireClose(actual, expected);
    for (const auto& [cache, contents] : given.updated) {
      CAPTURE(cache);
      REQUIRE(std::ranges::equal(actual.at(cache), contents, same));
    }
  };
  check(Program::parse(clean.graph, "serving.mlir"));
  clean.forEachStage(check, schedule, gpus);
}

Program lowered(const Generated& generated, Stage stage, const std::string& gpu,
                const std::string& schedule = "") {
  Program program = Program::parse(generated.graph, "serving.mlir");
  program.lower(stage, {&findGpu(gpu), schedule});
  return program;
}

} // namespace

TEST_CASE("every stage of a random serving graph agrees with plain loops", "[serving]") {
  const int seed = GENERATE(range(firstSeed(), endSeed(24)));
  CAPTURE(seed);
  checkStages(Serving::random(seed), "", kGpus, fmt::format("serving-{}", seed));
}

TEST_CASE("prefill and decoding mix in one batch, at each page size", "[serving]") {
  const int64_t pageSize = GENERATE(1, 3, 16, 48, 64, 256);
  checkStages({.keySize = 32,
               .valueSize = 32,
               .group = 4,
               .pageSize = pageSize,
               .packedQueries = true,
               .window = pageSize % 3 == 0 ? std::optional<int64_t>(100) : std::nullopt,
               .requests = kMixed});
}

TEST_CASE("each cache format is appended to and read", "[serving]") {
  using Format = std::tuple<DType, int, Scales>;
  const auto [codes, bits, scales] =
      GENERATE(Format{DType::E4M3, 8, Scales::None}, Format{DType::E4M3, 8, Scales::Head},
               Format{DType::E5M2, 8, Scales::Token}, Format{DType::I8, 8, Scales::Group},
               Format{DType::U8, 4, Scales::Group}, Format{DType::U8, 6, Scales::Group});
  checkStages({.type = bits == 4 ? DType::F16 : DType::BF16,
               .heads = 2,
               .group = 4,
               .codes = codes,
               .bits = bits,
               .scales = scales,
               .appends = true,
               .requests = {{2, 300, 1}, {2, 2, 2}, {2, 17, 3}}});
}

TEST_CASE("latent keys of 576 give values of 512", "[serving]") {
  checkStages({.keySize = 576,
               .valueSize = 512,
               .latent = true,
               .group = GENERATE(16, 128),
               .pageSize = 64,
               .requests = {{1, 200, 1}, {1, 3, 2}}});
}

TEST_CASE("latent attention agrees with and without sharing P", "[serving]") {
  const bool isQuantized = GENERATE(false, true);
  const Serving serving{.keySize = 576,
                        .valueSize = 512,
                        .latent = true,
                        .group = 16,
                        .codes = isQuantized ? std::optional(DType::E4M3) : std::nullopt,
                        .scales = isQuantized ? Scales::Head : Scales::None,
                        .packedQueries = true,
                        .window = 150,
                        .sinks = true,
                        .requests = {{5, 300, 1}, {0, 9, 2}, {1, 0, 3}, {1, 65, 4}}};
  for (const char* schedule :
       {"loop=forward", "loop=shared-p,splits=1", "loop=shared-p,splits=3,splitBlocks=1"})
    checkStages(serving, schedule, {"h100"});
}

TEST_CASE("page numbers and lengths out of range stay inside the buffers", "[serving]") {
  checkStages({.group = 4,
               .pageSize = GENERATE(3, 64),
               .causal = GENERATE(false, true),
               .requests = {{2, 193, 1}, {2, -5, 2}, {2, 1 << 30, 3}, {2, 150, 4}},
               .strayPages = true,
               .capacity = 192});
}

TEST_CASE("starts and ends out of range write nothing outside the outputs", "[serving]") {
  const Serving serving{
      .group = 4, .packedQueries = true, .queryHint = GENERATE(1, 128), .requests = kDecoding};
  Generated generated = serving.generate(1);
  generated.call.inputs["starts"] = {0, -7, 3, INT32_MAX};
  generated.call.inputs["ends"] = {1, 2, 1 << 30, INT32_MIN};
  for (const std::string& gpu : kGpus)
    for (const Stage stage : {Stage::Tiled, Stage::Scheduled}) {
      CAPTURE(gpu, stage);
      CHECK_NOTHROW(run(lowered(generated, stage, gpu), generated.call));
    }
}

TEST_CASE("decoding agrees under schedules that aren't the default", "[serving]") {
  const bool packed = GENERATE(false, true);
  const Serving serving{.keySize = 32,
                        .valueSize = 32,
                        .group = 7,
                        .packedQueries = packed,
                        .sinks = packed,
                        .queryHint = 1,
                        .requests = packed ? kMixed : kDecoding};
  for (const char* schedule : {"packedHeads=0", "packedHeads=1,splits=1", "splits=3,splitBlocks=1",
                               "splits=16,splitBlocks=1", "packedHeads=0,splits=3,splitBlocks=1"})
    checkStages(serving, schedule);
  for (const char* schedule : {"bandRows=16", "bandRows=64", "bandRows=64,splits=3,splitBlocks=1"})
    checkStages(serving, schedule, {"h100"});
}

TEST_CASE("a batch-invariant request has the same bits alone and in a batch", "[serving]") {
  const std::string gpu = GENERATE(from_range(kGpus));
  const Stage stage = GENERATE(Stage::Tiled, Stage::Scheduled);
  CAPTURE(gpu, stage);
  Serving serving{.keySize = 32,
                  .valueSize = 32,
                  .group = 4,
                  .batchInvariant = true,
                  .requests = {{1, 2500, 1}}};
  auto outputs = [&] {
    const Generated generated = serving.generate(kNan);
    return run(lowered(generated, stage, gpu), generated.call);
  };
  const NamedValues alone = outputs();
  serving.requireClose(alone, serving.reference());
  serving.requests.insert(serving.requests.begin(), {{1, 6000, 2}, {1, 0, 3}, {1, 70, 4}});
  for (const auto& [name, values] : outputs()) {
    const Values& own = alone.at(name);
    CHECK(Values(values.end() - std::ssize(own), values.end()) == own);
  }
}

TEST_CASE("NVRTC compiles random serving graphs", "[nvrtc]") {
  addNvrtcFolder(ATTNC_LIBRARY_DIR "/nvrtc");
  const int seed = GENERATE(range(firstSeed(), endSeed(3)));
  const Serving serving = Serving::random(seed);
  const Gpu& gpu = findGpu(kGpus[seed % 2]);
  CAPTURE(seed, serving.describe(), gpu.name);
  const Program program = lowered(serving.generate(1), Stage::Scheduled, kGpus[seed % 2]);
  CHECK(!runNvrtc(program.emit(gpu).cuda, gpu.capability).cubin.empty());
}
