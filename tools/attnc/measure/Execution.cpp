#include "tools/attnc/measure/Execution.h"

#include "runtime/launch/Launcher.h"
#include "tools/attnc/report/Messages.h"

#include <unistd.h>

#include <fstream>

namespace attnc::cli {
namespace {

/// The machine's memory, or the container's share of it.
double hostMemoryBytes() {
  double bytes =
      static_cast<double>(::sysconf(_SC_PHYS_PAGES)) * static_cast<double>(::sysconf(_SC_PAGESIZE));
  if (double limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit)
    bytes = std::min(bytes, limit);
  return bytes;
}

/// Two matmuls between each row of the first input and the longest of the other inputs.
double estimatedFlops(const Problem& problem) {
  const std::vector<Shape>& shapes = problem.shapes();
  if (shapes.empty() || shapes[0].size() < 2) return 0;
  double keys = 0;
  double elements = elementCount(shapes[0]);
  for (std::size_t index = 1; index < shapes.size(); ++index) {
    const Shape& shape = shapes[index];
    if (problem.signature().tensors[index].isOutput)
      elements += elementCount(shape);
    else if (shape.size() >= 2)
      keys = std::max(keys, static_cast<double>(shape[shape.size() - 2]));
  }
  if (const RequestSymbols requests(problem.signature()); requests.hasCache)
    keys = static_cast<double>(problem.symbols()[requests.keys] * requests.pageSize);
  // Below a head size of 64, the work on each score costs more than the matmuls.
  const double rows = elementCount({shapes[0].begin(), shapes[0].end() - 1});
  return 2 * keys * std::max(elements, 128 * rows);
}

std::vector<TensorArgument> argumentsOf(std::vector<HostTensor>& inputs,
                                        std::vector<HostTensor>& outputs) {
  std::vector<TensorArgument> arguments;
  for (auto* tensors : {&inputs, &outputs})
    for (HostTensor& tensor : *tensors) arguments.push_back(tensor.argument());
  return arguments;
}

} // namespace

void refuseIfTooLarge(const Problem& problem, const RunOptions& options, bool onGpu) {
  const std::string_view shrink =
      options.inputs ? "use smaller inputs" : "lower --seq, --heads or --batch";
  double bytes = 0;
  double referenceBytes = 0;
  for (std::size_t index = 0; index < problem.shapes().size(); ++index) {
    const Signature::Tensor& tensor = problem.signature().tensors[index];
    const double size = elementCount(problem.shapes()[index]) * byteSize(tensor.type);
    bytes += size;
    if (options.check && tensor.isOutput) referenceBytes += size;
    if (options.check && tensor.isUpdated) referenceBytes += 4 * size; // each run's start and end
  }
  const auto refuseBeyond = [&](double needed, double present, std::string_view owner) {
    constexpr double kUsableShare = 0.75;
    if (needed > kUsableShare * present)
      refuse("the tensors need {} of memory, and {} has {}; {}", formatBytes(needed), owner,
             formatBytes(present), shrink);
  };
  refuseBeyond(bytes + referenceBytes, hostMemoryBytes(), "this machine");
  if (onGpu) refuseBeyond(bytes, static_cast<double>(deviceInfo(0).memoryBytes), "the GPU");

  const double flops = estimatedFlops(problem);
  if ((!onGpu || options.check) && !options.noWorkLimit && flops > kMaxInterpretedFlops)
    refuse("this problem takes about {:.0f} GFLOP, over the interpreter's limit of {:.0f}; {}, {}, "
           "or add --no-work-limit and wait",
           flops / 1e9, kMaxInterpretedFlops / 1e9, shrink,
           onGpu ? "drop --check" : "run it on a GPU");
}

std::vector<HostTensor> interpret(const Program& program, const Problem& problem,
                                  std::vector<HostTensor>& inputs) {
  std::vector<HostTensor> outputs = problem.makeOutputs();
  const Binding binding(program.signature(), argumentsOf(inputs, outputs), problem.scalars());
  program.interpret(binding.arguments());
  clearUnownedRows(problem.signature(), inputs, outputs);
  return outputs;
}

std::vector<HostTensor> launch(Compiled compiled, const Problem& problem,
                               std::vector<HostTensor>& inputs) {
  constexpr int kDevice = 0;
  std::vector<HostTensor> outputs = problem.makeOutputs();
  std::vector<TensorArgument> arguments = argumentsOf(inputs, outputs);
  std::vector<DeviceBuffer> buffers;
  for (auto* tensors : {&inputs, &outputs}) {
    for (const HostTensor& tensor : *tensors) {
      const DeviceBuffer& buffer = buffers.emplace_back(kDevice, tensor.bytes.size());
      buffer.upload(tensor.bytes.data());
      arguments[buffers.size() - 1].view.data = buffer.data();
    }
  }

  const Launcher launcher(std::move(compiled));
  const Binding binding(launcher.plan().signature, arguments, problem.scalars());
  const DeviceBuffer workspace(kDevice, launcher.workspaceBytes(binding.arguments()));
  launcher.launch(kDevice, binding.arguments(), workspace.data(), workspace.size());
  synchronize(kDevice);
  for (std::size_t index = 0; index < outputs.size(); ++index)
    buffers[inputs.size() + index].download(outputs[index].bytes.data());
  for (std::size_t index = 0; index < inputs.size(); ++index)
    if (problem.signature().tensors[index].isUpdated)
      buffers[index].download(inputs[index].bytes.data());
  clearUnownedRows(problem.signature(), inputs, outputs);
  return outputs;
}

} // namespace attnc::cli
