// libattnc.so through its public headers alone.
#include "tests/runtime/MockDriver.h"
#include "tests/runtime/Support.h"

#include <attnc/attnc.hpp>

#include <thread>

using namespace attnc;
using namespace attnc::test;

namespace {

constexpr attnc_device kCpu{ATTNC_DEVICE_CPU, 0};

template <typename Body> attnc_status statusOf(const Body& body) {
  try {
    body();
    return ATTNC_OK;
  } catch (const Exception& exception) {
    return exception.status();
  }
}

/// Two queries and three keys of size 8. Q and K are zero, and row j of V is all 2j.
struct Attention : PrivateCache {
  Attention() {
    options.dtype = kFloat16;
    options.head_size = 8;
    target.device = kCpu;
    std::fill_n(&v[8], 8, 0x4000);
    std::fill_n(&v[16], 8, 0x4400);
  }

  [[nodiscard]] Kernel kernel() const { return Kernel(Graph(options), target); }
  void launch() const { kernel().launch(Operands(tensors)); }

  AttentionOptions options;
  CompileOptions target;
  std::array<std::int64_t, 4> queries{1, 1, 2, 8};
  std::array<std::int64_t, 4> keys{1, 1, 3, 8};
  std::array<std::uint16_t, 24> zeros{}, v{}, out{};
  std::vector<attnc_tensor> tensors{{zeros.data(), kCpu, 4, kFloat16, queries.data()},
                                    {zeros.data(), kCpu, 4, kFloat16, keys.data()},
                                    {v.data(), kCpu, 4, kFloat16, keys.data()},
                                    {out.data(), kCpu, 4, kFloat16, queries.data()}};
};

constexpr std::uint16_t kOne = 0x3c00;
constexpr std::uint16_t kTwo = 0x4000;

} // namespace

TEST_CASE_METHOD(Attention, "each causal alignment averages its own keys, with no driver") {
  const auto [causal, first, second] =
      GENERATE(table<int, int, int>({{ATTNC_CAUSAL_NONE, kTwo, kTwo},
                                     {ATTNC_CAUSAL_TOP_LEFT, 0, kOne},
                                     {ATTNC_CAUSAL_BOTTOM_RIGHT, kOne, kTwo}}));
  const int initializations = mock::state().initializations;
  options.causal = causal;
  launch();
  CHECK(out[0] == first);
  CHECK(out[15] == second);
  CHECK(mock::state().initializations == initializations);
}

TEST_CASE_METHOD(Attention, "strides may be negative, and byte_offset moves the first element") {
  options.causal = ATTNC_CAUSAL_TOP_LEFT;
  const std::array<std::int64_t, 4> backward{0, 0, -8, 1};
  tensors[2].strides = backward.data();
  tensors[2].byte_offset = 32;
  launch();
  CHECK(out[0] == v[16]);
}

TEST_CASE_METHOD(Attention,
                 "a call on a parsed graph outlives its kernel, and takes new addresses") {
  const Call call(Kernel(Graph(Graph(options).text()), target), Operands(tensors));
  std::array<std::uint16_t, 16> other{};
  const std::array<void*, 4> data{zeros.data(), zeros.data(), v.data(), other.data()};
  CHECK(call.workspaceSize() == 0);
  call.launch(data.data());
  CHECK(other[0] == kTwo);
  CHECK(out[0] == 0);
  const std::array<void*, 4> aliased{zeros.data(), zeros.data(), v.data(), v.data()};
  CHECK_REFUSED(call.launch(aliased.data()), "'out' overlaps the address range of 'v'");
}

TEST_CASE_METHOD(Attention, "a CUDA kernel launches on the tensors' device and the given stream") {
  mock::State& driver = mock::reset();
  target.device = {ATTNC_DEVICE_CUDA, mock::kH100};
  target.gpu = GENERATE(as<const char*>(), nullptr, "l4");
  const Kernel compiled = kernel();
  CHECK_REFUSED(compiled.launch(Operands(tensors)), "'q' is on the CPU");
  for (std::size_t n = 0; n < tensors.size(); ++n) {
    tensors[n].device = {ATTNC_DEVICE_CUDA, mock::kSecondH100};
    tensors[n].data = fakeAddress(n);
  }
  const auto launches = [&] {
    driver.launches.clear();
    const Operands operands(tensors);
    compiled.launch(operands, fakeAddress(8), compiled.workspaceSize(operands), fakeAddress(9));
    return driver.launches.size();
  };
  REQUIRE(launches() == 1);
  CHECK(driver.launches[0].device == mock::kSecondH100);
  CHECK(driver.launches[0].stream == fakeAddress(9));
  tensors[1].byte_offset = 2;
  CHECK(launches() == 2);
  tensors[2].device.id = mock::kH100;
  CHECK_REFUSED(launches(), "put all on one device");
}

TEST_CASE_METHOD(Attention, "bad tensors are refused, and the output is left alone") {
  SECTION("dtype") {
    tensors[0].dtype.bits = 64;
    CHECK_REFUSED(launch(), "'q' has the unsupported dtype {code 2, bits 64, lanes 1}");
  }
  SECTION("rank") {
    tensors[1].ndim = GENERATE(-1, 8);
    CHECK_REFUSED(launch(), "dimensions; the limit is 7");
  }
  SECTION("shape") {
    tensors[2].shape = nullptr;
    CHECK_REFUSED(launch(), "the shape of tensor 'v' is null");
  }
  SECTION("device") {
    tensors[3].device.type = ATTNC_DEVICE_CUDA;
    CHECK_REFUSED(launch(), "'out' is on CUDA device 0");
  }
  SECTION("count") {
    tensors.pop_back();
    CHECK_REFUSED(launch(), "q, k, v, out");
  }
  SECTION("scale") {
    CHECK_REFUSED(kernel().launch(Operands(tensors, std::array{-1.0})), "positive");
  }
  SECTION("stream") {
    CHECK_REFUSED(kernel().launch(Operands(tensors), nullptr, 0, fakeAddress(0)), "no stream");
  }
  CHECK(out[0] == 0);
}

TEST_CASE_METHOD(Attention, "bad options are refused") {
  SECTION("causal") {
    options.causal = 3;
    CHECK_REFUSED(kernel(), "causal is 3");
  }
  SECTION("a scale that would be ignored") {
    options.scale = 2;
    CHECK_REFUSED(kernel(), "set has_scale");
  }
  SECTION("struct_size") {
    options.struct_size = GENERATE(0, 8, 1 << 20);
    CHECK_REFUSED(kernel(), "struct_size");
  }
  SECTION("GPU") {
    target.gpu = "v100";
    CHECK_REFUSED(kernel(), "too old");
  }
  SECTION("device") {
    target.device.type = 7;
    CHECK_REFUSED(kernel(), "device of type 7");
  }
  CHECK(statusOf([&] { return kernel(); }) == ATTNC_INVALID_ARGUMENT);
}

TEST_CASE("a later version's options are taken as long as they set no new field") {
  struct {
    attnc_attention_options known;
    std::int64_t added;
  } later{{.struct_size = sizeof later, .head_size = 64}, 0};
  CHECK_CONTAINS(Graph(later.known).text(), "[B, H, M, 64] bf16");
  later.added = 1;
  CHECK_REFUSED(Graph(later.known), "update the library");
}

TEST_CASE("a malformed graph is refused at its line") {
  CHECK(statusOf([] { return Graph("\nattn.graph @", "mine.mlir"); }) == ATTNC_INVALID_GRAPH);
  CHECK_CONTAINS(attnc_last_error(), "mine.mlir:2:");
}

TEST_CASE_METHOD(Attention, "null pointers get a status, and leave no handle") {
  const Graph graph(options);
  const Kernel compiled = kernel();
  const Operands operands(tensors);
  const Call bound(compiled, operands);
  auto* newGraph = static_cast<attnc_graph*>(fakeAddress(0));
  auto* newKernel = static_cast<attnc_kernel*>(fakeAddress(0));
  auto* newCall = static_cast<attnc_call*>(fakeAddress(0));
  for (const attnc_status status :
       {attnc_graph_create_attention(nullptr, &newGraph),
        attnc_graph_create_attention(&options, nullptr),
        attnc_graph_parse(nullptr, 1, nullptr, &newGraph),
        attnc_compile(nullptr, &target, &newKernel), attnc_compile(graph.get(), &target, nullptr),
        attnc_workspace_size(compiled.get(), &operands, nullptr),
        attnc_launch(nullptr, &operands, nullptr, 0, nullptr),
        attnc_launch(compiled.get(), nullptr, nullptr, 0, nullptr),
        attnc_call_create(nullptr, &operands, &newCall),
        attnc_call_workspace_size(bound.get(), nullptr, nullptr),
        attnc_call_launch(bound.get(), nullptr, nullptr, 0, nullptr),
        attnc_add_nvrtc_folder(nullptr)})
    CHECK(status == ATTNC_INVALID_ARGUMENT);
  CHECK((newGraph == nullptr && newKernel == nullptr && newCall == nullptr));
  attnc_graph_destroy(nullptr);
  attnc_kernel_destroy(nullptr);
  attnc_call_destroy(nullptr);
}

TEST_CASE("each thread has its own last error") {
  attnc_add_nvrtc_folder(nullptr);
  std::thread([] { attnc_launch(nullptr, nullptr, nullptr, 0, nullptr); }).join();
  CHECK(std::string(attnc_last_error()) == "'folder' is null");
}

TEST_CASE_METHOD(Attention, "a window is a pair of scalars, and -1 lifts a limit at a launch too") {
  options.setWindow(0, 0);
  const Kernel compiled = kernel();
  const auto [left, right, first, second] = GENERATE(table<double, double, int, int>(
      {{0, 0, 0, kTwo}, {1, 0, 0, kOne}, {-1, 1, kOne, kTwo}, {1, -1, kTwo, kTwo}}));
  compiled.launch(Operands(tensors, std::array{1.0, left, right}));
  CHECK(out[0] == first);
  CHECK(out[15] == second);
}

TEST_CASE_METHOD(Attention, "each variant reaches the kernel") {
  const std::array<std::int64_t, 1> heads{1};
  std::array<float, 1> entry{};
  const attnc_tensor table{entry.data(), kCpu, 1, kFloat32, heads.data()};
  std::uint16_t wanted = 0;
  SECTION("a mask formula") {
    options.mask_formula = "j == i + N - 1";
    wanted = v[16];
  }
  SECTION("a score formula") {
    options.score_formula = "s if j < 2 else -inf";
    wanted = kOne;
  }
  SECTION("chunks, bottom-right") {
    options.chunk_size = 1;
    options.align_bottom_right = 1;
    wanted = kTwo;
  }
  SECTION("ALiBi") {
    options.alibi = 1;
    entry[0] = -100; // the farthest key wins
    tensors.insert(tensors.begin() + 3, table);
    wanted = v[16];
  }
  SECTION("sinks") {
    options.sinks = 1;
    tensors.insert(tensors.begin() + 3, table);
    wanted = 0x3e00; // (0 + 2 + 4) / 4
  }
  launch();
  CHECK(out[0] == wanted);
}

TEST_CASE_METHOD(Attention, "options of the first size have no variants") {
  options.softcap = 30;
  options.rotary = ATTNC_ROTARY_INTERLEAVED;
  options.rotary_size = 4;
  CHECK_CONTAINS(Graph(options).text(), "%softcap: f32 {default = 30.0");
  CHECK_CONTAINS(Graph(options).text(), "count 2 step 2");
  options.struct_size = offsetof(attnc_attention_options, align_bottom_right);
  launch();
  CHECK(out[0] == kTwo);
}

TEST_CASE_METHOD(Attention, "wrong variants are refused") {
  options.mask_formula = "j <= q_idx";
  CHECK_REFUSED(kernel(), "did you mean 'i'?");
  options.rotary = 3;
  CHECK_REFUSED(kernel(), "ATTNC_ROTARY_*");
  options.window_left = 8;
  CHECK_REFUSED(kernel(), "set has_window to 1");
}

TEST_CASE_METHOD(Attention, "a backward graph gives each value its share of the gradient") {
  keys[2] = 2;
  launch();
  std::array<std::uint16_t, 16> upstream{}, gradient{};
  upstream.fill(kTwo);
  tensors.push_back({upstream.data(), kCpu, 4, kFloat16, queries.data()});
  tensors.push_back({gradient.data(), kCpu, 4, kFloat16, keys.data()});
  const Graph forward(options);
  Kernel(Graph(forward, {"v"}), target).launch(Operands(tensors));
  CHECK(gradient == upstream); // two queries give each of two keys half

  for (const std::vector<const char*>& names :
       {std::vector{"w"}, std::vector{"scale"}, std::vector{"v", "v"}})
    CHECK(statusOf([&] { return Graph(forward, names); }) == ATTNC_INVALID_GRAPH);
  CHECK(statusOf([&] { return Graph(forward, {nullptr}); }) == ATTNC_INVALID_ARGUMENT);
}
