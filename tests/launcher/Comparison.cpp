// Holds emitted launchers to the library's own launches. The working folder has launchers.so, and
// for each launcher in it, NAME.json from `--format plan`.
#include "runtime/Target.h"
#include "runtime/bundle/PlanJson.h"
#include "runtime/launch/Binding.h"
#include "runtime/launch/Launcher.h"
#include "runtime/launch/Views.h"
#include "tests/launcher/cudart/cuda_runtime_api.h"
#include "tests/runtime/MockDriver.h"
#include "tests/runtime/Support.h"

#include <dlfcn.h>
#include <fmt/ranges.h>

#include <fstream>
#include <random>
#include <sstream>
#include <thread>

using namespace attnc;
using namespace attnc::test;

namespace {

namespace fs = std::filesystem;

constexpr int kTrials = 400;
constexpr std::size_t kAmple = std::size_t{1} << 39;

struct Call {
  std::vector<TensorArgument> tensors;
  std::vector<double> scalars; ///< those left out at the end keep their defaults
  bool isCompact = true;
  void* workspace = fakeAddress(kMaxArguments);
  std::size_t workspaceBytes = kAmple;
  void* stream = nullptr;
};

/// A launcher's functions, and the header's struct as 8-byte words.
class Emitted {
public:
  explicit Emitted(std::string name) : name_(std::move(name)) {}

  using Words = std::vector<std::uint64_t>;

  [[nodiscard]] Words argumentsOf(const Call& call) const {
    Words words(1 + kViewWords * kMaxArguments + kMaxScalars);
    find<void(void*)>("_start")(words.data());
    std::uint64_t* next = &words[1];
    for (const TensorArgument& tensor : call.tensors) {
      next[0] = reinterpret_cast<std::uint64_t>(tensor.view.data);
      std::copy_n(tensor.view.sizes.begin(), tensor.rank, next + 1);
      if (!call.isCompact) next[9] = reinterpret_cast<std::uint64_t>(tensor.view.strides.data());
      next += kViewWords;
    }
    for (const double scalar : call.scalars) *next++ = std::bit_cast<std::uint64_t>(scalar);
    return words;
  }
  int workspaceSize(const void* arguments, std::size_t* size) const {
    return find<int(const void*, std::size_t*)>("_workspace_size")(arguments, size);
  }
  int launch(const void* arguments, const Call& call) const {
    return find<int(const void*, void*, std::size_t, void*)>("")(arguments, call.workspace,
                                                                 call.workspaceBytes, call.stream);
  }
  [[nodiscard]] int launch(const Call& call) const {
    return launch(argumentsOf(call).data(), call);
  }
  [[nodiscard]] std::string lastError() const { return find<const char*()>("_last_error")(); }

private:
  static constexpr int kViewWords = 10;

  template <typename Function> Function* find(const char* suffix) const {
    static void* const kLibrary = dlopen("./launchers.so", RTLD_NOW);
    void* address = kLibrary != nullptr ? dlsym(kLibrary, (name_ + suffix).c_str()) : nullptr;
    if (address == nullptr) throw std::runtime_error(dlerror());
    return reinterpret_cast<Function*>(address);
  }

  std::string name_;
};

std::vector<std::string> launcherNames() {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator("."))
    if (entry.path().extension() == ".json") names.push_back(entry.path().stem());
  std::ranges::sort(names);
  return names;
}

/// One graph, in the library and as a launcher. Names that end in _l4 were emitted for that GPU.
struct Pair {
  explicit Pair(const std::string& name)
      : device(name.ends_with("_l4") ? mock::kL4 : mock::kH100), emitted(name),
        library(compiledFrom(name)) {
    cudaSetDevice(device);
    for (const Step& step : plan.steps)
      driver.parameterCounts[step.kernel] = step.parameters.size();
    for (const Staging& staging : plan.stagings) driver.parameterCounts[staging.kernel] = 2;
  }

  [[nodiscard]] Compiled compiledFrom(const std::string& name) const {
    const std::string json = (std::ostringstream() << std::ifstream(name + ".json").rdbuf()).str();
    return {resolveTarget(device == mock::kL4 ? "l4" : "h100"),
            std::make_shared<EmittedCode>(EmittedCode{"", parsePlan(json)}),
            std::make_shared<Binary>(Binary{.cubin = "runs nothing: " + name})};
  }

  /// Of a parameter, as the kernel declares it.
  [[nodiscard]] std::size_t bytesOf(const std::string& kernel, std::size_t index) const {
    const auto viewBytes = [](std::size_t rank) { return 8 + 12 * rank; };
    const auto step = std::ranges::find(plan.steps, kernel, &Step::kernel);
    if (step == plan.steps.end()) return viewBytes(4);
    const Parameter& parameter = step->parameters[index];
    const auto past = parameter.tensor - std::ssize(plan.signature.tensors);
    switch (parameter.kind) {
    case Parameter::Kind::View:
      return viewBytes(past < 0 ? plan.signature.tensors[parameter.tensor].shape.size()
                                : plan.temporaries[past].sizes.size());
    case Parameter::Kind::TensorMap:
    case Parameter::Kind::PackedMap: return sizeof(mock::TensorMap);
    case Parameter::Kind::Workspace: return sizeof(void*);
    default: return 4;
    }
  }

  /// All that the driver was given since the last time, a line for each launch.
  [[nodiscard]] std::string takeLaunches() const {
    std::string text;
    for (const mock::Launch& launch : std::exchange(driver.launches, {})) {
      text += fmt::format("{} on {}, {} x {}, {} bytes, stream {}, early {}:", launch.kernel,
                          launch.device, launch.blocks, launch.threads, launch.sharedBytes,
                          launch.stream, launch.early);
      for (std::size_t index = 0; index < launch.parameters.size(); ++index) {
        const auto* bytes = reinterpret_cast<const unsigned char*>(&launch.parameters[index]);
        text += fmt::format(" {:02x}", fmt::join(bytes, bytes + bytesOf(launch.kernel, index), ""));
      }
      text += '\n';
    }
    return text;
  }

  [[nodiscard]] std::string byLibrary(const Call& call, int on) const {
    std::string text;
    try {
      const Binding binding(plan.signature, call.tensors, call.scalars);
      text = fmt::format("needs {}\n", library.workspaceBytes(binding.arguments()));
      binding.checkAddresses(call.workspace, call.workspaceBytes);
      library.launch(on, binding.arguments(), call.workspace, call.workspaceBytes, call.stream);
    } catch (const Error& error) {
      text += fmt::format("status 1: {}\n", error.what());
    }
    return text + takeLaunches();
  }

  [[nodiscard]] std::string byLauncher(const Call& call, int on) const {
    cudaSetDevice(on);
    std::string text;
    std::size_t size = 0;
    if (emitted.workspaceSize(emitted.argumentsOf(call).data(), &size) == 0)
      text = fmt::format("needs {}\n", size);
    if (const int status = emitted.launch(call))
      text += fmt::format("status {}: {}\n", status, emitted.lastError());
    return text + takeLaunches();
  }

  [[nodiscard]] Call callFor(std::span<const std::int64_t> symbols) const {
    Call call;
    for (const Signature::Tensor& tensor : plan.signature.tensors)
      call.tensors.push_back(compactTensor(tensor, symbols, fakeAddress(call.tensors.size())));
    for (std::size_t index = 0; index < plan.signature.scalars.size(); ++index)
      if (!plan.signature.scalars[index].defaultValue) call.scalars.resize(index + 1, 1);
    return call;
  }
  [[nodiscard]] Call plainCall() const {
    return callFor(std::vector<std::int64_t>(kMaxArguments, 4));
  }

  mock::State& driver = mock::reset();
  int device;
  Emitted emitted;
  Launcher library;
  const Plan& plan = library.plan();
};

/// Any sizes, and now and then something unusual or wrong.
Call drawCall(const Pair& pair, std::mt19937& random) {
  const auto any = [&]<typename T>(std::initializer_list<T> values) {
    return values.begin()[random() % values.size()];
  };
  std::vector<std::int64_t> symbols(pair.plan.signature.symbols.size());
  for (std::int64_t& symbol : symbols)
    symbol = random() % 16 == 0 ? any({0, 0, 100'000, 1 << 24}) : any({1, 2, 3, 16, 65, 300});
  Call call = pair.callFor(symbols);
  call.stream = fakeAddress(0, random() % 100);
  for (unsigned changes = random() % 3; changes > 0; --changes) {
    TensorArgument& tensor = call.tensors[random() % call.tensors.size()];
    auto& [data, sizes, strides] = tensor.view;
    const std::size_t axis = random() % std::max(tensor.rank, 1);
    const unsigned change = random() % 12;
    call.isCompact &= change > 4;
    switch (change) {
    case 0: strides[axis] *= -1; break;
    case 1: strides[axis] = 0; break;
    case 2: strides[0] += any({1, 16}); break;
    case 3: std::ranges::transform(strides, strides.begin(), [](auto x) { return 2 * x; }); break;
    case 4: sizes[axis] += any({1, -400}); break;
    case 5:
    case 6: data = static_cast<char*>(data) + any({1, byteSize(tensor.type), 8}); break;
    case 7: data = any({static_cast<void*>(nullptr), fakeAddress(0), call.workspace}); break;
    case 8: call.workspaceBytes = any({0, 1000}); break;
    case 9:
      call.workspace = any({static_cast<void*>(nullptr), fakeAddress(kMaxArguments, 16)});
      break;
    default:
      call.scalars.resize(pair.plan.signature.scalars.size());
      for (double& scalar : call.scalars) scalar = any({1.0, 3.0, 70.0, 1e5, 0.3, -1e-9});
    }
  }
  return call;
}

} // namespace

TEST_CASE("a launcher queues and refuses what the library does") {
  const std::string name = GENERATE(from_range(launcherNames()));
  const Pair pair(name);
  std::mt19937 random;
  std::string seen;
  int refused = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    CAPTURE(name, trial);
    const Call call = drawCall(pair, random);
    const int device = pair.device == mock::kH100 && trial % 2 ? mock::kSecondH100 : pair.device;
    const std::string expected = pair.byLibrary(call, device);
    REQUIRE(pair.byLauncher(call, device) == expected);
    seen += expected;
    refused += expected.find("status") != std::string::npos;
  }
  CAPTURE(name);
  const auto wasLaunched = [&](const std::string& kernel) {
    return seen.find(kernel + " on ") != std::string::npos;
  };
  for (const Step& step : pair.plan.steps) CHECK(wasLaunched(step.kernel));
  for (const Staging& staging : pair.plan.stagings) CHECK(wasLaunched(staging.kernel));
  CHECK(refused > kTrials / 10);
  CHECK(refused < kTrials * 3 / 4);
}

TEST_CASE("a launcher refuses what only its own interface can get wrong") {
  const std::string name = GENERATE(from_range(launcherNames()));
  const Pair pair(name);
  const Call call = pair.plainCall();
  Emitted::Words arguments = pair.emitted.argumentsOf(call);
  const auto refuses = [&](int status, const char* words) {
    CAPTURE(name);
    CHECK(status == 1);
    CHECK_CONTAINS(pair.emitted.lastError(), words);
    CHECK(pair.driver.launches.empty());
  };
  refuses(pair.emitted.launch(nullptr, call), "arguments are null");
  refuses(pair.emitted.workspaceSize(arguments.data(), nullptr), "size is null");
  cudaSetDevice(mock::kT4);
  refuses(pair.emitted.launch(call), "but device 3 is sm_75");
  arguments[2 + call.tensors[0].rank] = 1;
  refuses(pair.emitted.launch(arguments.data(), call), "must be 0, not 1");
  arguments[0] = 0;
  refuses(pair.emitted.launch(arguments.data(), call), "_defaults");
}

TEST_CASE("a scalar with no default must be set") {
  const Pair pair("awkward");
  Call call = pair.plainCall();
  call.scalars.clear();
  CHECK(pair.emitted.launch(call) == 1);
  CHECK_CONTAINS(pair.emitted.lastError(), "has no default");
}

TEST_CASE("a file that was built for another architecture launches nothing") {
  const ScopedVariable other("MOCK_OTHER_ARCHITECTURE", "1");
  const Pair pair("dense");
  CHECK(pair.emitted.launch(pair.plainCall()) == 1);
  CHECK_CONTAINS(pair.emitted.lastError(), "wasn't built for device 0");
  CHECK(pair.driver.launches.empty());
}

TEST_CASE("a launcher reports the driver's failures") {
  const Pair pair("dense");
  pair.driver.launchResult = 700;
  CHECK(pair.emitted.launch(pair.plainCall()) == 2);
  CHECK_CONTAINS(pair.emitted.lastError(), "mock failure (CUDA error 700)");
}

TEST_CASE("first launches work from fresh threads and during capture", "[.first]") {
  const Pair pair("dense");
  pair.driver.capturing = true;
  std::atomic<int> failures = 0;
  {
    std::vector<std::jthread> threads(8);
    for (int n = 0; n < 8; ++n)
      threads[n] = std::jthread([&, n] {
        Call call = pair.plainCall();
        call.stream = fakeAddress(n);
        for (int repeat = 0; repeat < 50; ++repeat) failures += pair.emitted.launch(call);
        failures += mock::captureMode();
      });
  }
  CHECK(failures == 0);
  for (int n = 0; n < 8; ++n)
    CHECK(std::ranges::count(pair.driver.launches, fakeAddress(n), &mock::Launch::stream) ==
          50 * std::ssize(pair.plan.steps));
}

TEST_CASE("a card with too little shared memory is refused", "[.small]") {
  const Pair pair("dense");
  CHECK(pair.emitted.launch(pair.plainCall()) == 1);
  CHECK_CONTAINS(pair.emitted.lastError(), "but device 0 has 48 KiB");
}
