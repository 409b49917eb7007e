#include "tools/attnc/measure/Call.h"

#include "tools/attnc/commands/Compilation.h"
#include "tools/attnc/measure/Execution.h"
#include "tools/attnc/report/Messages.h"

#include <algorithm>

namespace attnc::cli {
namespace {

Call forwardCall(const Problem& problem) {
  Call call{problem.source(), problem.source().request(), problem.makeInputs(), problem.scalars()};
  std::ranges::move(problem.makeOutputs(), std::back_inserter(call.tensors));
  return call;
}

/// Runs the forward pass for its outputs, and draws their gradients.
Call backwardCall(const Problem& problem, const RunOptions& run, const BackwardOptions& options,
                  const Target& target) {
  const GraphSource& forward = problem.source();
  Call call{.request = forward.request(), .scalars = problem.scalars()};
  call.request.gradients = gradientNames(options);
  call.request.deterministic = options.deterministic;
  call.source = {
      textOf({forward.text, call.request.gradients, options.deterministic}, forward.name),
      "<backward>", forward.kind};
  std::vector<HostTensor> known = problem.makeInputs();
  std::vector<HostTensor> outputs =
      launch(Compilation(forward, {}).compile(target), problem, known);
  std::ranges::move(outputs, std::back_inserter(known));

  std::mt19937_64 random(run.seed.value_or(0) + 1);
  const Program backward = Program::parse(call.source.text, call.source.name);
  for (const Signature::Tensor& tensor : backward.signature().tensors) {
    if (const auto found = std::ranges::find(known, tensor.name, &HostTensor::name);
        found != known.end()) {
      call.tensors.push_back(std::move(*found));
      continue;
    }
    const auto sizes = compactTensor(tensor, problem.symbols(), nullptr).view.sizes;
    call.tensors.push_back(HostTensor::unwritten(
        tensor.name, tensor.type, Shape(sizes.begin(), sizes.begin() + tensor.shape.size())));
    if (!tensor.isOutput) call.tensors.back().fillNormal(random);
  }
  return call;
}

} // namespace

void refuseWithoutGpu(std::string_view command) {
  try {
    deviceCount();
  } catch (const Error& error) {
    throw Error(error.kind(),
                fmt::format("{} needs a GPU: {}. Without one, `attnc explain --gpu NAME` "
                            "predicts the time",
                            command, error.what()));
  }
}

void checkBackward(const BackwardOptions& backward) {
  if (backward.deterministic && !backward.isWanted())
    refuse("--deterministic is for gradients, and a forward pass always is; add --backward, or "
           "drop it");
}

Call callOf(const Problem& problem, const RunOptions& run, const BackwardOptions& backward,
            const Target& target) {
  return backward.isWanted() ? backwardCall(problem, run, backward, target) : forwardCall(problem);
}

Binding upload(Call& call, const Signature& signature, std::vector<DeviceBuffer>& buffers) {
  std::vector<TensorArgument> arguments;
  for (HostTensor& tensor : call.tensors) {
    const bool isOutput = signature.tensors[arguments.size()].isOutput;
    const DeviceBuffer& buffer = buffers.emplace_back(0, isOutput ? 0 : tensor.bytes.size());
    buffer.upload(tensor.bytes.data());
    arguments.emplace_back(tensor.argument()).view.data = buffer.data();
  }
  return {signature, arguments, call.scalars};
}

} // namespace attnc::cli
