// The interpreter at stages 1 and 2.
#include "tests/compiler/Attention.h"

#include <fmt/format.h>

#include <cmath>
#include <future>

using namespace attnc;
using namespace attnc::test;

TEST_CASE("stage 1 is attention") {
  Attention attention{
      .keySize = 24, .valueSize = 10, .keyGroup = 2, .valueGroup = 4, .batches = 2, .groups = 2};
  attention.type = GENERATE(DType::F32, DType::F16, DType::BF16);
  attention.mask = GENERATE(from_range(allMasks()));
  if (attention.type == DType::F32) attention.score = cappedAndBiased();
  const Program program = Program::parse(attention.graph(), "attention.mlir");
  for (const Lengths lengths : {Lengths{107, 33}, {3, 130}, {0, 4}, {4, 0}}) {
    CAPTURE(nameOf(attention.type), attention.mask.name, lengths.queries, lengths.keys);
    Call call = attention.randomCall(lengths);
    call.strided = lengths.keys % 2 == 1;
    attention.requireClose(run(program, call), attention.expected(call),
                           attention.type == DType::F32 ? 32 : 1);
  }
}

TEST_CASE("a map broadcasts, and sees its indices and the graph's scalars") {
  const NamedValues outputs =
      run(R"(
    attn.graph @map(%x: [A, 1, C] f32, %y: [1, 2, 1] i32, %n: i32) {
      %count = attn.dim "C"
      %total = arith.addi %count, %n : i32
      %z = attn.map %x, %y : [A, 1, C] f32, [1, 2, 1] i32 -> i32 {
      ^bb0(%a: f32, %b: i32):
        %first = attn.index 0
        %whole = arith.fptosi %a : f32 to i32
        %product = arith.muli %whole, %b : i32
        %offset = arith.muli %first, %total : i32
        %sum = arith.addi %product, %offset : i32
        attn.yield %sum : i32
      }
      attn.return %z : [A, 2, C] i32
    })",
          {{{"A", 2}, {"C", 2}}, {{"x", {1, 2, 3, 4}}, {"y", {1, 10}}, {"n", {98}}}});
  CHECK(outputs.at("out") == Values{1, 2, 10, 20, 103, 104, 130, 140});
}

TEST_CASE("ops compute parts that span batches and heads") {
  // The reductions ask for all the heads at once.
  const Values x = randomValues(2 * 3 * 2, 1), y = randomValues(2 * 2 * 2 * 2, 2);
  const NamedValues outputs = run(R"(
    attn.graph @total(%x: [2, 1, 3, 2] f32, %y: [2, 2, 2, 2] f32, %bias: [1, 2, 1, 2] f32) {
      %shared = attn.repeat_heads %x by 2 : [2, 1, 3, 2] f32
      %product = attn.matmul %shared, %y : [2, 2, 3, 2] f32, [2, 2, 2, 2] f32
      %biased = attn.map %product, %bias : [2, 2, 3, 2] f32, [1, 2, 1, 2] f32 -> f32 {
      ^bb0(%a: f32, %b: f32):
        %sum = arith.addf %a, %b : f32
        attn.yield %sum : f32
      }
      %rows = attn.logsumexp %biased : [2, 2, 3, 2] f32
      %heads = attn.logsumexp %rows : [2, 2, 3] f32
      attn.return %heads : [2, 2] f32
    })",
                                  {{}, {{"x", x}, {"y", y}, {"bias", {0, 1, 2, 3}}}});
  Values expected;
  for (int head = 0; head < 4; ++head) {
    double sum = 0;
    for (int i = 0; i < 3; ++i)
      for (int c = 0; c < 2; ++c) {
        const double* row = &x[head / 2 * 6 + i * 2];
        sum += std::exp(row[0] * y[head * 4 + c] + row[1] * y[head * 4 + 2 + c] + head % 2 * 2 + c);
      }
    expected.push_back(std::log(sum));
  }
  requireRowsClose(outputs.at("out"), expected, 1, 1e-6);
}

TEST_CASE("a graph's matmul sums in double") {
  const NamedValues outputs = run(R"(
    attn.graph @dot(%x: [1, 1, 1, 3] f32, %y: [1, 1, 3, 1] f32) {
      %dot = attn.matmul %x, %y : [1, 1, 1, 3] f32, [1, 1, 3, 1] f32
      attn.return %dot : [1, 1, 1, 1] f32
    })",
                                  {{}, {{"x", {0x1p30, 1, -0x1p30}}, {"y", {1, 1, 1}}}});
  CHECK(outputs.at("out") == Values{1});
}

TEST_CASE("softmax gives zeros for a hidden row, and keeps NaN") {
  const NamedValues outputs = run(R"(
    attn.graph @rows(%x: [3, 2] f32) -> (weights, lse) {
      %weights = attn.softmax %x : [3, 2] f32
      %lse = attn.logsumexp %x : [3, 2] f32
      attn.return %weights, %lse : [3, 2] f32, [3] f32
    })",
                                  {{}, {{"x", {-kInf, -kInf, 0x1p100, 0x1p100, kNan, -kInf}}}});
  CHECK(std::ranges::equal(outputs.at("weights"), Values{0, 0, 0.5, 0.5, kNan, kNan}, same));
  CHECK(std::ranges::equal(outputs.at("lse"), Values{-kInf, 0x1p100, kNan}, same));
}

TEST_CASE("a long chain of ops runs") {
  constexpr int kOps = 20000;
  std::string text = "attn.graph @chain(%x0: [2] f32) {\n";
  for (int n = 0; n < kOps; ++n)
    text += fmt::format("%x{} = attn.softmax %x{} : [2] f32\n", n + 1, n);
  text += fmt::format("attn.return %x{} : [2] f32 }}", kOps);
  requireRowsClose(run(text, {{}, {{"x0", {0, 1}}}}).at("out"), {0.5, 0.5}, 2, 1e-6);
}

TEST_CASE("what can't fit in memory is refused") {
  const Program program = Program::parse(R"(
    attn.graph @huge(%x: [1, N, N] f32) {
      %rows = attn.logsumexp %x : [1, N, N] f32
      %all = attn.logsumexp %rows : [1, N] f32
      attn.return %all : [1] f32
    })",
                                         "huge.mlir");
  float one = 1, out = 0;
  const std::array symbols{kMaxSize};
  const std::array tensors{TensorView{&one, {1, kMaxSize, kMaxSize}}, TensorView{&out, {1}}};
  CHECK_THROWS_WITH(program.interpret({symbols, tensors}),
                    says("huge.mlir:") && says("use smaller sizes"));
}

TEST_CASE("threads can share a program") {
  const Attention attention{.groups = 2, .mask = maskNamed("window")};
  Program program = Program::parse(attention.graph(), "attention.mlir");
  program.lower(GENERATE(Stage::Graph, Stage::Tiled, Stage::Scheduled), {&findGpu("h100")});
  const Call call = attention.randomCall({150, 150});
  std::array<std::future<NamedValues>, 4> results;
  for (auto& result : results)
    result = std::async(std::launch::async, [&] { return run(program, call); });
  const NamedValues expected = run(program, call);
  for (auto& result : results) CHECK((result.get() == expected));
}

TEST_CASE("reductions along a row") {
  const NamedValues outputs =
      run(R"(
    attn.graph @rows(%x: [2, N] f32, %k: i32) -> (sum, max, kth, lse) {
      %sum = attn.sum %x : [2, N] f32
      %max = attn.max %x : [2, N] f32
      %kth = attn.kth_largest %x, %k : [2, N] f32
      %lse = attn.logsumexp %x keepdim : [2, N] f32
      attn.return %sum, %max, %kth, %lse : [2, 1] f32, [2, 1] f32, [2, 1] f32, [2, 1] f32
    })",
          {{{"N", 3}}, {{"x", {0x1p30, 1, -0x1p30, 5, kNan, 5}}, {"k", {2}}}});
  CHECK(std::ranges::equal(outputs.at("sum"), Values{1, kNan}, same));
  CHECK(outputs.at("max") == Values{0x1p30, 5});
  CHECK(outputs.at("kth") == Values{1, 5});
  CHECK(outputs.at("lse").at(0) == 0x1p30);
}

TEST_CASE("a rank below 1 counts as 1, and a short row has no k-th score") {
  auto kth = [](const Values& x, double k) {
    return run(R"(
      attn.graph @kth(%x: [1, N] f32, %k: i32) {
        %kth = attn.kth_largest %x, %k : [1, N] f32
        attn.return %kth : [1, 1] f32
      })",
               {{{"N", x.size()}}, {{"x", x}, {"k", {k}}}})
        .at("out")
        .at(0);
  };
  CHECK(kth({1, 3, 2}, -4) == 3);
  CHECK(kth({1, 3, 2}, 3) == 1);
  CHECK(kth({1, 3, 2}, 4) == -kInf);
  CHECK(kth({}, 1) == -kInf);
}

TEST_CASE("slices and joins move columns") {
  const NamedValues outputs = run(R"(
    attn.graph @columns(%x: [2, 5] i64) -> (joined, woven) {
      %odd = attn.slice %x from 1 count 2 step 2 : [2, 5] i64
      %front = attn.slice %x from 0 count 2 : [2, 5] i64
      %joined = attn.concat %odd, %x : [2, 2] i64, [2, 5] i64
      %woven = attn.concat %odd, %front interleaved : [2, 2] i64, [2, 2] i64
      attn.return %joined, %woven : [2, 7] i64, [2, 4] i64
    })",
                                  {{}, {{"x", {0, 1, 2, 3, 4, 5, 6, 7, 8, 9}}}});
  CHECK(outputs.at("joined") == Values{1, 3, 0, 1, 2, 3, 4, 6, 8, 5, 6, 7, 8, 9});
  CHECK(outputs.at("woven") == Values{1, 0, 3, 1, 6, 5, 8, 6});
}

TEST_CASE("a look-up clamps its indices, and gives zero from an empty table") {
  const Program program = Program::parse(R"(
    attn.graph @table(%x: [2, N] f16) {
      %wide = attn.cast %x : [2, N] f16 to f32
      %out = attn.map -> [3, 4] f32 {
        %row = attn.index 0
        %column = attn.index 1
        %moved = arith.subi %column, %row : i32
        %given = attn.lookup %x[%row, %moved] : [2, N] f16
        %computed = attn.lookup %wide[%row, %moved] : [2, N] f32
        %sum = arith.addf %given, %computed : f32
        attn.yield %sum : f32
      }
      attn.return %out : [3, 4] f32
    })",
                                         "table.mlir");
  CHECK(run(program, {{{"N", 2}}, {{"x", {1, 2, 3, 4}}}, true}).at("out") ==
        Values{2, 4, 4, 4, 6, 6, 8, 8, 6, 6, 6, 8});
  CHECK(run(program, {{{"N", 0}}, {{"x", {}}}}).at("out") == Values(12, 0));
}
