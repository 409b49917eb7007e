// Continuous batching over a paged cache, with no Python: the attention of one Llama-3-8B layer.
// Requests arrive, are prefilled, decode together and finish. The decoding step is captured once
// in a CUDA graph, while the requests are short, and replayed at every length. With no GPU, a small
// version runs on the interpreter.
#include "cuda_driver.h"

#include <attnc/attnc.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <vector>

namespace {

constexpr std::int64_t kHeads = 32, kKvHeads = 8, kHeadSize = 128, kPageSize = 16;
constexpr double kTolerance = 1e-2;

struct Limits {
  int slots;  ///< requests in a step
  int length; ///< of a request
  int steps;  ///< of each run
  int checkEvery;
};
constexpr Limits kOnGpu{.slots = 64, .length = 4096, .steps = 1000, .checkEvery = 10};
constexpr Limits kOnInterpreter{.slots = 3, .length = 48, .steps = 24, .checkEvery = 1};

using Bf16 = std::uint16_t;

/// The GPU's memory, or the host's. It starts as NaN, which must never reach a result.
class Memory {
public:
  explicit Memory(bool onGpu) : onGpu(onGpu) {}

  template <typename T> T* allocate(std::size_t count) {
    const std::size_t bytes = count * sizeof(T);
    if (!onGpu) return reinterpret_cast<T*>(host_.emplace_back(bytes, 0xFF).data());
    void* data = gpu_allocate(bytes);
    gpu_fill(data, 0xFF, bytes);
    return static_cast<T*>(data);
  }

  template <typename T> void write(T* target, const std::vector<T>& source) const {
    if (onGpu) return gpu_upload(target, source.data(), source.size() * sizeof(T));
    std::ranges::copy(source, target);
  }

  template <typename T> std::vector<T> read(const T* source, std::size_t count) const {
    if (!onGpu) return {source, source + count};
    std::vector<T> copy(count);
    gpu_download(copy.data(), source, count * sizeof(T));
    return copy;
  }

  [[nodiscard]] attnc_device device() const {
    return {onGpu ? ATTNC_DEVICE_CUDA : ATTNC_DEVICE_CPU, 0};
  }

  const bool onGpu;

private:
  std::deque<std::vector<std::uint8_t>> host_;
};

/// A token as a fused projection leaves it: its query heads, then its keys', then its values'.
constexpr std::int64_t kKeysAt = kHeads * kHeadSize, kValuesAt = kKeysAt + kKvHeads * kHeadSize;
constexpr std::int64_t kTokenSize = kValuesAt + kKvHeads * kHeadSize;

/// Stands in for the rest of the model: each request is a stretch of these random tokens.
std::vector<Bf16> randomTokens(std::int64_t count) {
  std::vector<Bf16> tokens(count * kTokenSize);
  std::minstd_rand random;
  for (Bf16& value : tokens)
    value = std::bit_cast<std::uint32_t>(static_cast<float>(random()) * 0x1p-29F - 2) >> 16;
  return tokens;
}

struct Request {
  std::int64_t firstToken = 0;
  int length = 0; ///< in the cache
  int finalLength = 0;
  std::vector<std::int32_t> pages; ///< none in a free slot
};

class Engine {
public:
  Engine(const Limits& limits, bool onGpu, const std::vector<Bf16>& tokens)
      : requests(limits.slots), memory_(onGpu), width_(limits.length / kPageSize),
        poolPages_(limits.slots * width_ + 1), freePages_(poolPages_ - 1), hostTokens_(tokens),
        prefill_(compile(1, limits.length, limits.length)),
        decode_(compile(limits.slots, 1, limits.length)),
        stream_(onGpu ? gpu_create_stream() : nullptr) {
    std::iota(freePages_.begin(), freePages_.end(), kIdlePage + 1);
    std::ranges::shuffle(freePages_, std::minstd_rand());
    keys_ = memory_.allocate<Bf16>(poolPages_ * kPageSize * kKvHeads * kHeadSize);
    values_ = memory_.allocate<Bf16>(poolPages_ * kPageSize * kKvHeads * kHeadSize);
    prompts_ = memory_.allocate<Bf16>(tokens.size());
    newest_ = memory_.allocate<Bf16>(limits.slots * kTokenSize);
    out_ = memory_.allocate<Bf16>(std::max(limits.slots, limits.length) * kHeads * kHeadSize);
    lengths_ = memory_.allocate<std::int32_t>(limits.slots);
    table_ = memory_.allocate<std::int32_t>(limits.slots * width_);
    memory_.write(prompts_, tokens);
  }

  /// Prefills the first `request.length` tokens, into a slot that was free.
  void admit(std::size_t slot, const Request& request) {
    Request& admitted = requests[slot] = request;
    reserve(admitted, admitted.length);
    memory_.write(lengths_, {0});
    memory_.write(table_, admitted.pages);
    attend(prefill_, prompts_ + admitted.firstToken * kTokenSize, 1, admitted.length);
  }

  void release(std::size_t slot) {
    freePages_.insert(freePages_.end(), requests[slot].pages.begin(), requests[slot].pages.end());
    requests[slot] = {};
  }

  /// Appends each request's next token and attends to it. Returns the milliseconds that took.
  double step() {
    std::vector<Bf16> newest(requests.size() * kTokenSize);
    std::vector<std::int32_t> lengths, table(requests.size() * width_, kIdlePage);
    for (std::int64_t slot = 0; Request& request : requests) {
      if (!request.pages.empty()) reserve(request, request.length + 1);
      std::copy_n(&hostTokens_[(request.firstToken + request.length) * kTokenSize], kTokenSize,
                  &newest[slot * kTokenSize]);
      std::ranges::copy(request.pages, &table[slot++ * width_]);
      lengths.push_back(request.length);
    }
    memory_.write(newest_, newest);
    memory_.write(lengths_, lengths);
    memory_.write(table_, table);

    const auto decode = [&] { attend(decode_, newest_, std::ssize(requests), 1); };
    if (!memory_.onGpu) {
      const auto began = std::chrono::steady_clock::now();
      decode();
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count() * 1e3;
    }
    if (graph_ == nullptr) {
      decode(); // sizes the workspace, since a capture can't allocate
      gpu_begin_capture(stream_);
      decode();
      graph_ = gpu_end_capture(stream_);
    }
    return gpu_time_graph(graph_, stream_);
  }

  /// Of the latest step.
  [[nodiscard]] std::vector<Bf16> output(std::size_t slot, std::int64_t head) const {
    return memory_.read(out_ + (slot * kHeads + head) * kHeadSize, kHeadSize);
  }

  std::vector<Request> requests; ///< by slot

private:
  static constexpr std::int32_t kIdlePage = 0; ///< free slots append here

  [[nodiscard]] attnc::Kernel compile(int batch, int queries, int keys) const {
    attnc::AttentionOptions options;
    options.head_size = kHeadSize;
    options.group_size = kHeads / kKvHeads;
    options.causal = ATTNC_CAUSAL_BOTTOM_RIGHT;
    options.key_layout = ATTNC_KEYS_PAGED;
    options.page_size = kPageSize;
    options.append = 1;
    options.batch_hint = batch;
    options.heads_hint = kHeads;
    options.query_length_hint = attnc_query_length_class(queries);
    options.key_length_hint = attnc_length_class(keys);
    attnc::CompileOptions target;
    target.device = memory_.device();
    return attnc::Kernel(attnc::Graph(options), target);
  }

  void reserve(Request& request, int length) {
    for (; std::ssize(request.pages) * kPageSize < length; freePages_.pop_back())
      request.pages.push_back(freePages_.back());
  }

  /// `tokens` has `count` new tokens for each of `batch` requests.
  void attend(const attnc::Kernel& kernel, Bf16* tokens, std::int64_t batch, std::int64_t count) {
    // attnc's order is [batch, heads, tokens, size]. In memory, the tokens come before the heads.
    std::deque<std::array<std::int64_t, 4>> sizes;
    const auto heads = [&](Bf16* data, std::array<std::int64_t, 4> shape, std::int64_t pitch) {
      attnc_tensor tensor{data, memory_.device(), 4, attnc::kBFloat16};
      tensor.shape = sizes.emplace_back(shape).data();
      tensor.strides =
          sizes.emplace_back(std::array<std::int64_t, 4>{shape[2] * pitch, kHeadSize, pitch, 1})
              .data();
      return tensor;
    };
    const std::array tableShape{batch, width_};
    const std::array tensors{
        heads(tokens, {batch, kHeads, count, kHeadSize}, kTokenSize),
        heads(keys_, {poolPages_, kKvHeads, kPageSize, kHeadSize}, kKvHeads * kHeadSize),
        heads(values_, {poolPages_, kKvHeads, kPageSize, kHeadSize}, kKvHeads * kHeadSize),
        heads(tokens + kKeysAt, {batch, kKvHeads, count, kHeadSize}, kTokenSize),
        heads(tokens + kValuesAt, {batch, kKvHeads, count, kHeadSize}, kTokenSize),
        attnc_tensor{lengths_, memory_.device(), 1, attnc::kInt32, tableShape.data()},
        attnc_tensor{table_, memory_.device(), 2, attnc::kInt32, tableShape.data()},
        heads(out_, {batch, kHeads, count, kHeadSize}, kHeads * kHeadSize)};
    const attnc::Operands operands(tensors);
    if (const std::size_t needed = kernel.workspaceSize(operands); needed > workspaceSize_) {
      workspaceSize_ = std::bit_ceil(needed); // the old one stays, for the graph
      workspace_ = memory_.allocate<std::byte>(workspaceSize_);
    }
    kernel.launch(operands, workspace_, workspaceSize_, stream_);
  }

  Memory memory_;
  std::int64_t width_; ///< of the page table
  std::int64_t poolPages_;
  std::vector<std::int32_t> freePages_;
  const std::vector<Bf16>& hostTokens_;
  attnc::Kernel prefill_, decode_;
  void* stream_;
  void* graph_ = nullptr;
  void* workspace_ = nullptr;
  std::size_t workspaceSize_ = 0;
  Bf16 *keys_, *values_, *prompts_, *newest_, *out_;
  std::int32_t *lengths_, *table_;
};

double widened(Bf16 bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

/// The relative error of one head's output for the newest token, by plain loops that know no pages.
double errorOf(const std::vector<Bf16>& out, const Bf16* tokens, int newest, std::int64_t head) {
  const Bf16* query = tokens + newest * kTokenSize + head * kHeadSize;
  std::array<double, kHeadSize> mixed{};
  double total = 0;
  for (int position = 0; position <= newest; ++position) {
    const Bf16* row = tokens + position * kTokenSize + head / (kHeads / kKvHeads) * kHeadSize;
    double score = 0;
    for (int c = 0; c < kHeadSize; ++c) score += widened(query[c]) * widened(row[kKeysAt + c]);
    const double weight = std::exp(score / std::sqrt(kHeadSize));
    total += weight;
    for (int c = 0; c < kHeadSize; ++c) mixed[c] += weight * widened(row[kValuesAt + c]);
  }
  double miss = 0, size = 0;
  for (int c = 0; c < kHeadSize; ++c) {
    miss = std::hypot(miss, widened(out[c]) - mixed[c] / total);
    size = std::hypot(size, mixed[c] / total);
  }
  return std::isnan(miss) ? INFINITY : miss / size;
}

class Traffic {
public:
  Traffic(const Limits& limits, bool onGpu)
      : limits_(limits), tokens_(randomTokens(std::int64_t{2} * limits.length)),
        engine_(limits, onGpu, tokens_) {}

  /// Requests come and go, with prompts that get longer.
  void runMixed() {
    int finished = 0;
    for (int step = 0; step < limits_.steps; ++step) {
      const int longest = kPageSize + (limits_.length - kPageSize) * step / limits_.steps;
      for (int slot = 0; slot < limits_.slots; ++slot) {
        if (!engine_.requests[slot].pages.empty() || (step != 0 && below(4) != 0)) continue;
        const int prompt = 1 + below(longest - 1);
        admit(slot, prompt, std::min(prompt + 1 + below(limits_.steps / 4), limits_.length));
      }
      stepAndCheck();
      for (int slot = 0; slot < limits_.slots; ++slot) {
        Request& request = engine_.requests[slot];
        if (request.pages.empty() || ++request.length < request.finalLength) continue;
        engine_.release(slot);
        ++finished;
      }
    }
    std::printf("mixed, %d requests finished: ", finished);
    report();
  }

  /// Every slot decodes the last token of a full request, again and again.
  void runSteady() {
    for (int slot = 0; slot < limits_.slots; ++slot) {
      engine_.release(slot);
      admit(slot, limits_.length - 1, limits_.length);
    }
    for (int step = 0; step < limits_.steps; ++step) stepAndCheck();
    std::printf("steady, %d requests of %d tokens: ", limits_.slots, limits_.length);
    report();
  }

  double worstError = 0;
  int checkedRows = 0;

private:
  int below(int limit) { return static_cast<int>(random_() % limit); }

  void admit(int slot, int prompt, int finalLength) {
    engine_.admit(slot, {below(limits_.length), prompt, finalLength});
  }

  void stepAndCheck() {
    times_.push_back(engine_.step());
    if (times_.size() % limits_.checkEvery != 0) return;
    for (int sample = 0; sample < 2; ++sample) {
      const int slot = below(limits_.slots), head = below(kHeads);
      const Request& request = engine_.requests[slot];
      if (request.pages.empty()) continue;
      const Bf16* tokens = &tokens_[request.firstToken * kTokenSize];
      worstError =
          std::max(worstError, errorOf(engine_.output(slot, head), tokens, request.length, head));
      ++checkedRows;
    }
  }

  void report() {
    std::ranges::sort(times_);
    const auto percentile = [&](int p) { return times_[(times_.size() * p + 99) / 100 - 1]; };
    std::printf("%zu steps, P50 %.3f ms, P99 %.3f ms\n", times_.size(), percentile(50),
                percentile(99));
    times_.clear();
  }

  Limits limits_;
  std::vector<Bf16> tokens_;
  Engine engine_;
  std::mt19937 random_;
  std::vector<double> times_;
};

} // namespace

int main() {
  const bool onGpu = gpu_open() != 0;
  attnc_set_log_callback([](const char* text, void*) { std::fprintf(stderr, "note: %s\n", text); },
                         nullptr);
  try {
    Traffic traffic(onGpu ? kOnGpu : kOnInterpreter, onGpu);
    traffic.runMixed();
    traffic.runSteady();
    const bool isRight = traffic.worstError <= kTolerance;
    std::printf("attnc %s on the %s: the worst of %d rows is off by %.1e: %s\n", attnc_version(),
                onGpu ? "GPU" : "interpreter", traffic.checkedRows, traffic.worstError,
                isRight ? "right" : "WRONG");
    return isRight ? 0 : 1;
  } catch (const attnc::Exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
