// Tuning through the public headers. The mock's device memory is the host's.
#include "tests/runtime/MockDriver.h"
#include "tests/runtime/Support.h"

#include <attnc/attnc.hpp>

#include <algorithm>

using namespace attnc;
using namespace attnc::test;

namespace {

/// A cache that a launch appends to, with every symbol at 3.
struct Appending : PrivateCache {
  Appending() {
    mock::reset();
    options.head_size = 16;
    options.key_layout = ATTNC_KEYS_CACHE;
    options.append = 1;
    options.group_size = 4; // too many rows to split, so that candidates differ in their blocks
    options.query_length_hint = 8192;
    tuner.candidates = 2;
    tuner.seconds_per_candidate = 0.01;
  }

  Operands operandsFor(const Kernel& kernel) {
    for (const attnc_parameter& parameter : kernel.parameters()) {
      if (parameter.role == ATTNC_ROLE_SCALAR) continue;
      auto& shape = shapes.at(tensors.size());
      for (int d = 0; d < parameter.ndim; ++d)
        shape[d] = parameter.shape[d].factor * (parameter.shape[d].symbol != nullptr ? 3 : 1);
      tensors.push_back({&memory.at(tensors.size() * kBytesEach),
                         {ATTNC_DEVICE_CUDA, mock::kH100},
                         parameter.ndim,
                         parameter.dtype,
                         shape.data()});
    }
    return Operands(tensors);
  }

  /// It tells schedules apart.
  static std::vector<unsigned> sharedBytesOf(const Kernel& kernel, const Operands& operands) {
    mock::state().launches.clear();
    kernel.launch(operands, fakeAddress(40), kernel.workspaceSize(operands));
    std::vector<unsigned> all;
    for (const mock::Launch& launch : mock::state().launches) all.push_back(launch.sharedBytes);
    return all;
  }

  static constexpr std::size_t kBytesEach = 4096;
  AttentionOptions options;
  TuneOptions tuner;
  std::array<std::array<std::int64_t, 8>, 8> shapes{};
  std::vector<char> memory = std::vector<char>(shapes.size() * kBytesEach, 1);
  std::vector<attnc_tensor> tensors;
};

} // namespace

TEST_CASE_METHOD(Appending, "a tuned schedule serves later kernels, and no tensor is touched") {
  const std::string earlier(mock::state().moduleLoads, ',');
  const ScopedVariable roles("MOCK_MODULES", (earlier + "1000,500").c_str());
  const Graph graph(options);
  const Kernel usual(graph);
  const Operands operands = operandsFor(usual);
  int reports = 0;
  tuner.user_data = &reports;
  tuner.progress = [](const char*, const char*, std::size_t done, std::size_t total, void* count) {
    CHECK(done <= total);
    return ++*static_cast<int*>(count), 0;
  };
  const Tuning tuning(usual, operands, tuner);
  const std::vector<attnc_candidate> candidates = tuning.candidates();
  REQUIRE(candidates.size() == 2);
  CHECK((candidates[0].is_winner == 0 && candidates[1].is_winner == 1));
  CHECK(candidates[1].seconds < candidates[0].seconds);
  CHECK(reports > 2);
  CHECK(std::ranges::count(memory, 1) == std::ssize(memory));
  CHECK(mock::contextDepth() == 0);

  CompileOptions fixed;
  fixed.schedule = candidates[1].schedule;
  CHECK(sharedBytesOf(Kernel(graph), operands) == sharedBytesOf(Kernel(graph, fixed), operands));
  CHECK(sharedBytesOf(Kernel(graph), operands) != sharedBytesOf(usual, operands));
  fixed.schedule = candidates[0].schedule;
  CHECK(sharedBytesOf(Kernel(graph, fixed), operands) == sharedBytesOf(usual, operands));
  CHECK_REFUSED(Tuning(Kernel(graph, fixed), operands), "a schedule of its own");

  tuner.candidates = -1;
  CHECK_REFUSED(Tuning(usual, operands, tuner), "from 1 to 1000");
  CompileOptions cpu;
  cpu.device.type = ATTNC_DEVICE_CPU;
  CHECK_REFUSED(Tuning(Kernel(graph, cpu), operands), "needs a GPU");
}

TEST_CASE_METHOD(Appending, "a merge has nothing to tune") {
  MergeOptions merge;
  merge.value_size = 8;
  const Kernel kernel{Graph(merge)};
  CHECK(Tuning(kernel, operandsFor(kernel)).candidates().empty());
  CHECK(!std::filesystem::exists(folder / "tuning.json"));
}
