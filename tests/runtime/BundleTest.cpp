// The bundle's format and keys, on made-up cubins.
#include "runtime/bundle/Bundle.h"

#include "runtime/bundle/PlanJson.h"
#include "runtime/bundle/RequestJson.h"
#include "runtime/cache/Archive.h"
#include "tests/runtime/SamplePlan.h"

#include <set>

using namespace attnc;
using namespace attnc::test;

namespace {

BundledKernel kernelFor(const StandardGraph& graph, std::string_view gpu = "h100") {
  return {{graph},
          {{&findGpu(gpu), findGpu(gpu).capability},
           std::make_shared<EmittedCode>(EmittedCode{"", samplePlan()}),
           std::make_shared<Binary>(Binary{.cubin = "\177ELF" + std::string(gpu)})}};
}

std::string sampleFile() { return writeBundle(std::array{kernelFor({})}, "1.2.3"); }

std::string key(const StandardGraph& graph) { return keyOf({graph}); }

} // namespace

TEST_CASE("a bundle's bytes don't depend on order or repeats, and equal cubins are stored once") {
  const BundledKernel a = kernelFor({}), b = kernelFor({.headSize = 64}), c = kernelFor({}, "l4");
  const std::string file = writeBundle(std::array{a, b, c}, "1.2.3");
  CHECK(file == writeBundle(std::array{c, b, a, b}, "1.2.3"));
  const Bundle bundle(file, "sample");
  REQUIRE(bundle.kernels().size() == 3);
  CHECK(bundle.kernels()[0].cubin == "\177ELFl4");
  CHECK(bundle.kernels()[1].cubin.data() == bundle.kernels()[2].cubin.data());
  CHECK(archive(EmittedCode{"", bundle.planOf(bundle.kernels()[0])}) ==
        archive(EmittedCode{"", samplePlan()}));
}

TEST_CASE("every truncation of a bundle, and every changed byte, is refused") {
  const std::string file = sampleFile();
  for (std::size_t at = 1; at < file.size(); ++at) {
    CHECK_REFUSED(Bundle(file.substr(0, at), "sample"), "truncated");
    std::string altered = file;
    altered[at] ^= 4;
    CHECK_REFUSED(Bundle(altered, "sample"), at < 32 ? "can't load the bundle sample" : "altered");
  }
  CHECK_REFUSED(Bundle(file + "\n", "sample"), "altered");
  CHECK_REFUSED(Bundle(std::string(file).erase(6, 1), "sample"), "line ends were converted");
}

TEST_CASE("a newer bundle is refused with both formats, or with the field that is new") {
  std::string file = sampleFile();
  std::string body = file.substr(32);
  file[8] = 2;
  CHECK_REFUSED(Bundle(file, "sample"), "format 2, which is newer than the format 1");
  body.replace(body.find("head_size"), 9, "next_size");
  CHECK_REFUSED(Bundle(sealBundle(body), "sample"),
                "'next_size' is no field that this attnc knows. It says that attnc 1.2.3 made it");
}

TEST_CASE("a stored plan that points outside itself is refused") {
  Plan plan = samplePlan();
  SECTION("a tensor") { plan.steps[0].parameters[3].tensor = 3; }
  SECTION("a staging") { plan.stagings[0].tensor = -1; }
  SECTION("a symbol") { plan.steps[0].grid.terms[0].value = 3; }
  SECTION("a size") { plan.signature.tensors[0].shape[0].factor = 0; }
  SECTION("the workspace") { plan.workspaceBytes = 4; }
  CHECK_REFUSED(parsePlan(jsonOf(plan)), "out of range");
}

TEST_CASE("a stored plan keeps its conditions, and has the field only if it has any") {
  Plan plan = samplePlan();
  CHECK(jsonOf(plan).find("conditions") == std::string::npos);
  plan.signature.conditions = {"N > 512", "%width % 2 == 1"};
  CHECK(parsePlan(jsonOf(plan)).signature.conditions == plan.signature.conditions);
  EmittedCode cached;
  REQUIRE(restore(archive(EmittedCode{"", plan}), cached));
  CHECK(cached.plan.signature.conditions == plan.signature.conditions);
  plan.signature.conditions = {"X > 512"};
  CHECK_REFUSED(parsePlan(jsonOf(plan)), "no size 'X'");
}

TEST_CASE("requests share a key just where one kernel serves them") {
  CHECK(key({}) == key({.name = "other", .valueSize = 128, .valueGroupSize = 1, .scale = 3}));
  CHECK(key({}) == key({.alignsBottomRight = true, .batchHint = 2, .keyLengthHint = 2048}));
  CHECK(key({.windowLeft = 5, .softCap = 30}) == key({.windowLeft = 0, .softCap = 1}));
  const std::vector<StandardGraph> different{{},
                                             {.type = DType::F16},
                                             {.valueSize = 64},
                                             {.causal = Causal::TopLeft},
                                             {.causal = Causal::BottomRight},
                                             {.scale = -1},
                                             {.windowLeft = 0},
                                             {.alignsBottomRight = true, .windowLeft = 0},
                                             {.windowRight = 0},
                                             {.chunkSize = 8},
                                             {.chunkSize = 16},
                                             {.maskFormula = "j < 1"},
                                             {.maskFormula = "j < 2"},
                                             {.queryLengthHint = 2047},
                                             {.keyLengthHint = 2047}};
  std::set<std::string> keys{keyOf({StandardGraph{}, {"q"}}), keyOf({StandardGraph{}, {"q"}, true}),
                             keyOf({StandardGraph{}, {}, false, "stages=2"})};
  for (const StandardGraph& graph : different) keys.insert(key(graph));
  CHECK(keys.size() == different.size() + 3);
  CHECK(keyOf({"\xEF\xBB\xBFone\r\ntwo"}) == keyOf({"one\ntwo"}));
}

TEST_CASE("the length classes cover every length") {
  for (const KeyLayout layout : {KeyLayout::Dense, KeyLayout::Cache}) {
    std::set<std::string> keys;
    for (const StandardGraph& graph : atAllLengths({.keyLayout = layout})) keys.insert(key(graph));
    CHECK(keys.size() == (layout == KeyLayout::Dense ? 9 : 27));
    for (const std::int64_t queries : {1, 3, 33, 64, 65, 2047, 2048, 1 << 20})
      for (const std::int64_t length : {1, 65, 2048})
        CHECK(keys.contains(
            key({.keyLayout = layout, .queryLengthHint = queries, .keyLengthHint = length})));
  }
}

TEST_CASE("a kernel's name has a word for each feature, once") {
  CHECK(nameOf(StandardGraph{.scale = 2, .keyFormat = {.scales = CacheFormat::Scales::Tensor}}) ==
        "bf16_d128");
  CHECK(nameOf(StandardGraph{.groupSize = 4,
                             .causal = Causal::TopLeft,
                             .returnsLse = true,
                             .windowLeft = 0,
                             .windowRight = 0,
                             .softCap = 30,
                             .keyLayout = KeyLayout::Packed,
                             .packsQueries = true}) ==
        "bf16_d128_g4_causal_window_softcap_varlen_lse");
  CHECK(nameOf(StandardGraph{.keyLayout = KeyLayout::Paged,
                             .packsQueries = true,
                             .keyFormat = {CacheFormat::Codes::Int8}}) ==
        "bf16_d128_paged_varlen_quantized");
}

TEST_CASE("a bundled kernel gets the defaults that compiling the request would give") {
  const KernelRequest asked{StandardGraph{
      .headSize = 24, .windowLeft = 9, .windowRight = 2, .softCap = 30.1, .dropout = 0.1}};
  const KernelRequest stored{StandardGraph{
      .headSize = 24, .scale = 2, .windowLeft = 0, .windowRight = 0, .softCap = 1, .dropout = 1}};
  REQUIRE(keyOf(asked) == keyOf(stored));
  Signature signature = Program::parse(textOf(stored, "stored"), "stored").signature();
  setDefaults(signature, asked);
  CHECK(jsonOf({signature}) ==
        jsonOf({Program::parse(textOf(asked, "asked"), "asked").signature()}));
}

TEST_CASE("a stored request that leaves an option out means what it meant in format 1") {
  const std::string spelledOut = R"({"attention":{"dtype":"bf16","head_size":128,"group_size":1,
    "causal":"none","return_lse":false,"align_bottom_right":false,"rotary":"none","alibi":false,
    "angle_dtype":"f32","slopes_by_request":false,"sinks":false,"sink_dtype":"f32",
    "key_layout":"dense","key_lengths":"each","slots":false,"left_pads":false,
    "packed_queries":false,"append":false,"hold_query_positions":false,"latent":false,
    "key_format":{"codes":"plain","scales":"none","scale_dtype":"f32"},
    "value_format":{"codes":"plain","scales":"none","scale_dtype":"f32"},
    "return_key_weights":false,"batch_invariant":false},
    "gradients":[],"deterministic":false,"schedule":""})";
  CHECK(lineOf(parseRequest(spelledOut)) == R"({"attention":{"dtype":"bf16","head_size":128}})");
}
