#include "compiler/HeadSplits.h"

#include <catch2/catch.hpp>

namespace attnc::test {

TEST_CASE("a group's heads are split only where SMs would idle") {
  const HeadSplitRule rule{.group = 8, .blockM = 128, .ctas = 132};
  CHECK(rule.splitsFor<int>({1, 1, 2048, 2048}) == 8);
  CHECK(rule.splitsFor<int>({33, 8, 2048, 2048}) == 1);
}

TEST_CASE("many waves of a causal gradient are split, to stay in the L2 cache") {
  const HeadSplitRule rule{
      .group = 16, .blockM = 128, .ctas = 132, .triangular = true, .mayDrift = true};
  CHECK(rule.splitsFor<int>({32, 8, 2048, 2048}) == 4);
  CHECK(rule.splitsFor<int>({128, 8, 512, 512}) == 1);
}

TEST_CASE("a kernel's 32 bits give the head splits that the launch's 64 do") {
  const HeadSplitRule rule{.group = GENERATE(1, 7, 128, 4096),
                           .blockM = 64,
                           .ctas = 132 * 16,
                           .triangular = GENERATE(false, true),
                           .packed = GENERATE(false, true)};
  for (const int count : {0, 1, 1000, 1 << 29})
    for (const int length : {0, 1, 3000, 1 << 29}) {
      const int splits = rule.splitsFor<int>({count, count, length, length});
      CHECK(splits == rule.splitsFor<std::int64_t>({count, count, length, length}));
      CHECK((splits >= 1 && splits <= rule.group));
    }
}

} // namespace attnc::test
