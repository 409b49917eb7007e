#include "runtime/launch/Launcher.h"

#include "runtime/cuda/Driver.h"
#include "tests/runtime/MockDriver.h"
#include "tests/runtime/SamplePlan.h"

#include <new>
#include <thread>

using namespace attnc;
using namespace attnc::test;

namespace {

thread_local int allocations = 0;

using Strides = std::array<std::int64_t, 4>;

struct View {
  void* data;
  Strides strides;
  std::array<std::int32_t, 4> sizes;
};

Compiled compiledFor(int capability, Plan plan = samplePlan()) {
  static int distinct = 0;
  return {{&findGpu("h100"), capability},
          std::make_shared<EmittedCode>(EmittedCode{"", std::move(plan)}),
          std::make_shared<Binary>(Binary{.cubin = std::to_string(++distinct)})};
}

struct Sample {
  Sample() { driver.parameterCounts = {{"main", 6}, {"copy", 2}}; }

  [[nodiscard]] std::size_t needed() const {
    return launcher.workspaceBytes(Binding(launcher.plan().signature, tensors).arguments());
  }
  void launch(const Launcher& which, int device, void* stream = nullptr) const {
    which.launch(device, Binding(which.plan().signature, tensors).arguments(), workspace,
                 workspaceBytes, stream);
  }
  void launch() const { launch(launcher, mock::kH100); }

  mock::State& driver = mock::reset();
  Launcher launcher{compiledFor(90)};
  std::vector<TensorArgument> tensors = sampleTensors(200, 2, 10);
  void* workspace = fakeAddress(9);
  std::size_t workspaceBytes = 1 << 30;
};

} // namespace

void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(std::max<std::size_t>(bytes, 1))) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }

TEST_CASE_METHOD(Sample, "a launch passes what the plan says") {
  CHECK(needed() == kSampleWorkspace);
  launch(launcher, mock::kH100, fakeAddress(7));
  REQUIRE(driver.launches.size() == 1);
  const mock::Launch& main = driver.launches[0];
  CHECK(main.blocks == 132);
  CHECK(main.threads == 384);
  CHECK(main.sharedBytes == 90 * 1024);
  CHECK(main.stream == fakeAddress(7));
  CHECK(main.early);
  CHECK(main.parameter<std::int32_t>(0) == 2000);
  CHECK(main.parameter<float>(1) == 0.5F);
  const auto map = main.parameter<mock::TensorMap>(2);
  CHECK(map.data == fakeAddress(0));
  CHECK(map.type == cuda::kMapBFloat16);
  CHECK(map.sizes == std::array<std::uint64_t, 5>{20, 10, 4, 200});
  CHECK(map.byteStrides == std::array<std::uint64_t, 4>{48, 480, 1920});
  CHECK(map.box == std::array<std::uint32_t, 5>{64, 128, 1, 1});
  const auto view = main.parameter<View>(3);
  CHECK(view.data == fakeAddress(1));
  CHECK(view.strides == Strides{480, 240, 24, 1});
  CHECK(view.sizes == std::array{200, 2, 10, 20});
  CHECK(main.parameter<void*>(5) == fakeAddress(9, 8));
}

TEST_CASE_METHOD(Sample, "a step overlaps only one that has waited for all before it") {
  const bool isSkipped = GENERATE(false, true);
  Plan plan = samplePlan();
  plan.steps.resize(3, plan.steps[0]);
  plan.steps[2].overlaps = true;
  if (isSkipped) plan.steps[1].grid = {{{Expression::Op::Constant, 0}}};
  launch(Launcher(compiledFor(90, plan)), mock::kH100);
  REQUIRE(driver.launches.size() == (isSkipped ? 2 : 3));
  CHECK(driver.launches.back().early == !isSkipped);
}

TEST_CASE_METHOD(Sample, "a view that isn't aligned is copied in before the steps") {
  TensorView& x = tensors[0].view;
  SECTION("address") { x.data = fakeAddress(0, 2); }
  SECTION("row stride") { x.strides[2] = 20; }
  SECTION("column stride") { x.strides[3] = 8; }
  SECTION("negative stride") { x.strides[0] *= -1; }
  CHECK(needed() == 256 + 2 * 200 * 4 * 10 * 24);
  launch();
  REQUIRE(driver.launches.size() == 2);
  const mock::Launch& copy = driver.launches[0];
  CHECK(copy.kernel == "copy");
  CHECK(copy.threads == Staging::kThreads);
  CHECK(!copy.early);
  CHECK(copy.parameter<View>(0).data == x.data);
  CHECK(std::ranges::equal(copy.parameter<View>(0).strides, std::span(x.strides).first(4)));
  CHECK(copy.parameter<View>(1).data == fakeAddress(9, 256));
  CHECK(copy.parameter<View>(1).strides == Strides{960, 240, 24, 1});
  CHECK(driver.launches[1].parameter<mock::TensorMap>(2).data == fakeAddress(9, 256));
}

TEST_CASE_METHOD(Sample, "an output that isn't aligned is copied out after the steps") {
  tensors[0].view.data = fakeAddress(0, 2);
  tensors[2].view.data = fakeAddress(2, 2);
  launch();
  REQUIRE(driver.launches.size() == 3);
  void* staged = fakeAddress(9, 256 + 2 * 200 * 4 * 10 * 24);
  CHECK(driver.launches[1].parameter<View>(4).data == staged);
  CHECK(driver.launches[2].parameter<View>(0).data == staged);
  CHECK(driver.launches[2].parameter<View>(1).data == fakeAddress(2, 2));
}

TEST_CASE_METHOD(Sample, "an updated input is copied in and back, and can't overlap itself") {
  Plan plan = samplePlan();
  plan.signature.tensors[0].isUpdated = true;
  const Launcher updating(compiledFor(90, plan));
  tensors[0].view.data = fakeAddress(0, 2);
  launch(updating, mock::kH100);
  REQUIRE(driver.launches.size() == 3);
  CHECK(driver.launches[0].parameter<View>(1).data == fakeAddress(9, 256));
  CHECK(driver.launches[2].parameter<View>(0).data == fakeAddress(9, 256));
  CHECK(driver.launches[2].parameter<View>(1).data == fakeAddress(0, 2));
  tensors[0].view.strides[0] = 0;
  CHECK_REFUSED(launch(updating, mock::kH100), "updated tensor 'x' overlaps itself");
}

TEST_CASE_METHOD(Sample, "broadcasts, and any stride on a dimension of size 1, need no copy") {
  tensors = sampleTensors(1, 2, 1);
  tensors[0].view.strides = {-3, 0, 7, 1};
  tensors[1].view.strides = {5, 24, 3, 1};
  launch();
  REQUIRE(driver.launches.size() == 1);
  CHECK(driver.launches[0].parameter<mock::TensorMap>(2).byteStrides[1] == 0);
  CHECK(driver.launches[0].parameter<View>(3).strides == Strides{0, 24, 0, 1});
}

TEST_CASE_METHOD(Sample, "an empty tensor's map has sizes of 1, and an empty grid is skipped") {
  tensors = sampleTensors(3, 2, 0);
  tensors[0].view.data = nullptr;
  tensors[0].view.strides = {3, 3, 3, 3};
  launch();
  REQUIRE(driver.launches.size() == 1);
  CHECK(driver.launches[0].parameter<mock::TensorMap>(2).sizes ==
        std::array<std::uint64_t, 5>{1, 1, 1, 1});
  tensors = sampleTensors(0, 2, 10);
  launch();
  CHECK(driver.launches.size() == 1);
}

TEST_CASE_METHOD(Sample, "a launch that can't be right queues nothing") {
  SECTION("small workspace") {
    workspaceBytes = kSampleWorkspace - 1;
    CHECK_REFUSED(launch(), "has 39 bytes, but these tensors need 40");
  }
  SECTION("no workspace") {
    workspace = nullptr;
    CHECK_REFUSED(launch(), "has 0 bytes");
  }
  SECTION("misaligned workspace") {
    workspace = fakeAddress(9, 128);
    CHECK_REFUSED(launch(), "multiple of 256");
  }
  SECTION("a parameter past 32 bits") {
    tensors = sampleTensors(1 << 16, 1, 1 << 15);
    CHECK_REFUSED(launch(), "'rows' would be 2147483648");
  }
  SECTION("no such device") { CHECK_REFUSED(launch(launcher, GENERATE(-1, 4, 99)), "no CUDA"); }
  SECTION("another architecture") { CHECK_REFUSED(launch(launcher, mock::kL4), "is sm_89"); }
  SECTION("too much shared memory") {
    Plan plan = samplePlan();
    plan.steps[0].sharedBytes = 160 * 1024;
    CHECK_REFUSED(launch(Launcher(compiledFor(89, plan)), mock::kL4), "NVIDIA L4 has 99 KiB");
  }
  SECTION("the driver refuses") {
    driver.launchResult = 700;
    CHECK_REFUSED(launch(), "mock failure (CUDA error 700)");
  }
  CHECK(driver.launches.empty());
  CHECK(mock::contextDepth() == 0);
}

TEST_CASE_METHOD(Sample, "each device runs its own module, whichever context is current") {
  const cuda::ContextScope other(primaryContext(mock::kT4));
  launch();
  launch(launcher, mock::kSecondH100);
  launch(Launcher(compiledFor(89)), mock::kL4);
  REQUIRE(driver.launches.size() == 3);
  CHECK(driver.launches[1].device == mock::kSecondH100);
  CHECK(driver.launches[1].blocks == 114);
  CHECK(!driver.launches[2].early);
  CHECK(mock::contextDepth() == 1);
}

TEST_CASE_METHOD(Sample, "a first launch works during capture, and restores the capture mode") {
  driver.capturing = true;
  launch();
  CHECK(driver.launches.size() == 1);
  CHECK(mock::captureMode() == 0);
}

TEST_CASE_METHOD(Sample, "fresh threads share one module and keep their own streams") {
  const int loads = driver.moduleLoads;
  {
    std::vector<std::jthread> threads;
    threads.reserve(8);
    for (int n = 0; n < 8; ++n)
      threads.emplace_back([&, n] {
        for (int repeat = 0; repeat < 50; ++repeat) launch(launcher, mock::kH100, fakeAddress(n));
      });
  }
  CHECK(driver.moduleLoads == loads + 1);
  for (int n = 0; n < 8; ++n)
    CHECK(std::ranges::count(driver.launches, fakeAddress(n), &mock::Launch::stream) == 50);
}

TEST_CASE_METHOD(Sample, "checking and launching allocate nothing") {
  tensors[0].view.data = fakeAddress(0, 2);
  driver.recording = false;
  launcher.load(mock::kH100);
  const int before = allocations;
  Binding(launcher.plan().signature, tensors).checkAddresses(workspace, workspaceBytes);
  launch();
  const int after = allocations;
  CHECK(before > 0);
  CHECK(after == before);
}

TEST_CASE_METHOD(Sample, "a planned launch leaves out the steps that list work") {
  const bool isPlanned = GENERATE(false, true);
  Plan plan = samplePlan();
  plan.steps.resize(2, plan.steps[0]);
  plan.steps[0].listsWork = true;
  const Launcher listing(compiledFor(90, plan));
  Binding binding(plan.signature, tensors);
  if (isPlanned) binding.setPlanned();
  listing.launch(mock::kH100, binding.arguments(), workspace, workspaceBytes, nullptr);
  CHECK(driver.launches.size() == (isPlanned ? 1 : 2));
}
