// Bundles, events and ranges through the public headers. samples/format1.bundle was made by attnc
// 0.1.0 from samples/format1.jsonl, and is never made again: every release must pass these with it.
#include "tests/runtime/MockDriver.h"
#include "tests/runtime/Processes.h"
#include "tests/runtime/Support.h"

#include <attnc/attnc.hpp>

#include <algorithm>

using namespace attnc;
using namespace attnc::test;

// Catch's own assertions don't reach the parent process.
#define EXPECT(condition)                                                                          \
  if (!(condition)) throw std::logic_error("line " + std::to_string(__LINE__) + ": " #condition)

namespace {

constexpr const char* kSample = ATTNC_SAMPLES "/format1.bundle";

/// A machine with no NVRTC and no writable folder, and the sample's first request.
struct Deployment : PrivateCache {
  Deployment() {
    options.head_size = 64;
    options.causal = ATTNC_CAUSAL_TOP_LEFT;
    options.return_lse = 1;
  }

  static void inChild(const std::function<void()>& body) {
    CHECK(runChild([&] { return body(), true; }) == 0);
  }

  [[nodiscard]] Kernel kernel() const { return Kernel(Graph(options), target); }

  void expectRefusal(attnc_status status, std::initializer_list<const char*> words) const {
    attnc_kernel* made = nullptr;
    EXPECT(attnc_compile(Graph(options).get(), &target, &made) == status);
    for (const char* some : words)
      if (std::strstr(attnc_last_error(), some) == nullptr)
        throw std::logic_error(attnc_last_error());
  }

  /// With every symbol at 3.
  static std::vector<mock::Launch> launch(const Kernel& kernel) {
    std::vector<std::array<std::int64_t, 8>> shapes(kernel.parameters().size());
    std::vector<attnc_tensor> tensors;
    for (const attnc_parameter& parameter : kernel.parameters()) {
      if (parameter.role == ATTNC_ROLE_SCALAR) continue;
      auto& shape = shapes[tensors.size()];
      for (int d = 0; d < parameter.ndim; ++d)
        shape[d] = parameter.shape[d].factor * (parameter.shape[d].symbol != nullptr ? 3 : 1);
      tensors.push_back({fakeAddress(tensors.size()),
                         {ATTNC_DEVICE_CUDA, mock::kH100},
                         parameter.ndim,
                         parameter.dtype,
                         shape.data()});
    }
    const Operands operands(tensors);
    mock::state().launches.clear();
    kernel.launch(operands, fakeAddress(40), kernel.workspaceSize(operands));
    return mock::state().launches;
  }

  ScopedVariable nvrtc{"ATTNC_NVRTC", (folder / "missing").c_str()};
  ScopedVariable cache{"ATTNC_CACHE_DIR", "/dev/null/cache"};
  AttentionOptions options;
  CompileOptions target;
};

} // namespace

TEST_CASE_METHOD(Deployment, "every kernel of the first format's sample launches") {
  inChild([&] {
    loadBundle(kSample);
    EXPECT(mock::state().initializations == 0);
    neverCompile();
    const mock::Launch forward = launch(kernel()).at(0);
    EXPECT(forward.kernel == "attnc_bf16D64CausalLse_kernel" && forward.blocks > 0);
    EXPECT(launch(Kernel(Graph(Graph(options), {"q", "k", "v"}))).size() > 1);

    AttentionOptions paged;
    paged.head_size = 64;
    paged.group_size = 4;
    paged.causal = ATTNC_CAUSAL_BOTTOM_RIGHT;
    paged.key_layout = ATTNC_KEYS_PAGED;
    paged.page_size = 16;
    paged.query_length_hint = 1;
    EXPECT(!launch(Kernel(Graph(paged))).empty());

    MergeOptions merge;
    merge.value_size = 64;
    EXPECT(!launch(Kernel(Graph(merge))).empty());
    EXPECT(counter(ATTNC_EVENT_BUNDLE_HIT).count == 4 && counter(ATTNC_EVENT_COMPILE).count == 0);
  });
}

TEST_CASE_METHOD(Deployment, "a bundled kernel serves its whole class, at the caller's scale") {
  inChild([&] {
    const ScopedVariable bundle("ATTNC_BUNDLE", kSample);
    options.batch_hint = 3;
    options.query_length_hint = options.key_length_hint = 2048;
    options.has_scale = 1;
    options.scale = 0.75;
    EXPECT(kernel().parameters().back().default_value == 0.75);
    EXPECT(kernel().parameters().size() == 6 && counter(ATTNC_EVENT_BUNDLE_LOAD).count == 1);
  });
}

TEST_CASE_METHOD(Deployment, "a miss names the kernel and how to add it") {
  inChild([&] {
    loadBundle(kSample);
    options.query_length_hint = 100;
    expectRefusal(ATTNC_UNAVAILABLE, {"'bf16_d64_causal_lse 1024x8192' for h100",
                                      "NVRTC is not there", "supports CUDA 13.0"});
    const ScopedVariable never("ATTNC_NEVER_COMPILE", "1");
    expectRefusal(ATTNC_UNAVAILABLE,
                  {"compiling is turned off", "attnc bundle --from", R"("query_length_hint":100)"});
    options.query_length_hint = 0;
    target.line_info = 1;
    expectRefusal(ATTNC_UNAVAILABLE, {"--line-info"});
    target.line_info = 0;
    target.gpu = "a100";
    expectRefusal(ATTNC_UNAVAILABLE, {"for a100 (sm_90)"});
    const ScopedVariable wrong("ATTNC_NEVER_COMPILE", "maybe");
    expectRefusal(ATTNC_INVALID_ARGUMENT, {"ATTNC_NEVER_COMPILE is 'maybe'"});
    EXPECT(counter(ATTNC_EVENT_FAILURE).count == 5);
  });
}

TEST_CASE_METHOD(Deployment, "a bundled kernel never goes to another architecture") {
  inChild([&] {
    loadBundle(kSample);
    neverCompile();
    target.device = {ATTNC_DEVICE_CUDA, mock::kL4};
    expectRefusal(ATTNC_UNAVAILABLE, {"is for h100 (sm_90)", "--gpu l4"});
  });
}

TEST_CASE_METHOD(Deployment, "a driver that is too old is named with both versions") {
  inChild([&] {
    loadBundle(kSample);
    mock::state().version = 11080;
    expectRefusal(ATTNC_UNAVAILABLE, {"supports CUDA 11.8", "needs 12.0", "update"});
    mock::state().version = 12040;
    mock::state().loadResult = 200;
    expectRefusal(ATTNC_UNAVAILABLE, {"NVRTC 13.0", "supports CUDA 12.4", "with NVRTC 12"});
  });
}

TEST_CASE_METHOD(Deployment, "the callback hears what the counters count, until it is removed") {
  inChild([&] {
    std::vector<std::string> names;
    double seconds = 0;
    setCallback([&](const attnc_event& event) {
      names.emplace_back(event.name);
      seconds += event.seconds - counter(event.kind).seconds;
    });
    loadBundle(kSample);
    launch(kernel());
    setCallback({});
    launch(kernel());
    EXPECT(names == std::vector<std::string>({kSample, "bf16_d64_causal_lse 8192x8192"}));
    EXPECT(seconds == 0 && counter(ATTNC_EVENT_BUNDLE_HIT).seconds > 0);
    attnc_counter unknown{sizeof unknown};
    EXPECT(attnc_read_counter(99, &unknown) == ATTNC_INVALID_ARGUMENT);
    EXPECT(attnc_load_bundle(nullptr) == ATTNC_INVALID_ARGUMENT);
  });
}

TEST_CASE_METHOD(Deployment, "a profiler sees a range around each launch, even one that fails") {
  inChild([&] {
    const ScopedVariable profiler("NVTX_INJECTION64_PATH", ATTNC_MOCK);
    loadBundle(kSample);
    EXPECT(launch(kernel()).at(0).range == "attnc bf16_d64_causal_lse");
    mock::state().launchResult = 1;
    try {
      launch(kernel());
    } catch (const Exception&) {
      mock::state().launchResult = 0;
    }
    EXPECT(mock::state().launchResult == 0 && mock::state().ranges.empty());
  });
}
