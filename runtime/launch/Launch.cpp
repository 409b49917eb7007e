#include "runtime/launch/Launch.h"

#include "compiler/Refuse.h"
#include "runtime/launch/Views.h"

#include <llvm/Support/MathExtras.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace attnc {
namespace {

constexpr std::size_t kMaxParameters = 256;
constexpr int kCopyBlocksPerProcessor = 8;
constexpr int kFirstPdlCapability = 90; ///< programmatic dependent launch

/// A plan's numbers at one launch.
class Numbers {
public:
  /// The sizes of temporaries don't depend on `processors`.
  Numbers(const PlanNumbers& places, const Arguments& arguments, int processors) : places_(places) {
    places.calculator.run(arguments, processors, results_);
  }

  [[nodiscard]] TensorView shapeOf(std::size_t temporary) const {
    TensorView view;
    const std::vector<int>& sizes = places_.temporaries[temporary];
    std::transform(sizes.begin(), sizes.end(), view.sizes.begin(),
                   [&](int place) { return static_cast<std::int64_t>(results_[place]); });
    return view;
  }
  [[nodiscard]] double parameter(std::size_t step, std::size_t index) const {
    return results_[places_.steps[step][index]];
  }
  [[nodiscard]] double grid(std::size_t step) const { return results_[places_.steps[step].back()]; }

private:
  const PlanNumbers& places_;
  Calculator::Results results_;
};

std::int32_t int32(double value, std::string_view name) {
  if (!(value >= INT32_MIN && value <= INT32_MAX))
    refuse("the tensors are too large for one launch: '{}' would be {}, which needs more than 32 "
           "bits; split the batch",
           name, value);
  return static_cast<std::int32_t>(value);
}

/// Where the temporaries and the staged copies lie in the workspace.
class WorkspaceLayout {
public:
  WorkspaceLayout(const Plan& plan, const Arguments& arguments, const Numbers& numbers)
      : bytes_(plan.workspaceBytes) {
    for (std::size_t index = 0; index < plan.temporaries.size(); ++index)
      reserve(plan.signature.tensors.size() + index, plan.temporaries[index],
              numbers.shapeOf(index));
    for (const Staging& staging : plan.stagings) {
      const Signature::Tensor& tensor = plan.signature.tensors[staging.tensor];
      const TensorView& view = arguments.tensors[staging.tensor];
      if (!needsStaging(tensor, view)) continue;
      staged_ |= std::uint64_t{1} << staging.tensor;
      reserve(staging.tensor, tensor, view);
    }
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] bool isStaged(int tensor) const { return (staged_ >> tensor & 1) != 0; }
  [[nodiscard]] std::size_t offsetOf(int tensor) const { return offsets_[tensor]; }

private:
  void reserve(std::size_t index, TensorKind tensor, const TensorView& view) {
    offsets_[index] = llvm::alignTo(bytes_, kWorkspaceAlignment);
    bytes_ = offsets_[index] + alignedCopyBytes(tensor, view);
  }

  std::size_t bytes_;
  std::uint64_t staged_ = 0; ///< a bit for each tensor
  static_assert(kMaxArguments <= 64);
  std::array<std::size_t, kMaxArguments + Temporary::kMost> offsets_;
};

/// One launch of a plan.
struct Launch {
  const Plan& plan;
  const DeviceKernels& loaded;
  const Arguments& arguments;
  const Numbers& numbers;
  const WorkspaceLayout& layout;
  std::byte* workspace;
  cuda::Stream stream;

  void run() const {
    copyStaged(/*back=*/false);
    bool hasWaited = false;
    for (std::size_t index = 0; index < plan.steps.size(); ++index) runStep(index, hasWaited);
    copyStaged(/*back=*/true);
  }

  [[nodiscard]] const Temporary* temporaryAt(std::size_t tensor) const {
    const std::size_t given = plan.signature.tensors.size();
    return tensor < given ? nullptr : &plan.temporaries[tensor - given];
  }

  [[nodiscard]] TensorKind kindOf(int tensor) const {
    const Temporary* temporary = temporaryAt(tensor);
    return temporary != nullptr ? TensorKind(*temporary) : plan.signature.tensors[tensor];
  }

  /// The view that the steps use.
  [[nodiscard]] TensorView viewOf(int tensor) const {
    if (const Temporary* temporary = temporaryAt(tensor))
      return alignedCopyOf(*temporary, numbers.shapeOf(temporary - plan.temporaries.data()),
                           workspace + layout.offsetOf(tensor));
    const TensorView& given = arguments.tensors[tensor];
    if (!layout.isStaged(tensor)) return given;
    return alignedCopyOf(plan.signature.tensors[tensor], given,
                         workspace + layout.offsetOf(tensor));
  }

  /// An address in device memory, to stand for those of empty tensors.
  [[nodiscard]] void* spareAddress() const {
    for (std::size_t index = arguments.tensors.size(); index-- > 0;)
      if (elementCount(plan.signature.tensors[index], arguments.tensors[index]) != 0)
        return arguments.tensors[index].data;
    return workspace;
  }

  void pack(std::size_t step, std::size_t index, ParameterBytes& bytes) const {
    const Parameter& parameter = plan.steps[step].parameters[index];
    const auto put = [&](auto value) { std::memcpy(&bytes, &value, sizeof value); };
    switch (parameter.kind) {
    case Parameter::Kind::Int32: return put(int32(numbers.parameter(step, index), parameter.name));
    case Parameter::Kind::Float32: return put(static_cast<float>(numbers.parameter(step, index)));
    case Parameter::Kind::View:
      return packView(kindOf(parameter.tensor), viewOf(parameter.tensor), bytes);
    case Parameter::Kind::TensorMap:
    case Parameter::Kind::PackedMap:
      return packTensorMap(kindOf(parameter.tensor), viewOf(parameter.tensor), parameter,
                           spareAddress(), bytes);
    case Parameter::Kind::Workspace: return put(workspace + parameter.offset);
    }
  }

  /// `hasWaited` says whether what an overlapping step relies on holds, and is kept up to date.
  void runStep(std::size_t which, bool& hasWaited) const {
    const Step& step = plan.steps[which];
    const std::int32_t blocks =
        step.listsWork && arguments.isPlanned ? 0 : int32(numbers.grid(which), "grid");
    const bool mayStartEarly = !step.overlaps || hasWaited;
    hasWaited = blocks > 0 || (step.overlaps && hasWaited);
    if (blocks <= 0) return;
    std::array<ParameterBytes, kMaxParameters> values;
    std::array<void*, kMaxParameters> addresses;
    for (std::size_t index = 0; index < step.parameters.size(); ++index) {
      pack(which, index, values[index]);
      addresses[index] = &values[index];
    }
    const bool hasPdl = loaded.capability >= kFirstPdlCapability;
    queue(loaded.steps[which], blocks, step.threads, step.sharedBytes,
          step.isDependentLaunch && mayStartEarly && hasPdl, addresses.data());
  }

  void copyStaged(bool back) const {
    for (std::size_t index = 0; index < plan.stagings.size(); ++index) {
      const int which = plan.stagings[index].tensor;
      const Signature::Tensor& tensor = plan.signature.tensors[which];
      if (!layout.isStaged(which) || (tensor.isOutput != back && !tensor.isUpdated)) continue;
      ParameterBytes given;
      ParameterBytes copy;
      packView(tensor, arguments.tensors[which], given);
      packView(tensor, viewOf(which), copy);
      std::array<void*, 2> addresses{&given, &copy};
      if (back) std::swap(addresses[0], addresses[1]);
      const std::int64_t elements = elementCount(tensor, arguments.tensors[which]);
      const auto blocks = std::min<std::uint64_t>(llvm::divideCeil(elements, Staging::kThreads),
                                                  kCopyBlocksPerProcessor * loaded.processors);
      queue(loaded.stagings[index], blocks, Staging::kThreads, 0, false, addresses.data());
    }
  }

  void queue(cuda::Function function, unsigned blocks, unsigned threads, unsigned sharedBytes,
             bool usesPdl, void** parameters) const {
    cuda::LaunchAttribute attribute{cuda::kDependentLaunch, {1}};
    cuda::LaunchConfig config{{blocks, 1, 1}, {threads, 1, 1}, sharedBytes, stream, nullptr, 0};
    if (usesPdl) {
      config.attributes = &attribute;
      config.attributeCount = 1;
    }
    cuda::check(cuda::driver().launchKernelEx(&config, function, parameters, nullptr),
                "launch the kernel on this stream");
  }
};

} // namespace

PlanNumbers::PlanNumbers(const Plan& plan) {
  for (const Temporary& temporary : plan.temporaries) {
    temporaries.emplace_back();
    for (const Expression& size : temporary.sizes)
      temporaries.back().push_back(calculator.add(size));
  }
  for (const Step& step : plan.steps) {
    if (step.parameters.size() > kMaxParameters)
      throw Error(Error::Kind::InvalidGraph,
                  fmt::format("kernel {} takes {} parameters; the limit is {}", step.kernel,
                              step.parameters.size(), kMaxParameters));
    std::vector<int>& places = steps.emplace_back();
    for (const Parameter& parameter : step.parameters) {
      const bool isNumber =
          parameter.kind == Parameter::Kind::Int32 || parameter.kind == Parameter::Kind::Float32;
      places.push_back(isNumber ? calculator.add(parameter.value) : -1);
    }
    places.push_back(calculator.add(step.grid));
  }
}

std::size_t workspaceBytesOf(const Plan& plan, const PlanNumbers& places,
                             const Arguments& arguments) {
  return WorkspaceLayout(plan, arguments, Numbers(places, arguments, 0)).bytes();
}

void launchPlan(const Plan& plan, const PlanNumbers& places, const DeviceKernels& loaded,
                const Arguments& arguments, void* workspace, std::size_t workspaceBytes,
                cuda::Stream stream) {
  const Numbers numbers(places, arguments, loaded.processors);
  const WorkspaceLayout layout(plan, arguments, numbers);
  if (layout.bytes() != 0) {
    if (workspace == nullptr || workspaceBytes < layout.bytes())
      refuse("the workspace has {} bytes, but these tensors need {}; query its size for them",
             workspace == nullptr ? 0 : workspaceBytes, layout.bytes());
    if (reinterpret_cast<std::uintptr_t>(workspace) % kWorkspaceAlignment != 0)
      refuse("the workspace's address must be a multiple of {}", kWorkspaceAlignment);
  }
  Launch{plan, loaded, arguments, numbers, layout, static_cast<std::byte*>(workspace), stream}
      .run();
}

} // namespace attnc
