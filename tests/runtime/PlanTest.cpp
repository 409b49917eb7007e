#include "runtime/cache/Archive.h"
#include "runtime/launch/Calculator.h"
#include "tests/runtime/SamplePlan.h"

using namespace attnc;
using Op = Expression::Op;

namespace {

double valueOf(std::vector<Expression::Term> terms) {
  const std::array<std::int64_t, 2> symbols{3, kMaxSize};
  const std::array scalars{0.25};
  Calculator calculator;
  const int place = calculator.add({std::move(terms)});
  Calculator::Results results;
  calculator.run({symbols, {}, scalars}, 132, results);
  return results[place];
}

double apply(Op op, double a, double b) {
  return valueOf({{Op::Constant, a}, {Op::Constant, b}, {op}});
}

} // namespace

TEST_CASE("expressions read symbols, scalars and the processor count") {
  CHECK(valueOf({{Op::Processors}, {Op::Symbol, 0}, {Op::Subtract}}) == 129);
  CHECK(valueOf({{Op::Symbol, 1}, {Op::Scalar, 0}, {Op::Multiply}}) == 1 << 27);
}

TEST_CASE("divisions round as named, and give zero for a zero divisor") {
  CHECK(apply(Op::FloorDivide, 7, 2) == 3);
  CHECK(apply(Op::FloorDivide, -7, 2) == -4);
  CHECK(apply(Op::CeilDivide, 7, 2) == 4);
  CHECK(apply(Op::CeilDivide, -7, 2) == -3);
  CHECK(apply(Op::CeilDivide, 0x1p50 + 1, 128) == 0x1p43 + 1);
  CHECK(apply(Op::FloorDivide, 7, 0) == 0);
  CHECK(apply(Op::CeilDivide, 7, 0) == 0);
}

TEST_CASE("sums, minima and maxima") {
  CHECK(apply(Op::Add, 2, 5) == 7);
  CHECK(apply(Op::Min, 2, 5) == 2);
  CHECK(apply(Op::Max, 2, 5) == 5);
}

TEST_CASE("expressions share their common parts") {
  Calculator calculator;
  const int sum = calculator.add({{{Op::Processors}, {Op::Constant, 2}, {Op::Add}}});
  const int twice = calculator.add(
      {{{Op::Processors}, {Op::Constant, 2}, {Op::Add}, {Op::Constant, 2}, {Op::Multiply}}});
  Calculator::Results results;
  calculator.run({}, 10, results);
  CHECK(results.size() == 4);
  CHECK(results[sum] == 12);
  CHECK(results[twice] == 24);
}

TEST_CASE("an expression may repeat an earlier term's result") {
  CHECK(valueOf({{Op::Symbol, 0}, {Op::Constant, 2}, {Op::Add}, {Op::Again, 1}, {Op::Multiply}}) ==
        25);
  CHECK(valueOf({{Op::Symbol, 0}, {Op::Constant, 2}, {Op::Add}, {Op::Again, 3}, {Op::Multiply}}) ==
        15);
  CHECK_REFUSED(valueOf({{Op::Constant}, {Op::Again, 2}, {Op::Add}}), "malformed");
  CHECK_REFUSED(valueOf({{Op::Constant}, {Op::Again, 0}, {Op::Add}}), "malformed");
}

TEST_CASE("a malformed expression is an error, not a stray read") {
  CHECK_REFUSED(valueOf({}), "malformed");
  CHECK_REFUSED(valueOf({{Op::Constant}, {Op::Add}}), "malformed");
  CHECK_REFUSED(valueOf({{Op::Symbol, 2}}), "malformed");
  CHECK_REFUSED(valueOf(std::vector<Expression::Term>(Expression::kMaxDepth + 1)), "malformed");
}

TEST_CASE("a plan comes back from its archive") {
  const std::string bytes = archive(EmittedCode{"source", test::samplePlan()});
  EmittedCode code;
  REQUIRE(restore(bytes, code));
  CHECK(archive(code) == bytes);
  CHECK(code.cuda == "source");
  CHECK(code.plan.workspaceBytes == test::kSampleWorkspace);
  CHECK(declarationOf(code.plan.signature, 2) == "[B, 2*H, N, 20] bf16");
  CHECK(code.plan.signature.symbols[0].hint == 4);
  CHECK(!code.plan.signature.symbols[1].hint);
  CHECK(code.plan.steps.at(0).isDependentLaunch);
  CHECK(code.plan.steps.at(0).parameters.at(2).boxRows == 128);
}

TEST_CASE("an archive that is cut or extended is not restored") {
  const std::string bytes = archive(EmittedCode{"source", test::samplePlan()});
  EmittedCode code;
  std::size_t restored = 0;
  for (std::size_t size = 0; size < bytes.size(); ++size)
    restored += restore(bytes.substr(0, size), code) ? 1 : 0;
  CHECK(restored == 0);
  CHECK(!restore(bytes + 'x', code));
}
