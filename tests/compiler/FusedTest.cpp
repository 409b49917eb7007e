// The interpreter at stage 2.
#include "tests/compiler/Harness.h"

#include <fmt/format.h>

#include <cmath>

using namespace attnc::test;

namespace {

/// Causal attention over two heads of two queries, whose scores are the logs of the products. The
/// weight is `j + 1`, and the epilogue adds the head to its argument `kept`.
NamedValues attend(const std::string& reduction, bool withValue, const std::string& kept = "%x") {
  const std::string out = withValue ? "[1, 2, 2, 1] f32, " : "";
  return run(
      fmt::format(R"(
    attn.graph @fused(%q: [1, 2, 2, 1] f16, %k: [1, 1, 2, 1] f16, %v: [1, 2, 2, 1] f16)
        -> ({names}) {{
      {results} = attn.attention {reduction} %q, %k {more}
          : [1, 2, 2, 1] f16, [1, 1, 2, 1] f16 {value} -> {out}[1, 2, 2] f32
      score {{
      ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
        %log = math.log2 %s : f32
        attn.yield %log : f32
      }} mask {{
      ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
        %visible = arith.cmpi sle, %j, %i : i32
        attn.yield %visible : i1
      }} weight {{
      ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
        %one = arith.constant 1.0 : f32
        %key = arith.sitofp %j : i32 to f32
        %factor = arith.addf %key, %one : f32
        attn.yield {weight} : f32
      }} epilogue {{
      ^bb0(%x: f32, %statistic: f32, %b: i32, %h: i32, %i: i32, %c: i32):
        %head = arith.sitofp %h : i32 to f32
        %sum = arith.addf {kept}, %head : f32
        attn.yield %sum : f32
      }}
      attn.return {results} : {out}[1, 2, 2] f32
    }})",
                  fmt::arg("names", withValue ? "out, statistic" : "statistic"),
                  fmt::arg("results", withValue ? "%out, %rows" : "%rows"),
                  fmt::arg("reduction", reduction), fmt::arg("more", withValue ? ", %v" : ""),
                  fmt::arg("value", withValue ? ", [1, 2, 2, 1] f16" : ""), fmt::arg("out", out),
                  fmt::arg("weight", reduction == "softmax" ? "%factor" : "%one"),
                  fmt::arg("kept", kept)),
      {{}, {{"q", {1, 1, 2, 2}}, {"k", {2, 4}}, {"v", {4, 8, 16, 32}}}});
}

} // namespace

// The visible scores are {1} and {1, 2} in the first head, and {2} and {2, 3} in the second.

TEST_CASE("a fused softmax applies its four regions") {
  const NamedValues outputs = attend("softmax", true);
  const double total = 1 + std::exp(1), share = 1 / total;
  requireRowsClose(outputs.at("out"),
                   {4, 4 * share + 16 * (1 - share), 17, 16 * share + 64 * (1 - share) + 1}, 1,
                   1e-6);
  requireRowsClose(outputs.at("statistic"), {1, 1 + std::log(total), 2, 2 + std::log(total)}, 1,
                   1e-6);
}

TEST_CASE("a fused sum takes the scores as its weights") {
  CHECK(attend("sum", true).at("out") == Values{4, 20, 33, 129});
  CHECK(attend("sum", true, "%statistic").at("out") == Values{1, 3, 3, 6});
}

TEST_CASE("a fused pass without values gives its statistic") {
  CHECK(attend("sum", false).at("statistic") == Values{1, 3, 2, 5});
  CHECK(attend("max", false).at("statistic") == Values{1, 2, 2, 3});
}

TEST_CASE("work on rows passes each reduction to the regions after it") {
  const NamedValues outputs = run(R"(
    attn.graph @rows(%x: [1, 1, M, 3] f16) {
      %out = attn.rows [-3, 2] : [1, 1, M, 2] f32 {
      ^bb0(%b: i32, %h: i32, %i: i32, %c: i32):
        %e = attn.lookup %x[%b, %h, %i, %c] : [1, 1, M, 3] f16
        attn.yield %e : f32
      }, {
      ^bb0(%b: i32, %h: i32, %i: i32, %c: i32, %largest: f32):
        %e = attn.lookup %x[%b, %h, %i, %c] : [1, 1, M, 3] f16
        %gap = arith.subf %largest, %e : f32
        attn.yield %gap : f32
      }, {
      ^bb0(%b: i32, %h: i32, %i: i32, %c: i32, %largest: f32, %gaps: f32):
        %e = attn.lookup %x[%b, %h, %i, %c] : [1, 1, M, 3] f16
        %y = math.fma %e, %gaps, %largest : f32
        attn.yield %y : f32
      }
      attn.return %out : [1, 1, M, 2] f32
    })",
                                  {{{"M", 2}}, {{"x", {1, 2, 5, -1, -3, -2}}}});
  CHECK(outputs.at("out") == Values{12, 19, -3, -7});
}
