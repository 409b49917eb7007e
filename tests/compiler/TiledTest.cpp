// The interpreter at stage 3.
#include "tests/compiler/Harness.h"

#include <fmt/format.h>

using namespace attnc::test;

namespace {

/// Runs `body` for each 16 of the rows of %x, which count from 0 in steps of 1/4 and have 8
/// columns. It has them in %rows, and defines %column.
Values columnFrom(const std::string& body, int64_t rows = 2) {
  Values x(rows * 8);
  for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<double>(i) / 4;
  return run(fmt::format(R"(
    attn.graph @tiled(%x: [1, 1, M, 8] f16) {{
      %c0 = arith.constant 0 : i32
      %c1 = arith.constant 1 : i32
      %c3 = arith.constant 3 : i32
      %one = arith.constant 1.0 : f32
      %M = attn.dim "M"
      %out = tile.buffer : [1, 1, M] f32
      tile.kernel <"h100", ""> {{
        tile.items %c1, %c1, %M step 16 {{
        ^bb0(%batch: i32, %head: i32, %row: i32, %rowEnd: i32):
          %loaded = tile.load %x[%batch, %head, %row] : [1, 1, M, 8] f16 -> <16x16xf16>
          %rows = tile.map %loaded : !tile.tile<16x16xf16> -> <16x16xf32> {{
          ^bb0(%e: f32):
            tile.yield %e : f32
          }}
          {}
          tile.store %column, %out[%batch, %head, %row, %c0] : <16x1xf32>, [1, 1, M] f32
        }}
      }}
      attn.return %out : [1, 1, M] f32
    }})",
                         body),
             {{{"M", rows}}, {{"x", x}}, true})
      .at("out");
}

} // namespace

TEST_CASE("a load pads with zeros, and a store is cut off") {
  const Values sums = columnFrom("%column = tile.row_sum %rows : <16x16xf32>", 35);
  for (size_t row = 0; row < 35; ++row) CHECK(sums.at(row) == 7 + 16 * row);
}

TEST_CASE("a load from outside the batches, heads or first row is out of bounds") {
  const std::string index = GENERATE("%c1, %c0, %c0", "%c0, %c1, %c0", "%c0, %c0, %negative");
  CHECK_THROWS_WITH(columnFrom(fmt::format(R"(
      %negative = arith.constant -1 : i32
      %bad = tile.load %x[{}] : [1, 1, M, 8] f16 -> <16x16xf16>
      %column = tile.fill %one : <16x1xf32>)",
                                           index),
                               100),
                    says("test.mlir:19:14: error: 'tile.load' is out of bounds"));
}

TEST_CASE("keep_columns hides what lies outside each row's range") {
  CHECK(columnFrom(R"(
      %begin = tile.iota %c1 : <16x1xi32>
      %end = tile.map %begin : !tile.tile<16x1xi32> -> <16x1xi32> {
      ^bb0(%b: i32):
        tile.yield %c3 : i32
      }
      %kept = tile.keep_columns %rows from %begin : !tile.tile<16x1xi32>
          to %end : !tile.tile<16x1xi32> : <16x16xf32>
      %column = tile.row_max %kept : <16x16xf32>)",
                   3) == Values{0.5, 2.5, -kInf});
}

TEST_CASE("row_max ignores NaN") {
  CHECK(columnFrom(R"(
      %ratios = tile.map %rows : !tile.tile<16x16xf32> -> <16x16xf32> {
      ^bb0(%e: f32):
        %ratio = arith.divf %e, %e : f32
        tile.yield %ratio : f32
      }
      %column = tile.row_max %ratios : <16x16xf32>)") == Values{1, 1});
}

TEST_CASE("a map sums its values before it rounds them") {
  const std::string rounding = R"(
      %ones = tile.fill %one : <16x4xf32>
      %rounded, %sums = tile.map %rows summing %ones : !tile.tile<16x4xf32>
          : !tile.tile<16x16xf32> -> <16x16xbf16>, !tile.tile<16x4xf32> {
      ^bb0(%e: f32):
        %big = arith.constant 1024.0 : f32
        %sum = arith.addf %e, %big : f32
        tile.yield %sum : f32
      })";
  CHECK(columnFrom(rounding + "%column = tile.row_max %sums : <16x4xf32>", 1) ==
        Values{1 + 4096 + 1.5 + 1.75});
  CHECK(columnFrom(rounding + R"(
      %square = tile.matmul %rounded, %rounded transpose_b
          : !tile.tile<16x16xbf16>, !tile.tile<16x16xbf16> -> <16x16xf32>
      %column = tile.row_max %square : <16x16xf32>)",
                   1) == Values{16 * 1024 * 1024});
}

TEST_CASE("loops carry values, and any looks at the whole tile") {
  // Three swaps, then doublings until the largest element of the two rows, 3.75, passes 20.
  CHECK(columnFrom(R"(
      %ones = tile.fill %one : <16x16xf32>
      %swapped:2 = scf.for %n = %c0 to %c3 step %c1 iter_args(%a = %ones, %b = %rows)
          -> (!tile.tile<16x16xf32>, !tile.tile<16x16xf32>) : i32 {
        scf.yield %b, %a : !tile.tile<16x16xf32>, !tile.tile<16x16xf32>
      }
      %grown = scf.while (%now = %swapped#0) : (!tile.tile<16x16xf32>) -> !tile.tile<16x16xf32> {
        %large = tile.map %now : !tile.tile<16x16xf32> -> <16x16xi1> {
        ^bb0(%e: f32):
          %limit = arith.constant 20.0 : f32
          %is = arith.cmpf ogt, %e, %limit : f32
          tile.yield %is : i1
        }
        %done = tile.any %large : <16x16xi1>
        %true = arith.constant true
        %more = arith.xori %done, %true : i1
        scf.condition(%more) %now : !tile.tile<16x16xf32>
      } do {
      ^bb0(%small: !tile.tile<16x16xf32>):
        %doubled = tile.map %small : !tile.tile<16x16xf32> -> <16x16xf32> {
        ^bb0(%e: f32):
          %twice = arith.addf %e, %e : f32
          tile.yield %twice : f32
        }
        scf.yield %doubled : !tile.tile<16x16xf32>
      }
      %column = tile.row_max %grown : <16x16xf32>)") == Values{14, 30});
}
