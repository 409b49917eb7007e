// Embeds attnc with no Python: causal attention with grouped heads, on the GPU if there is one and
// else on the interpreter, checked against plain loops.
#include "cuda_driver.h"

#include <attnc/attnc.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <random>
#include <vector>

namespace {

constexpr std::int64_t kHeads = 4;
constexpr std::int64_t kGroupSize = 2;
constexpr std::int64_t kLength = 200;
constexpr std::int64_t kHeadSize = 64;
constexpr double kTolerance = 1e-2;

/// bfloat16 [1, heads, kLength, kHeadSize], in host memory.
struct HostTensor {
  std::array<std::int64_t, 4> shape;
  std::vector<std::uint16_t> bits;

  HostTensor(std::int64_t heads, unsigned seed)
      : shape{1, heads, kLength, kHeadSize}, bits(heads * kLength * kHeadSize) {
    std::mt19937 random(seed);
    std::normal_distribution<float> normal;
    for (std::uint16_t& value : bits) value = std::bit_cast<std::uint32_t>(normal(random)) >> 16;
  }

  [[nodiscard]] std::size_t bytes() const { return bits.size() * sizeof(bits[0]); }

  [[nodiscard]] double at(std::int64_t head, std::int64_t row, std::int64_t column) const {
    const std::uint32_t value = bits[(head * kLength + row) * kHeadSize + column];
    return std::bit_cast<float>(value << 16);
  }
};

using Tensors = std::array<HostTensor, 4>; // q, k, v, out

void attend(Tensors& host, bool onGpu) {
  attnc::AttentionOptions options;
  options.dtype = attnc::kBFloat16;
  options.head_size = kHeadSize;
  options.group_size = kGroupSize;
  options.causal = ATTNC_CAUSAL_TOP_LEFT;
  options.query_length_hint = options.key_length_hint = attnc_length_class(kLength);

  attnc::CompileOptions target;
  target.device = {onGpu ? ATTNC_DEVICE_CUDA : ATTNC_DEVICE_CPU, 0};
  const attnc::Kernel kernel(attnc::Graph(options), target);

  std::vector<attnc_tensor> tensors;
  for (HostTensor& tensor : host) {
    void* data = onGpu ? gpu_allocate(tensor.bytes()) : tensor.bits.data();
    if (onGpu) gpu_upload(data, tensor.bits.data(), tensor.bytes());
    tensors.push_back({data, target.device, 4, attnc::kBFloat16, tensor.shape.data()});
  }
  const attnc::Operands operands(tensors);
  if (!onGpu) return kernel.launch(operands);

  const std::size_t workspaceSize = kernel.workspaceSize(operands);
  kernel.launch(operands, gpu_allocate(workspaceSize), workspaceSize, gpu_create_stream());
  gpu_synchronize();
  gpu_download(host.back().bits.data(), tensors.back().data, host.back().bytes());
}

/// The relative error of one row of the output.
double rowError(const Tensors& host, std::int64_t head, std::int64_t row) {
  const auto& [q, k, v, out] = host;
  std::array<double, kHeadSize> mixed{};
  double total = 0;
  for (std::int64_t key = 0; key <= row; ++key) {
    double score = 0;
    for (int c = 0; c < kHeadSize; ++c)
      score += q.at(head, row, c) * k.at(head / kGroupSize, key, c);
    const double weight = std::exp(score / std::sqrt(kHeadSize));
    total += weight;
    for (int c = 0; c < kHeadSize; ++c) mixed[c] += weight * v.at(head / kGroupSize, key, c);
  }
  double miss = 0;
  double size = 0;
  for (int c = 0; c < kHeadSize; ++c) {
    miss = std::hypot(miss, out.at(head, row, c) - mixed[c] / total);
    size = std::hypot(size, mixed[c] / total);
  }
  return std::isnan(miss) ? INFINITY : miss / size;
}

} // namespace

int main() {
  Tensors host{{{kHeads, 1}, {kHeads / kGroupSize, 2}, {kHeads / kGroupSize, 3}, {kHeads, 4}}};
  const bool onGpu = gpu_open() != 0;
  attnc_set_log_callback([](const char* text, void*) { std::fprintf(stderr, "note: %s\n", text); },
                         nullptr);
  try {
    attend(host, onGpu);
  } catch (const attnc::Exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
  double worst = 0;
  for (std::int64_t head = 0; head < kHeads; ++head)
    for (std::int64_t row = 0; row < kLength; ++row)
      worst = std::max(worst, rowError(host, head, row));
  std::printf("attnc %s on the %s: the worst row is off by %.1e: %s\n", attnc_version(),
              onGpu ? "GPU" : "interpreter", worst, worst <= kTolerance ? "right" : "WRONG");
  return worst <= kTolerance ? 0 : 1;
}
