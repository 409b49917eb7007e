// The interpreter at stage 3.
#include "tests/compiler/Harness.h"

#include <fmt/format.h>

#include <numeric>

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

TEST_CASE("keep_columns can hide with zeros") {
  CHECK(columnFrom(R"(
      %end = tile.iota %c3 : <16x1xi32>
      %kept = tile.keep_columns %rows to %end : !tile.tile<16x1xi32> zeros : <16x16xf32>
      %column = tile.row_sum %kept : <16x16xf32>)") == Values{0.75, 9.5});
}

TEST_CASE("seek finds the first index that passes, or else its end") {
  auto seek = [](int begin, int end) {
    return columnFrom(fmt::format(R"(
      %begin = arith.constant {} : i32
      %end = arith.constant {} : i32
      %found = tile.seek %begin to %end {{
      ^bb0(%n: i32):
        %period = arith.constant 50 : i32
        %rest = attn.remainder %n, %period : i32
        %passes = arith.cmpi eq, %rest, %c3 : i32
        tile.yield %passes : i1
      }}
      %real = arith.sitofp %found : i32 to f32
      %column = tile.fill %real : <16x1xf32>)",
                                  begin, end))
        .at(0);
  };
  CHECK(seek(3, 200) == 3);
  CHECK(seek(4, 200) == 53);
  CHECK(seek(4, 40) == 40);
  CHECK(seek(53, 7) == 7);
}

TEST_CASE("a range covers the cells that its box touches, if they are few") {
  const int cell = GENERATE(1, 4);
  auto range = [&](int64_t size, double first, double last) {
    Values table(size);
    std::iota(table.begin(), table.end(), 10);
    const NamedValues outputs =
        run(fmt::format(R"(
      attn.graph @range(%table: [N] i32, %first: i32, %last: i32) {{
        %c0 = arith.constant 0 : i32
        %summary = tile.summary %table by [{}] : [N] i32
        %out = tile.buffer : [1, 1, 2] f32
        tile.kernel <"h100", ""> {{
          %low, %high = tile.range %summary[%first] to [%last] : i32, i32
          %rows = tile.iota %c0 : <16x1xi32>
          %both = tile.map %rows : !tile.tile<16x1xi32> -> <16x1xf32> {{
          ^bb0(%row: i32):
            %isFirst = arith.cmpi eq, %row, %c0 : i32
            %bound = arith.select %isFirst, %low, %high : i32
            %real = arith.sitofp %bound : i32 to f32
            tile.yield %real : f32
          }}
          tile.store %both, %out[%c0, %c0, %c0, %c0] : <16x1xf32>, [1, 1, 2] f32
        }}
        attn.return %out : [1, 1, 2] f32
      }})",
                        cell),
            {{{"N", size}}, {{"table", table}, {"first", {first}}, {"last", {last}}}});
    return outputs.at("out");
  };
  CHECK(range(30, 5, 9) == (cell == 1 ? Values{15, 19} : Values{14, 21}));
  CHECK(range(30, 5, 0) == (cell == 1 ? Values{15, 15} : Values{14, 17}));
  CHECK(range(30, -100, 100) == Values{10, 39});
  CHECK(range(0, 0, 5) == Values{0, 0});
  CHECK(range(300, 0, 64 * cell - 1) == Values{10, 9.0 + 64 * cell});
  CHECK(range(300, 0, 64 * cell) == Values{-0x1p31, 0x1p31});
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
