// The interpreter's number formats, places and lists, on graphs written by hand.
#include "tests/compiler/Harness.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

using namespace attnc;
using namespace attnc::test;

namespace {

/// What a cache of `type` holds once `numbers` are scattered into it.
Values storedAs(DType type, const Values& numbers) {
  return run(fmt::format(R"(
    attn.graph @store(%x: [1, 1, M, 1] f32, %cache: [1, 1, M, 1] {0}) {{
      %stored = attn.scatter %x into %cache : [1, 1, M, 1] f32 -> [1, 1, M, 1] {0} {{
      ^bb0(%b: i32, %h: i32, %i: i32):
        attn.place %b, %h, %i
      }}
      attn.return %x : [1, 1, M, 1] f32
    }})",
                         nameOf(type)),
             {{{"M", std::ssize(numbers)}}, {{"x", numbers}, {"cache", Values(numbers.size())}}})
      .at("cache");
}

/// Both lists of a tile.scheduler, as `tiles` and `splits`. Each has room for `room` rows.
NamedValues dealt(const Values& tiles, const Values& blocks, double target, int room) {
  auto copy = [&](std::string_view list) {
    return fmt::format(R"(
      %{0} = attn.map -> [{1}, 4] i32 {{
        %row = attn.index 0
        %column = attn.index 1
        %word = attn.lookup %{0}_list[%row, %column] : [1, 4] i32
        attn.yield %word : i32
      }})",
                       list, room + 1);
  };
  return run(fmt::format(R"(
    attn.graph @scheduler(%t: [B] i32, %n: [B] i32, %target: i32) -> (tiles, splits) {{
      %B = attn.dim "B"
      %rows = arith.constant {0} : i32
      %tiles_list = tile.buffer times %rows : [1, 4] i32
      %splits_list = tile.buffer times %rows : [1, 4] i32
      tile.scheduler %B to %tiles_list, %splits_list target %target least 2 most 3
          : [1, 4] i32, [1, 4] i32 tiles {{
      ^bb0(%b: i32):
        %count = attn.lookup %t[%b] : [B] i32
        tile.yield %count : i32
      }} blocks {{
      ^bb0(%b: i32):
        %count = attn.lookup %n[%b] : [B] i32
        tile.yield %count : i32
      }}
      {1} {2}
      attn.return %tiles, %splits : [{0}, 4] i32, [{0}, 4] i32
    }})",
                         room + 1, copy("tiles"), copy("splits")),
             {{{"B", std::ssize(tiles)}}, {{"t", tiles}, {"n", blocks}, {"target", {target}}}});
}

/// The rows that a list says it has.
Values entriesOf(const Values& list) {
  return {list.begin() + 4, list.begin() + 4 + 4 * static_cast<int64_t>(list.front())};
}

/// Copies 16 rows, whose places are `rows`, through a descriptor of 8.
void copyInRuns(const Values& rows, double end) {
  run(R"(
    attn.graph @copy(%x: [1, 1, 64, 16] f16, %rows: [16] i32, %end: i32) {
      %c0 = arith.constant 0 : i32
      %c1 = arith.constant 1 : i32
      %some = attn.gather %x : [1, 1, 64, 16] f16 -> [1, 1, 16, 16] f16 {
      ^bb0(%b: i32, %h: i32, %j: i32):
        %row = attn.lookup %rows[%j] : [16] i32
        attn.place %b, %h, %row
      }
      %map = tile.tensor_map %some rows 8 : [1, 1, 16, 16] f16
      tile.kernel <"h100", ""> grid %c1 {
        %ring = tile.ring depth 1 bytes 2048 banks 1 readers 1
        tile.start
        tile.role "producer" count 1 warps 4 solo {
        ^bb0(%me: i32):
          %port = tile.open %ring[%c0]
          %slot = tile.acquire %port
          tile.copy %map[%c0, %c0, %c0] within [%c0, %end] to %port[%slot]
              as !tile.shared<16x16xf16> : !tile.tensor_map
        }
      }
      attn.return %x : [1, 1, 64, 16] f16
    })",
      {{}, {{"x", Values(1024)}, {"rows", rows}, {"end", {end}}}});
}

} // namespace

TEST_CASE("8-bit floats round to nearest even and saturate") {
  const DType type = GENERATE(DType::E4M3, DType::E5M2);
  const double most = type == DType::E4M3 ? 448 : 57344;
  Values numbers{kNan, kInf, -kInf, 1e30, most * 1.25, 1e-30};
  for (uint64_t bits = 0; decode(type, bits) < most; ++bits)
    for (const double share : {0.0, 0.499, 0.5, 0.501})
      for (const double sign : {-1, 1})
        numbers.push_back(sign * std::lerp(decode(type, bits), decode(type, bits + 1), share));
  const Values stored = storedAs(type, numbers);
  for (size_t n = 0; n < numbers.size(); ++n) {
    CAPTURE(numbers[n], stored[n]);
    REQUIRE(same(stored[n], roundTo(type, std::clamp(numbers[n], -most, most))));
  }
}

TEST_CASE("8-bit integers round to nearest even, saturate, and take NaN as zero") {
  const Values numbers{0.5, 1.5, -2.5, 200, 300, -kInf, kNan};
  CHECK(storedAs(DType::I8, numbers) == Values{0, 2, -2, 127, 127, -128, 0});
  CHECK(storedAs(DType::U8, numbers) == Values{0, 2, 0, 200, 255, 0, 0});
}

TEST_CASE("every 8-bit float is read as itself") {
  const DType type = GENERATE(DType::E4M3, DType::E5M2);
  Values codes;
  for (uint64_t bits = 0; bits < 256; ++bits) codes.push_back(decode(type, bits));
  const NamedValues read = run(fmt::format(R"(
    attn.graph @read(%codes: [1, 1, 4, 64] {0}) {{
      %out = attn.dequantize %codes : [1, 1, 4, 64] {0} to f16
      attn.return %out : [1, 1, 4, 64] f16
    }})",
                                           nameOf(type)),
                               {{}, {{"codes", codes}}, true});
  CHECK(std::ranges::equal(read.at("out"), codes, same));
}

TEST_CASE("a gather gives zeros from outside its source, and a scatter drops what goes there") {
  const NamedValues moved =
      run(R"(
    attn.graph @move(%x: [1, 1, M] f32, %rows: [M] i32, %length: i32) -> (gathered, scattered) {
      %gathered = attn.gather %x : [1, 1, M] f32 -> [1, 1, M] f32 {
      ^bb0(%b: i32, %h: i32, %i: i32):
        %row = attn.lookup %rows[%i] : [M] i32
        attn.place %b, %h, %row
      }
      %scattered = attn.scatter %x : [1, 1, M] f32 -> [1, 1, M] f32 {
      ^bb0(%b: i32, %h: i32, %i: i32):
        %row = attn.lookup %rows[%i] : [M] i32
        attn.place %b, %h, %row of %length
      }
      attn.return %gathered, %scattered : [1, 1, M] f32, [1, 1, M] f32
    })",
          {{{"M", 6}},
           {{"x", {1, 2, 3, 4, 5, 6}}, {"rows", {-1, 0, 5, 6, 2, 3}}, {"length", {5}}},
           true});
  CHECK(moved.at("gathered") == Values{0, 1, 6, 0, 3, 4});
  CHECK(std::ranges::equal(moved.at("scattered"), Values{2, kNan, 5, kNan, kNan, 3}, same));
}

TEST_CASE("a descriptor copies only runs that lie together, or that a bound cuts") {
  CHECK_NOTHROW(copyInRuns({8, 9, 10, 11, 12, 13, 14, 15, 60, 61, 62, 63, 64, 65, 66, 67}, 16));
  const Values broken{8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 32, 33, 34, 35};
  CHECK_NOTHROW(copyInRuns(broken, 15));
  CHECK_THROWS_WITH(copyInRuns(broken, 16), says("copies 8 rows at once that don't lie together"));
}

TEST_CASE("the tile scheduler cuts each tile by its share of all the work") {
  const NamedValues lists = dealt({2, -1, 1}, {6, 50, 20}, 8, 10);
  CHECK(entriesOf(lists.at("tiles")) == Values{0, 1, 1, 2, 0, 0, 3, 2, 2, 0, 5, 3});
  CHECK(entriesOf(lists.at("splits")) ==
        Values{0, 1, 0, 2, 0, 1, 1, 2, 0, 0, 0, 2, 0, 0, 1, 2, 2, 0, 0, 3, 2, 0, 1, 3, 2, 0, 2, 3});
  // It cuts less where that keeps to one wave, and more where nothing does.
  CHECK(entriesOf(dealt({2, -1, 1}, {10, 50, 12}, 3, 10).at("tiles")).empty());
  CHECK(entriesOf(dealt({2, -1, 1}, {6, 50, 20}, 2, 10).at("tiles")) == Values{2, 0, 3, 2});
  CHECK(entriesOf(dealt({1, 1}, {0, 4}, 0, 10).at("tiles")) == Values{1, 0, 2, 2});
}

TEST_CASE("the tile scheduler takes more waves where one would wait for its longest KV split") {
  CHECK(entriesOf(dealt({2, -1, 1}, {6, 50, 20}, 3, 10).at("tiles")) ==
        Values{0, 1, 1, 2, 0, 0, 3, 2, 2, 0, 5, 3});
}

TEST_CASE("the tile scheduler stops where absurd counts fill its lists") {
  const Values most(9, INT32_MAX);
  CHECK(entriesOf(dealt(most, most, 1, 2).at("splits")) ==
        Values{0, INT32_MAX - 1, 0, 1, 0, INT32_MAX - 2, 0, 1});
}
