// A family's spec counts shared memory before there is a kernel, and must agree with the kernel.
#include "compiler/choose/AmpereSpec.h"
#include "compiler/choose/HopperSpec.h"
#include "compiler/explain/Explanation.h"
#include "runtime/bundle/Request.h"

#include <catch2/catch.hpp>

#include <random>
#include <regex>

namespace attnc::test {
namespace {

constexpr std::size_t kSamples = 6;

/// Of each kernel that has a schedule, in IR of stage 4, from the least up.
std::vector<int> declaredBytes(const std::string& ir) {
  const std::regex kernel(R"(tile\.kernel <"\w+", "family=.* shared (\d+))");
  std::vector<int> all;
  for (std::sregex_iterator match(ir.begin(), ir.end(), kernel), end; match != end; ++match)
    all.push_back(std::stoi((*match)[1]));
  std::ranges::sort(all);
  return all;
}

void checkCandidates(const KernelRequest& request) {
  const Gpu& gpu = findGpu(GENERATE("h100", "a100"));
  const std::string text = textOf(request, "graph");
  std::vector<Candidate> all = explain(text, "graph", gpu, "").attentions[0].candidates, some;
  std::erase_if(all, [](const Candidate& candidate) { return candidate.rejection.has_value(); });
  std::ranges::sample(all, std::back_inserter(some), kSamples, std::mt19937(all.size()));
  for (const Candidate& candidate : some) {
    const Explanation result =
        explain(text, "graph", gpu, toString(candidate.schedule, true) + ";");
    INFO(gpu.name << " " << toString(candidate.schedule));
    std::vector<std::pair<int, int>> counted; // with what the kernel may leave unused
    for (const AttentionFacts& facts : result.attentions) {
      const Schedule& s = facts.schedule;
      const bool isCounted = s.family == Family::Hopper;
      const int statistics = !isBackward(s.loop) ? 0
                             : isCounted         ? rowStatisticsBytes(s)
                                                 : 2 * kLockstepStatisticsBytes;
      counted.emplace_back(specOf(s.family).sharedBytes(facts.problem, s) +
                               (isCounted ? 0 : statistics),
                           statistics);
    }
    std::ranges::sort(counted);
    const std::vector<int> declared = declaredBytes(result.passes.back().ir);
    REQUIRE(declared.size() == counted.size());
    for (std::size_t n = 0; n < declared.size(); ++n) {
      CHECK(declared[n] <= counted[n].first);
      CHECK(declared[n] >= counted[n].first - counted[n].second);
    }
  }
}

TEST_CASE("a spec's shared memory is a forward kernel's", "[spec]") {
  const int size = GENERATE(40, 128, 256, 320);
  checkCandidates({StandardGraph{.headSize = size, .valueSize = GENERATE(64, 256, 512)}});
}

TEST_CASE("a spec's shared memory is a decoding kernel's", "[spec]") {
  StandardGraph graph{.groupSize = 4, .keyLayout = KeyLayout::Paged, .pageSize = 16};
  graph.queryLengthHint = GENERATE(1, 1024);
  const std::string kind = GENERATE("plain", "codes", "latent");
  if (kind == "codes")
    graph.keyFormat = graph.valueFormat = {CacheFormat::Codes::E4M3, CacheFormat::Scales::Tensor};
  if (kind == "latent") {
    graph.headSize = 576;
    graph.valueSize = 512;
    graph.isLatent = true;
  }
  checkCandidates({graph});
}

TEST_CASE("a spec's shared memory is an FP8 kernel's", "[spec]") {
  const CacheFormat codes{CacheFormat::Codes::E4M3, CacheFormat::Scales::Tensor};
  checkCandidates({StandardGraph{.headSize = GENERATE(64, 128, 256),
                                 .keyFormat = codes,
                                 .valueFormat = codes,
                                 .queryFormat = codes}});
}

TEST_CASE("a spec's shared memory is a gradient's, but for its row statistics", "[spec]") {
  const StandardGraph graph{.headSize = GENERATE(64, 128, 192), .returnsLse = true};
  checkCandidates({graph, {"q", "k", "v"}});
}

} // namespace
} // namespace attnc::test
