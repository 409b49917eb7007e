// A small plan that uses each kind of parameter.
#pragma once

#include "runtime/cache/Compile.h"
#include "runtime/launch/Binding.h"
#include "tests/runtime/Support.h"

#include <vector>

namespace attnc::test {

inline constexpr int kSampleWorkspace = 40;

/// x: [B, 2*H, N, 20] bf16 and y: [B, H, N, 20] bf16 give out: [B, 2*H, N, 20] bf16.
inline Signature sampleSignature() {
  const std::vector<Extent> wide{{1, 0}, {2, 1}, {1, 2}, {20}};
  const std::vector<Extent> narrow{{1, 0}, {1, 1}, {1, 2}, {20}};
  return {"sample",
          {{"B", 4}, {"H"}, {"N"}},
          {{"x", DType::BF16, wide}, {"y", DType::BF16, narrow}, {"out", DType::BF16, wide, true}},
          {{"scale", DType::F32, 0.5, true}, {"width", DType::I32, 7}}};
}

inline Plan samplePlan() {
  using Op = Expression::Op;
  using Kind = Parameter::Kind;
  const Step step{
      .kernel = "main",
      .grid = {{{Op::Symbol, 0}, {Op::Processors}, {Op::Min}}},
      .threads = 384,
      .sharedBytes = 90 * 1024,
      .isDependentLaunch = true,
      .parameters = {{Kind::Int32, "rows", {{{Op::Symbol, 0}, {Op::Symbol, 2}, {Op::Multiply}}}},
                     {Kind::Float32, "scale", {{{Op::Scalar, 0}}}},
                     {.kind = Kind::TensorMap, .name = "x", .tensor = 0, .boxRows = 128},
                     {.kind = Kind::View, .name = "y", .tensor = 1},
                     {.kind = Kind::View, .name = "out", .tensor = 2},
                     {.kind = Kind::Workspace, .name = "counter", .offset = 8}}};
  return {sampleSignature(), {step}, {{0, "copy"}, {2, "copy"}}, {}, kSampleWorkspace};
}

inline std::vector<TensorArgument> sampleTensors(std::int64_t batch, std::int64_t heads,
                                                 std::int64_t length) {
  const Signature signature = sampleSignature();
  const std::array symbols{batch, heads, length};
  std::vector<TensorArgument> tensors;
  for (const Signature::Tensor& tensor : signature.tensors) {
    TensorArgument& added =
        tensors.emplace_back(compactTensor(tensor, symbols, fakeAddress(tensors.size())));
    // Rows lie 24 elements apart, and so are aligned.
    for (int d = 0; d < 3; ++d) added.view.strides[d] = added.view.strides[d] / 20 * 24;
  }
  return tensors;
}

} // namespace attnc::test
