// The interpreter's number formats and places, on graphs written by hand.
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
