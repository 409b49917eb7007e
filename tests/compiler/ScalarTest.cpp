// The value of each scalar op, and of each conversion between element types.
#include "tests/compiler/Harness.h"

#include <fmt/format.h>

#include <cmath>
#include <functional>

using namespace attnc;
using namespace attnc::test;

namespace {

constexpr double kLeast = -2147483648.0, kMost = 2147483647.0;

/// Maps `body`, which defines %r from %a and %b, over two lists.
Values map(const std::string& body, const std::string& from, const std::string& to, const Values& a,
           const Values& b) {
  const std::string text = fmt::format(R"(
    attn.graph @map(%x: [N] {0}, %y: [N] {0}) {{
      %z = attn.map %x, %y : [N] {0}, [N] {0} -> {1} {{
      ^bb0(%a: {0}, %b: {0}):
        {2}
        attn.yield %r : {1}
      }}
      attn.return %z : [N] {1}
    }})",
                                       from, to, body);
  return run(text, {{{"N", a.size()}}, {{"x", a}, {"y", b}}}).at("out");
}

Values binary(const std::string& op, const std::string& type, const Values& a, const Values& b) {
  return map(fmt::format("%r = {} %a, %b : {}", op, type), type, type, a, b);
}

Values unary(const std::string& op, const std::string& type, const Values& a) {
  return map(fmt::format("%r = {} %a : {}", op, type), type, type, a, a);
}

Values convert(const std::string& op, const std::string& from, const std::string& to,
               const Values& a) {
  return map(fmt::format("%r = arith.{} %a : {} to {}", op, from, to), from, to, a, a);
}

void requireSame(const Values& actual, const Values& expected) {
  REQUIRE(actual.size() == expected.size());
  const auto [wrong, right] = std::ranges::mismatch(actual, expected, same);
  if (wrong != actual.end())
    FAIL("element " << wrong - actual.begin() << " is " << *wrong << ", not " << *right);
}

} // namespace

TEST_CASE("integer ops") {
  const std::string type = GENERATE("i32", "i64");
  const Values a{7, -7, 7, -7, 6, 0}, b{2, 2, -2, -2, 3, 5};
  const NamedValues results{
      {"addi", {9, -5, 5, -9, 9, 5}},      {"subi", {5, -9, 9, -5, 3, -5}},
      {"muli", {14, -14, -14, 14, 18, 0}}, {"divsi", {3, -3, -3, 3, 2, 0}},
      {"remsi", {1, -1, 1, -1, 0, 0}},     {"floordivsi", {3, -4, -4, 3, 2, 0}},
      {"ceildivsi", {4, -3, -3, 4, 2, 0}}, {"minsi", {2, -7, -2, -7, 3, 0}},
      {"maxsi", {7, 2, 7, -2, 6, 5}},      {"andi", {2, 0, 6, -8, 2, 0}},
      {"ori", {7, -5, -1, -1, 7, 5}},      {"xori", {5, -5, -7, 7, 5, 5}},
      {"remui", {1, 1, 7, -7, 0, 0}}};
  for (const auto& [op, expected] : results) {
    CAPTURE(op, type);
    CHECK(binary("arith." + op, type, a, b) == expected);
  }
  CHECK(binary("arith.divui", type, {7, 7, -2}, {2, -2, -7}) == Values{3, 0, 1});
  CHECK(unary("math.absi", type, a) == Values{7, 7, 7, 7, 6, 0});
}

TEST_CASE("i32 wraps, and no division traps") {
  CHECK(binary("arith.addi", "i32", {kMost}, {1}) == Values{kLeast});
  CHECK(binary("arith.muli", "i32", {65537}, {65536}) == Values{65536});
  CHECK(binary("arith.addi", "i64", {kMost}, {1}) == Values{-kLeast});
  CHECK(unary("math.absi", "i32", {kLeast}) == Values{kLeast});
  for (const char* op : {"arith.divsi", "arith.floordivsi", "arith.ceildivsi"})
    CHECK(binary(op, "i32", {5, kLeast}, {0, -1}) == Values{0, kLeast});
  CHECK(binary("arith.remsi", "i32", {5, kLeast}, {0, -1}) == Values{0, 0});
  for (const char* op : {"arith.divui", "arith.remui"})
    CHECK(binary(op, "i32", {5}, {0}) == Values{0});
}

TEST_CASE("a remainder has the divisor's sign") {
  CHECK(binary("attn.remainder", GENERATE("i32", "i64"), {7, -7, 7, -7, 6, 5},
               {3, 3, -3, -3, -3, 0}) == Values{1, 2, -2, -1, 0, 0});
}

TEST_CASE("shifts and bit casts") {
  CHECK(binary("arith.shli", "i32", {3, 1, 1}, {2, 31, 32}) == Values{12, kLeast, 0});
  CHECK(binary("arith.shli", "i64", {1}, {32}) == Values{0x1p32});
  CHECK(binary("arith.shrsi", "i32", {-7, -7}, {1, 40}) == Values{-4, -1});
  CHECK(binary("arith.shrui", "i32", {-1, -1}, {1, 40}) == Values{kMost, 0});
  CHECK(convert("bitcast", "f32", "i32", {1, -0.0}) == Values{0x3f800000, kLeast});
  CHECK(convert("bitcast", "i32", "f32", {0x40400000}) == Values{3});
}

TEST_CASE("ops on i1") {
  const Values a{0, 0, 1, 1}, b{0, 1, 0, 1};
  CHECK(binary("arith.andi", "i1", a, b) == Values{0, 0, 0, 1});
  CHECK(binary("arith.ori", "i1", a, b) == Values{0, 1, 1, 1});
  CHECK(binary("arith.addi", "i1", a, b) == Values{0, 1, 1, 0});
  CHECK(map("%t = arith.constant true\n%r = arith.xori %a, %t : i1", "i1", "i1", a, b) ==
        Values{1, 1, 0, 0});
}

TEST_CASE("comparisons") {
  auto check = [](const std::string& op, const std::string& type, const Values& a, const Values& b,
                  const NamedValues& results) {
    for (const auto& [predicate, expected] : results) {
      CAPTURE(predicate, type);
      CHECK(map(fmt::format("%r = {} {}, %a, %b : {}", op, predicate, type), type, "i1", a, b) ==
            expected);
    }
  };
  for (const char* type : {"i32", "i64"})
    check("arith.cmpi", type, {1, 2, 3, -1}, {2, 2, 2, 2},
          {{"eq", {0, 1, 0, 0}},
           {"ne", {1, 0, 1, 1}},
           {"slt", {1, 0, 0, 1}},
           {"sle", {1, 1, 0, 1}},
           {"sgt", {0, 0, 1, 0}},
           {"sge", {0, 1, 1, 0}},
           {"ult", {1, 0, 0, 0}},
           {"ule", {1, 1, 0, 0}},
           {"ugt", {0, 0, 1, 1}},
           {"uge", {0, 1, 1, 1}}});
  check("arith.cmpf", "f32", {1, 2, 3, kNan}, {2, 2, 2, 2},
        {{"oeq", {0, 1, 0, 0}},
         {"one", {1, 0, 1, 0}},
         {"olt", {1, 0, 0, 0}},
         {"ole", {1, 1, 0, 0}},
         {"ogt", {0, 0, 1, 0}},
         {"oge", {0, 1, 1, 0}},
         {"ord", {1, 1, 1, 0}},
         {"ueq", {0, 1, 0, 1}},
         {"une", {1, 0, 1, 1}},
         {"ult", {1, 0, 0, 1}},
         {"ule", {1, 1, 0, 1}},
         {"ugt", {0, 0, 1, 1}},
         {"uge", {0, 1, 1, 1}},
         {"uno", {0, 0, 0, 1}},
         {"true", {1, 1, 1, 1}},
         {"false", {0, 0, 0, 0}}});
}

TEST_CASE("select") {
  const std::string type = GENERATE("i32", "i64", "f32");
  const std::string body =
      fmt::format("%less = {0}, %a, %b : {1}\n%r = arith.select %less, %a, %b : {1}",
                  type == "f32" ? "arith.cmpf olt" : "arith.cmpi slt", type);
  CHECK(map(body, type, type, {1, 5, -3}, {2, 4, 0}) == Values{1, 4, -3});
}

TEST_CASE("float ops of two operands") {
  const Values a{3, -2, kNan, 1}, b{2, 4, 2, kNan};
  const NamedValues results{
      {"arith.addf", {5, 2, kNan, kNan}},      {"arith.subf", {1, -6, kNan, kNan}},
      {"arith.mulf", {6, -8, kNan, kNan}},     {"arith.divf", {1.5, -0.5, kNan, kNan}},
      {"arith.minnumf", {2, -2, 2, 1}},        {"arith.maxnumf", {3, 4, 2, 1}},
      {"arith.minimumf", {2, -2, kNan, kNan}}, {"arith.maximumf", {3, 4, kNan, kNan}},
      {"math.powf", {9, 16, kNan, 1}}};
  for (const auto& [op, expected] : results) {
    CAPTURE(op);
    requireSame(binary(op, "f32", a, b), expected);
  }
}

TEST_CASE("fma rounds once") {
  const Values a{1 + 0x1p-12}, b{-1 - 0x1p-11};
  CHECK(map("%r = math.fma %a, %a, %b : f32", "f32", "f32", a, b) == Values{0x1p-24});
  CHECK(map("%p = arith.mulf %a, %a : f32\n%r = arith.addf %p, %b : f32", "f32", "f32", a, b) ==
        Values{0});
}

TEST_CASE("float ops of one operand are within two units in the last place") {
  const std::map<std::string, double (*)(double)> functions{
      {"arith.negf", [](double x) { return -x; }},
      {"math.absf", std::fabs},
      {"math.floor", std::floor},
      {"math.ceil", std::ceil},
      {"math.exp", std::exp},
      {"math.exp2", std::exp2},
      {"math.log", std::log},
      {"math.log2", std::log2},
      {"math.sqrt", std::sqrt},
      {"math.rsqrt", [](double x) { return 1 / std::sqrt(x); }},
      {"math.tanh", std::tanh},
      {"math.sin", std::sin},
      {"math.cos", std::cos},
      {"math.erf", std::erf}};
  Values inputs{kNan, kInf, -kInf, 0};
  for (int n = -1000; n < 1000; ++n) inputs.push_back(roundTo(DType::F32, n * 0.0731));
  for (const auto& [op, function] : functions) {
    const Values actual = unary(op, "f32", inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      const double expected = function(inputs[i]);
      if (!same(actual[i], expected) && !(std::abs(actual[i] / expected - 1) <= 0x1p-22))
        FAIL(op << " of " << inputs[i] << " is " << actual[i] << ", not " << expected);
    }
    SUCCEED();
  }
}

TEST_CASE("exp2 is exact at integers, and flushes subnormal results") {
  CHECK(unary("math.exp2", "f32", {0, 127, 128, 1e30, -126, -126.25, -1e30}) ==
        Values{1, 0x1p127, kInf, kInf, 0x1p-126, 0, 0});
  CHECK(unary("math.exp2", "f32", {127.75})[0] == Catch::Approx(std::exp2(127.75)));
}

TEST_CASE("conversions") {
  CHECK(convert("extsi", "i32", "i64", {-1, 5}) == Values{-1, 5});
  CHECK(convert("extui", "i32", "i64", {-1, 5}) == Values{0x1p32 - 1, 5});
  CHECK(convert("extsi", "i1", "i32", {0, 1}) == Values{0, -1});
  CHECK(convert("extui", "i1", "i64", {0, 1}) == Values{0, 1});
  CHECK(convert("trunci", "i64", "i32", {0x1p32 + 5, -2}) == Values{5, -2});
  CHECK(convert("trunci", "i32", "i1", {2, 3}) == Values{0, 1});
  CHECK(convert("sitofp", "i32", "f32", {-3, 0x1p24 + 1}) == Values{-3, 0x1p24});
  CHECK(convert("uitofp", "i32", "f32", {-1}) == Values{0x1p32});
  CHECK(convert("uitofp", "i1", "f32", {0, 1}) == Values{0, 1});
  CHECK(convert("fptosi", "f32", "i32", {2.75, -2.75, 1e20, -kInf, kNan}) ==
        Values{2, -2, kMost, kLeast, 0});
  CHECK(convert("fptosi", "f32", "i64", {0x1p40}) == Values{0x1p40});
}

TEST_CASE("16-bit floats round to nearest even, over their whole range") {
  const DType type = GENERATE(DType::F16, DType::BF16);
  Values inputs{kNan, kInf, -kInf, 0, 65504, 65519, 65520, 0x1.fffffep127}, expected;
  for (int exponent = -140; exponent < 127; ++exponent)
    for (const double place : {0x1p-8, 0x1p-11})
      for (const double halves : {-1.0, 0.0, 0.99, 1.0, 1.01, 2.0, 3.0})
        inputs.push_back(roundTo(DType::F32, std::ldexp(1 + halves * place, exponent) *
                                                 (exponent % 3 ? 1 : -1)));
  std::ranges::transform(inputs, std::back_inserter(expected),
                         [&](double x) { return roundTo(type, x); });
  const NamedValues outputs = run(fmt::format(R"(
    attn.graph @round(%wide: [N] f32, %narrow: [N] {0}) -> (stored, held, loaded) {{
      %stored = attn.cast %wide : [N] f32 to {0}
      %held = attn.cast %stored : [N] {0} to f32
      %loaded = attn.cast %narrow : [N] {0} to f32
      attn.return %stored, %held, %loaded : [N] {0}, [N] f32, [N] f32
    }})",
                                              nameOf(type)),
                                  {{{"N", inputs.size()}}, {{"wide", inputs}, {"narrow", inputs}}});
  for (const auto& [name, values] : outputs) {
    CAPTURE(name, nameOf(type));
    requireSame(values, expected);
  }
}
