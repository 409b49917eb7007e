// What formulas compute is tested against Python itself, in tests/cli/test_cli_formulas.py.
#include "compiler/frontend/formula/Formula.h"

#include "tests/runtime/Support.h"

#include <fmt/ranges.h>

using namespace attnc::formula;

namespace {

std::string named(char letter) { return fmt::format("%{}", letter); }

std::string mask(std::string_view text) {
  return fmt::to_string(fmt::join(translate(text, Role::Mask, named), "\n"));
}

std::string score(std::string_view text) {
  return fmt::to_string(fmt::join(translate(text, Role::Score, named), "\n"));
}

std::string repeated(std::string_view piece, int count) {
  std::string text;
  for (int n = 0; n < count; ++n) text += piece;
  return text;
}

} // namespace

TEST_CASE("a formula becomes a region's ops, each written once") {
  CHECK(mask(" 0 <= i - j\n\tand i - j < 2 ** 10 ") == R"(// 0 <= i - j  and i - j < 2 ** 10
%difference_0 = arith.subi %i, %j : i32
%constant_1 = arith.constant 0 : i32
%holds_2 = arith.cmpi sle, %constant_1, %difference_0 : i32
%constant_3 = arith.constant 1024 : i32
%holds_4 = arith.cmpi slt, %difference_0, %constant_3 : i32
%both_5 = arith.andi %holds_2, %holds_4 : i1
attn.yield %both_5 : i1)");
}

TEST_CASE("integers are i32 unless they could overflow") {
  for (const char* text : {"j <= i + N - M", "i // 64 * 64 <= j", "(i % 100) * (j % 100) < 9",
                           "(i & 63) ** 2 < 3 * j", "min(i, 9) * min(j, 9) > 2147483647"})
    CHECK(mask(text).find("i64") == std::string::npos);
  for (const char* text : {"i * j > 9", "4 * i > j", "(i - j) ** 2 < 9", "i < 2147483648"})
    CHECK_CONTAINS(mask(text), "i64");
  CHECK_CONTAINS(mask("i * j % 7 == 0"), "trunci");
  CHECK_REFUSED(mask("(i - j) ** 3 < 9"), "could overflow 64 bits");
  CHECK_CONTAINS(mask("float(i - j) ** 3 < 9"), "cmpf olt");
}

TEST_CASE("a typo gets the formula, a caret and a suggestion") {
  CHECK_REFUSED(score("30 * tnah(s / 30)"),
                "in the score formula: unknown function 'tnah'; did you mean 'tanh'?\n"
                "  30 * tnah(s / 30)\n"
                "       ^~~~\n"
                "note: the functions are min, max, ");
  CHECK_REFUSED(mask("j <= "), "should follow\n  j <= \n      ^");
  CHECK_REFUSED(mask(repeated("i + ", 100) + "x" + repeated(" + j", 100)),
                "\n  ..." + repeated("i + ", 15) + "x" + repeated(" + j", 14) + " + ...\n" +
                    std::string(65, ' ') + "^\n");
}

TEST_CASE("each mistake names its way out") {
  const auto [text, words] = GENERATE(table<const char*, const char*>({
      {"kv_idx <= q_idx", "did you mean 'j'?"},
      {"j < n", "did you mean 'N'?"},
      {"j < i or true", "did you mean 'True'?"},
      {"j <= i adn j > 0", "did you mean 'and'?"},
      {"j <= i && j > 0", "write 'and'"},
      {"j = i", "write '=='"},
      {"j \xE2\x89\xA4 i", "write '<='"},
      {"j <= i & i - j < 8", "put each comparison in brackets"},
      {"(i - j) ^ 2 < 8", "write '**'"},
      {"torch.abs(i - j) < 8", "by their name alone"},
      {"j < 2i", "'2i' is not a number"},
      {"j < 1e", "'1e' is not a number"},
      {"j < 1e39", "write 'inf'"},
      {"j < 99999999999999999999", "doesn't fit in 64 bits"},
      {"j < (i + 1", "never closed"},
      {"j < i)", "expected an operator, not ')'"},
      {"j < i if h", "where 'else' should follow"},
      {"j < min(i)", "call it as min(x, y, ...)"},
      {"j < clamp(i, 1)", "call it as clamp(x, low, high)"},
      {"j < abs", "is a function"},
      {"j < i(2)", "is not a function"},
      {"j % (2 - 2) == 0", "divides by zero"},
      {"j < 0.5 & i", "takes conditions or integers"},
      {"s > 0", "hide by score in the score formula"},
      {"i - j", "a mask is a condition"},
      {"j < i and 1", "a mask is a condition"},
      {" ", "is empty"},
  }));
  CHECK_REFUSED(mask(text), words);
}

TEST_CASE("a condition is no score") { CHECK_REFUSED(score("j <= i"), "give it as the mask"); }

TEST_CASE("a formula's size and nesting are limited") {
  CHECK_NOTHROW(score(repeated("(", kMaxNesting) + "s" + repeated(")", kMaxNesting)));
  for (const char* opening : {"(", "-", "not ", "abs(", "s ** ", "s if j else "})
    CHECK_REFUSED(score(repeated(opening, kMaxNesting + 1) + "s"), "deeper than the limit of 32");
  CHECK_REFUSED(score(repeated("s + ", 1000) + "s"), "more than 512 operations");
  CHECK_REFUSED(score(repeated(" ", kMaxBytes) + "s"), "over the limit of 4096");
}
