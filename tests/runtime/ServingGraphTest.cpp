// What serving graphs compute is tested against PyTorch, in tests/python.
#include "compiler/Compiler.h"
#include "compiler/frontend/standard/StandardGraph.h"
#include "runtime/launch/Binding.h"
#include "tests/runtime/Support.h"

#include <map>

using namespace attnc;

namespace {

using Codes = CacheFormat::Codes;
using Scales = CacheFormat::Scales;

StandardGraph everything() {
  return {.groupSize = 4,
          .causal = Causal::BottomRight,
          .returnsLse = true,
          .windowLeft = 100,
          .chunkSize = 512,
          .rotary = Rotary::Half,
          .softCap = 30,
          .alibi = true,
          .scoreFormula = "s + (i - M) / N",
          .maskFormula = "j % 3 != h % 3",
          .sinks = true,
          .keyLayout = KeyLayout::Paged,
          .pageSize = 48,
          .hasSlots = true,
          .hasLeftPads = true,
          .packsQueries = true,
          .keyFormat = {Codes::Int6, Scales::Group, 32, DType::F16},
          .valueFormat = {Codes::E4M3, Scales::Head},
          .appends = true,
          .returnsKeyWeights = true,
          .queryLengthHint = 4,
          .keyLengthHint = 100};
}

} // namespace

TEST_CASE("serving adds its tensors in a fixed order, and updates only the caches") {
  const Signature signature = Program::parse(buildGraph(everything()), "standard").signature();
  std::string names;
  std::map<std::string, std::string> types;
  for (std::size_t index = 0; index < signature.tensors.size(); ++index) {
    const Signature::Tensor& tensor = signature.tensors[index];
    names += tensor.name + (tensor.isUpdated ? "! " : " ");
    types[tensor.name] = declarationOf(signature, index);
  }
  CHECK(names == "q k! v! k_scales! v_scales k_new v_new query_starts query_ends key_lengths slots "
                 "left_pads page_table slopes sinks cos sin out lse key_weights ");
  CHECK(types["k"] == "[C, H, 48, 96] ui8");
  CHECK(types["k_scales"] == "[C, H, 48, 4] f16");
  CHECK(types["v_scales"] == "[B, H] f32");
  CHECK(types["v_new"] == "[1, H, M, 128] bf16");
  CHECK(types["key_weights"] == "[B, 4*H, 48*W] f32");
  CHECK(std::ranges::find(signature.symbols, "W", &Signature::Symbol::name)->hint == 3);
}

TEST_CASE("all the options at once give CUDA, in both families") {
  const Gpu& gpu = findGpu(GENERATE("h100", "a100"));
  Program program = Program::parse(buildGraph(everything()), "standard");
  program.lower(Stage::Scheduled, {&gpu});
  CHECK(program.emit(gpu).plan.steps.size() > 2);
}

TEST_CASE("short queries have a class for each power of two") {
  CHECK(queryLengthClass(0) == 1);
  CHECK(queryLengthClass(5) == 8);
  CHECK(queryLengthClass(64) == 64);
  CHECK(queryLengthClass(65) == lengthClass(65));
}

TEST_CASE("serving options that don't go together are refused") {
  constexpr KeyLayout kCache = KeyLayout::Cache;
  CHECK_REFUSED(buildGraph({.keyLayout = KeyLayout::Paged}), "page size is 0");
  CHECK_REFUSED(buildGraph({.pageSize = 16}), "aren't paged");
  CHECK_REFUSED(buildGraph({.keyLayout = KeyLayout::Packed, .appends = true}), "takes appending");
  CHECK_REFUSED(buildGraph({.hasSlots = true}), "only a cache takes slots");
  CHECK_REFUSED(buildGraph({.headSize = 72, .keyFormat = {Codes::Int8}}), "multiple of 16");
  CHECK_REFUSED(buildGraph({.valueFormat = {Codes::Int4, Scales::Group, 48}}), "divides 128");
  CHECK_REFUSED(buildGraph({.keyFormat = {Codes::Int4, Scales::Token, 32}}), "no scales by group");
  CHECK_REFUSED(buildGraph({.rotary = Rotary::Half, .keyFormat = {Codes::E4M3}}), "be rotated");
  CHECK_REFUSED(buildGraph({.headSize = 576, .valueSize = 512, .keyLayout = kCache}), "to 512");
  CHECK_REFUSED(buildGraph({.valueSize = 256, .isLatent = true}), "the keys have 128");
  CHECK_REFUSED(buildGraph({.keyFormat = {Codes::E4M3}, .isLatent = true}), "and format");
  CHECK_REFUSED(buildGraph({.rotary = Rotary::Half, .isLatent = true}), "rotate the values");
  CHECK_REFUSED(buildMerge({.type = DType::I32}), "merging i32");
}
