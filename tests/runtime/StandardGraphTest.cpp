#include "compiler/frontend/standard/StandardGraph.h"

#include "compiler/Compiler.h"
#include "runtime/launch/Binding.h"
#include "tests/runtime/Support.h"

#include <cmath>

using namespace attnc;

namespace {

Signature signatureOf(const StandardGraph& graph) {
  return Program::parse(buildGraph(graph), "standard").signature();
}

} // namespace

TEST_CASE("the standard graph declares the shapes that were asked for") {
  const Signature signature =
      signatureOf({.type = DType::F16,
                   .headSize = 192,
                   .valueSize = 128,
                   .groupSize = 4,
                   .valueGroupSize = 6,
                   .causal = GENERATE(Causal::None, Causal::TopLeft, Causal::BottomRight),
                   .returnsLse = true});
  REQUIRE(signature.tensors.size() == 5);
  CHECK(declarationOf(signature, 0) == "[B, 12*H, M, 192] f16");
  CHECK(declarationOf(signature, 1) == "[B, 3*H, N, 192] f16");
  CHECK(declarationOf(signature, 2) == "[B, 2*H, N, 128] f16");
  CHECK(declarationOf(signature, 3) == "[B, 12*H, M, 128] f16");
  CHECK(declarationOf(signature, 4) == "[B, 12*H, M] f32");
}

TEST_CASE("hints count query heads, and may be left out") {
  const Signature signature = signatureOf({.groupSize = 4, .headsHint = 32, .keyLengthHint = 77});
  CHECK(!signature.symbols.at(0).hint);
  CHECK(signature.symbols.at(1).hint == 8);
  CHECK(signature.symbols.at(3).hint == 77);
}

TEST_CASE("the scale is a default, promised positive only if it is") {
  CHECK(signatureOf({.headSize = 64}).scalars.at(0).defaultValue == 0.125);
  const double scale = GENERATE(1.0, 1e-5, 1e20, 0.0, -0.2, 1e-60);
  const Signature::Scalar scalar = signatureOf({.scale = scale}).scalars.at(0);
  CHECK(static_cast<float>(*scalar.defaultValue) == static_cast<float>(scale));
  CHECK(scalar.positive == (static_cast<float>(scale) > 0));
}

TEST_CASE("impossible options are refused") {
  CHECK_REFUSED(buildGraph({.headSize = 513}), "head size is 513; it must be from 1 to 512");
  CHECK_REFUSED(buildGraph({.valueSize = 0}), "value size is 0");
  CHECK_REFUSED(buildGraph({.groupSize = -1}), "group size is -1");
  CHECK_REFUSED(buildGraph({.type = DType::I32}), "f16");
  CHECK_REFUSED(buildGraph({.scale = NAN}), "must be finite");
  CHECK_REFUSED(buildGraph({.queryLengthHint = kMaxSize + 1}), "query length");
}

TEST_CASE("there are three length classes, and all lengths from 2,048 up share one") {
  CHECK(lengthClass(0) == 64);
  CHECK(lengthClass(64) == 64);
  CHECK(lengthClass(65) == 1024);
  CHECK(lengthClass(2047) == 1024);
  CHECK(lengthClass(2048) == 8192);
  CHECK(lengthClass(kMaxSize) == 8192);
}

TEST_CASE("variants add their tables and scalars in a fixed order") {
  const Signature signature = signatureOf({.groupSize = 4,
                                           .returnsLse = true,
                                           .windowLeft = 100,
                                           .windowRight = 0,
                                           .rotary = GENERATE(Rotary::Half, Rotary::Interleaved),
                                           .rotarySize = 32,
                                           .softCap = 50,
                                           .alibi = true,
                                           .sinks = true});
  std::string names;
  for (const Signature::Tensor& tensor : signature.tensors) names += tensor.name + " ";
  for (const Signature::Scalar& scalar : signature.scalars) names += scalar.name + " ";
  CHECK(names == "q k v slopes sinks cos sin out lse scale window_left window_right softcap ");
  CHECK(declarationOf(signature, 3) == "[4*H] f32");
  CHECK(declarationOf(signature, 5) == "[P, 16] f32");
  CHECK(signature.scalars.at(1).defaultValue == 100);
  CHECK(signature.scalars.at(3).defaultValue == 50);
}

TEST_CASE("impossible variants are refused") {
  CHECK_REFUSED(buildGraph({.windowLeft = -(1LL << 40)}), "with -1 for no limit");
  CHECK_REFUSED(buildGraph({.chunkSize = 0}), "chunk size is 0");
  CHECK_REFUSED(buildGraph({.softCap = -1}), "soft cap is -1");
  CHECK_REFUSED(buildGraph({.headSize = 7, .rotary = Rotary::Half}), "must be even");
  CHECK_REFUSED(buildGraph({.rotary = Rotary::Half, .rotarySize = 130}), "head size of 128");
  CHECK_REFUSED(buildGraph({.rotarySize = 64}), "no rotary embedding");
  CHECK_REFUSED(buildGraph({.causal = Causal::TopLeft, .alignsBottomRight = true}), "agree");
}
