// The rule by which the tile scheduler splits each request's keys.
#include "compiler/KvSplits.h"

#include <catch2/catch.hpp>

using namespace attnc;
using splits::Demand;
using Splits = std::vector<int>;

namespace {

Splits splitsOf(const std::vector<Demand>& requests, SplitRoom room = {132, 1000, 1000}) {
  return kvSplitsOf(requests, room);
}

} // namespace

TEST_CASE("a lone request's KV splits nearly fill one wave") {
  for (const int tiles : {1, 2, 3, 5, 9}) {
    CAPTURE(tiles);
    const int items = tiles * splitsOf({{static_cast<float>(tiles), 1024, 256}})[0];
    CHECK(items > 120);
    CHECK(items <= 132);
  }
}

TEST_CASE("work that fills its waves isn't split") {
  CHECK(splitsOf(std::vector<Demand>(264, {1, 32, 16})) == Splits(264, 1));
}

TEST_CASE("a long decode is split beside a chunk that isn't") {
  const Splits splits = splitsOf({{64, 16, 8}, {1, 1024, 256}, {0, 1, 1}});
  CHECK(splits[0] == 1);
  CHECK(splits[1] >= 48);
  CHECK(splits[2] == 1);
}

TEST_CASE("KV splits keep to a request's finest, and to the room of the lists") {
  CHECK(splitsOf({{1, 1024, 7}}) == Splits{7});
  CHECK(splitsOf({{1, 1024, 256}}, {132, 100, 1000}) == Splits{1});
  CHECK(splitsOf({{1, 1024, 256}}, {132, 1000, 100}) == Splits{1});
}

TEST_CASE("chunks of keys are all split, or none") {
  CHECK(splitsOf({{1, 1024, 28}, {1, 4, 2}}, {132, 1000, 1000, /*whole=*/true}) == Splits{28, 1});
}

TEST_CASE("with no wave to fill, each tile gets its finest KV splits") {
  CHECK(splitsOf({{2, 6, 3}, {1, 50, 5}}, {0, 1000, 1000}) == Splits{3, 5});
}
