// Causal attention through an emitted launcher, with no attnc at run time:
//
//   attnc emit --gpu h100 --causal --head-dim 64 --launcher --name attend -o attend.cu
//   nvcc -std=c++17 -arch=sm_90a -I. attend.cu standalone.cu -o standalone
#include "attend.h"

#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace {

constexpr int kHeads = 2, kTokens = 200, kSize = 64, kElements = kHeads * kTokens * kSize;

void require(bool holds, const char* message) {
  if (holds) return;
  std::fprintf(stderr, "error: %s\n", message);
  std::exit(EXIT_FAILURE);
}

void check(cudaError_t result) { require(result == cudaSuccess, cudaGetErrorString(result)); }

// A bfloat16 is the upper half of a float.
using Tensor = std::vector<uint16_t>;

float at(const Tensor& tensor, int row, int column) {
  const uint32_t bits = uint32_t{tensor[row * kSize + column]} << 16;
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Of either sign, and from 0.5 to 2 in size.
Tensor randomTensor() {
  Tensor tensor(kElements);
  for (uint16_t& bits : tensor) bits = 0x3F00 | (std::rand() & 0x80FF);
  return tensor;
}

attnc_view upload(const Tensor& tensor) {
  attnc_view view{nullptr, {1, kHeads, kTokens, kSize}, /*strides=*/nullptr};
  check(cudaMalloc(&view.data, 2 * kElements));
  check(cudaMemcpy(view.data, tensor.data(), 2 * kElements, cudaMemcpyDefault));
  return view;
}

// Counts the elements that are far from the unfused math.
int countWrong(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out, double scale) {
  int wrong = 0;
  for (int row = 0; row < kHeads * kTokens; ++row) {
    double total = 0, sums[kSize] = {};
    for (int key = row - row % kTokens; key <= row; ++key) {
      double score = 0;
      for (int c = 0; c < kSize; ++c) score += at(q, row, c) * at(k, key, c);
      const double weight = std::exp(scale * score);
      total += weight;
      for (int c = 0; c < kSize; ++c) sums[c] += weight * at(v, key, c);
    }
    for (int c = 0; c < kSize; ++c) wrong += !(std::fabs(at(out, row, c) - sums[c] / total) < 0.02);
  }
  return wrong;
}

} // namespace

int main() {
  const Tensor q = randomTensor(), k = randomTensor(), v = randomTensor();
  Tensor out(kElements);

  attend_arguments arguments = attend_defaults();
  arguments.q = upload(q);
  arguments.k = upload(k);
  arguments.v = upload(v);
  arguments.out = upload(out);

  size_t size = 0;
  void* workspace = nullptr;
  require(attend_workspace_size(&arguments, &size) == 0, attend_last_error());
  check(cudaMalloc(&workspace, size));
  require(attend(&arguments, workspace, size, /*stream=*/nullptr) == 0, attend_last_error());

  check(cudaMemcpy(out.data(), arguments.out.data, 2 * kElements, cudaMemcpyDefault));
  const int wrong = countWrong(q, k, v, out, arguments.scale);
  std::printf("%d of %d elements are right\n", kElements - wrong, kElements);
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
