#include "compiler/TileHeight.h"

#include <catch2/catch.hpp>

namespace attnc::test {

TEST_CASE("items are lower only where SMs would idle") {
  const TileHeightRule rule{.bands = 3, .ctas = 132};
  CHECK(rule.bandsFor<int>({2, 4096, 4096, 4096}) == 1);
  CHECK(rule.bandsFor<int>({4, 4096, 4096, 4096}) == 2);
  CHECK(rule.bandsFor<int>({6, 4096, 4096, 4096}) == 3);
  CHECK(rule.bandsFor<int>({4096, 4096, 4096, 4096}) == 3);
}

TEST_CASE("one long sequence among short ones lowers the items") {
  const TileHeightRule rule{.bands = 2, .ctas = 132};
  CHECK(rule.bandsFor<int>({200, 128, 4096, 256}) == 1);
  CHECK(rule.bandsFor<int>({200, 128, 256, 256}) == 2);
}

TEST_CASE("a kernel's 32 bits give the height that the launch's 64 do") {
  const TileHeightRule rule{.bands = GENERATE(2, 4), .ctas = GENERATE(1, 132, 256)};
  for (const int count : {0, 1, 1000, 1 << 29})
    for (const int length : {0, 1, 3000, 1 << 29}) {
      const int bands = rule.bandsFor<int>({count, length, length, length / 2});
      CHECK(bands == rule.bandsFor<std::int64_t>({count, length, length, length / 2}));
      CHECK((bands >= 1 && bands <= rule.bands));
    }
}

} // namespace attnc::test
