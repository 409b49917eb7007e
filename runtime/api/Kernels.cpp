#include "runtime/api/Handles.h"
#include "runtime/api/Options.h"
#include "runtime/launch/Launcher.h"
#include "runtime/launch/RequestCheck.h"

#include <llvm/ADT/SmallVector.h>

using namespace attnc;
using api::bindArguments;

static_assert(ATTNC_WORKSPACE_ALIGNMENT == kWorkspaceAlignment);
static_assert(std::extent_v<decltype(attnc_parameter::shape)> >= kMaxRank);

struct attnc_call {
  std::shared_ptr<const Executable> executable;
  int device;
  Binding binding;
};

namespace {

std::string placeOf(attnc_device device) {
  if (device.type == ATTNC_DEVICE_CPU) return "the CPU";
  if (device.type == ATTNC_DEVICE_CUDA) return fmt::format("CUDA device {}", device.id);
  return fmt::format("a device of type {}", device.type);
}

TensorArgument readTensor(const attnc_tensor& tensor, std::string_view name) {
  if (tensor.ndim < 0 || tensor.ndim > kMaxRank)
    refuse("tensor '{}' has {} dimensions; the limit is {}", name, tensor.ndim, kMaxRank);
  if (tensor.ndim > 0 && tensor.shape == nullptr) refuse("the shape of tensor '{}' is null", name);
  const std::optional<DType> type = api::typeOf(tensor.dtype);
  if (!type) refuse("tensor '{}' has the unsupported dtype {}", name, api::describe(tensor.dtype));
  void* data =
      tensor.data != nullptr ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr;
  TensorArgument result = compactTensor(*type, std::span(tensor.shape, tensor.ndim), data);
  if (tensor.strides != nullptr)
    std::copy_n(tensor.strides, tensor.ndim, result.view.strides.begin());
  return result;
}

/// The call's tensors at the addresses in `data`.
Binding placed(const attnc_call& call, void* const* data) {
  Binding binding = call.binding;
  binding.setData(data);
  return binding;
}

attnc_parameter parameterOf(const Signature& signature, const Signature::Tensor& tensor) {
  const int inputRole = tensor.isUpdated ? ATTNC_ROLE_UPDATED : ATTNC_ROLE_INPUT;
  attnc_parameter parameter{.name = tensor.name.c_str(),
                            .role = tensor.isOutput ? ATTNC_ROLE_OUTPUT : inputRole,
                            .dtype = api::dlpackOf(tensor.type)};
  for (const auto [factor, symbol] : tensor.shape)
    parameter.shape[parameter.ndim++] = {
        factor, symbol < 0 ? nullptr : signature.symbols[symbol].name.c_str()};
  return parameter;
}

attnc_parameter parameterOf(const Signature::Scalar& scalar) {
  return {.name = scalar.name.c_str(),
          .role = ATTNC_ROLE_SCALAR,
          .dtype = api::dlpackOf(scalar.type),
          .has_default = scalar.defaultValue ? 1 : 0,
          .default_value = scalar.defaultValue.value_or(0)};
}

constexpr std::array<void*, kMaxArguments> kAlignedAddresses{};

} // namespace

Binding api::bindArguments(const Executable& executable, const attnc_arguments* given,
                           int& device) {
  const attnc_arguments arguments =
      api::readVersioned(given, ATTNC_END_OF(attnc_arguments, scalar_count), "arguments");
  const Signature& signature = executable.signature();
  checkTensorCount(signature, arguments.tensor_count);
  if (arguments.scalar_count != 0) api::required(arguments.scalars, "arguments->scalars");

  const attnc_device first = api::required(arguments.tensors, "arguments->tensors").device;
  const bool onCpu = executable.runsOnCpu();
  llvm::SmallVector<TensorArgument, kMaxArguments> tensors;
  for (std::size_t index = 0; index < arguments.tensor_count; ++index) {
    const attnc_tensor& tensor = arguments.tensors[index];
    const std::string& name = signature.tensors[index].name;
    if (tensor.device.type != (onCpu ? ATTNC_DEVICE_CPU : ATTNC_DEVICE_CUDA))
      refuse("tensor '{}' is on {}, but the kernel was compiled for {}", name,
             placeOf(tensor.device), onCpu ? "the CPU" : "CUDA");
    if (!onCpu && tensor.device.id != first.id)
      refuse("tensor '{}' is on {}, but '{}' is on {}; put all on one device", name,
             placeOf(tensor.device), signature.tensors[0].name, placeOf(first));
    tensors.push_back(readTensor(tensor, name));
  }
  device = first.id;
  return {signature, {tensors.data(), tensors.size()}, {arguments.scalars, arguments.scalar_count}};
}

attnc_status attnc_compile(const attnc_graph* graph, const attnc_compile_options* options,
                           attnc_kernel** kernel) {
  return api::guarded([&] {
    attnc_kernel*& result = api::resultIn(kernel, "kernel");
    api::required(graph, "graph");
    attnc_compile_options read{};
    if (options != nullptr)
      read = api::readVersioned(options, ATTNC_END_OF(attnc_compile_options, schedule), "options");
    Executable::Source source{graph->request, graph->text, graph->fileName,
                              read.gpu != nullptr ? read.gpu : "", read.line_info != 0};
    if (read.schedule != nullptr) source.request.schedule = read.schedule;
    if (read.device.type == ATTNC_DEVICE_CPU && source.lineInfo)
      refuse("line_info is for a GPU's kernels, and this one is for the CPU; set it to 0");
    const attnc_graph asked{source.request, graph->fileName, graph->text};
    if (read.device.type == ATTNC_DEVICE_CPU)
      result = new attnc_kernel{Executable::forCpu(source), asked};
    else if (read.device.type == ATTNC_DEVICE_CUDA || read.device.type == 0)
      result = new attnc_kernel{Executable::forDevice(source, read.device.id), asked,
                                std::string(source.gpu)};
    else
      refuse("can't compile for {}; use ATTNC_DEVICE_CUDA or ATTNC_DEVICE_CPU",
             placeOf(read.device));
  });
}

void attnc_kernel_destroy(attnc_kernel* kernel) { delete kernel; }

size_t attnc_kernel_parameter_count(const attnc_kernel* kernel) {
  if (kernel == nullptr) return 0;
  const Signature& signature = kernel->executable->signature();
  return signature.tensors.size() + signature.scalars.size();
}

attnc_status attnc_kernel_parameter_sized(const attnc_kernel* kernel, size_t index,
                                          attnc_parameter* parameter, size_t size) {
  return api::guarded([&] {
    const Signature& signature = api::required(kernel, "kernel").executable->signature();
    if (const std::size_t count = attnc_kernel_parameter_count(kernel); index >= count)
      refuse("there is no parameter {}; the kernel has {}", index, count);
    api::required(parameter, "parameter");
    if (size < ATTNC_END_OF(attnc_parameter, shape) || size > api::kLargestStruct)
      refuse("size is {}; pass the sizeof of attnc_parameter, {}", size, sizeof *parameter);
    const std::size_t tensors = signature.tensors.size();
    const attnc_parameter known = index < tensors ? parameterOf(signature, signature.tensors[index])
                                                  : parameterOf(signature.scalars[index - tensors]);
    std::memset(parameter, 0, size);
    std::memcpy(parameter, &known, std::min(size, sizeof known));
  });
}

attnc_status attnc_kernel_parameter(const attnc_kernel* kernel, size_t index,
                                    attnc_parameter* parameter) {
  return attnc_kernel_parameter_sized(kernel, index, parameter,
                                      ATTNC_END_OF(attnc_parameter, shape));
}

attnc_status attnc_workspace_size(const attnc_kernel* kernel, const attnc_arguments* arguments,
                                  size_t* size) {
  return api::guarded([&] {
    const Executable& executable = *api::required(kernel, "kernel").executable;
    int device = 0;
    api::required(size, "size") =
        executable.workspaceBytes(bindArguments(executable, arguments, device));
  });
}

attnc_status attnc_launch(const attnc_kernel* kernel, const attnc_arguments* arguments,
                          void* workspace, size_t workspace_size, void* stream) {
  return api::guarded([&] {
    const Executable& executable = *api::required(kernel, "kernel").executable;
    int device = 0;
    const Binding binding = bindArguments(executable, arguments, device);
    executable.run(device, binding, workspace, workspace_size, stream);
  });
}

attnc_status attnc_check_requests(const attnc_attention_options* options,
                                  const attnc_kernel* kernel, const attnc_arguments* arguments) {
  return api::guarded([&] {
    const Executable& executable = *api::required(kernel, "kernel").executable;
    const StandardGraph graph = api::readOptions(options);
    buildGraph(graph); // refuses options that no kernel can have
    int device = 0;
    const Binding binding = bindArguments(executable, arguments, device);
    binding.checkAddresses();
    checkRequests(graph, executable.signature(), binding.arguments(),
                  executable.runsOnCpu() ? std::nullopt : std::optional(device));
  });
}

attnc_status attnc_call_create(const attnc_kernel* kernel, const attnc_arguments* arguments,
                               attnc_call** call) {
  return api::guarded([&] {
    attnc_call*& result = api::resultIn(call, "call");
    int device = 0;
    const Binding binding =
        bindArguments(*api::required(kernel, "kernel").executable, arguments, device);
    result = new attnc_call{kernel->executable, device, binding};
  });
}

attnc_status attnc_call_workspace_size(const attnc_call* call, void* const* data, size_t* size) {
  return api::guarded([&] {
    const Binding binding =
        placed(api::required(call, "call"), data != nullptr ? data : kAlignedAddresses.data());
    api::required(size, "size") = call->executable->workspaceBytes(binding);
  });
}

attnc_status attnc_call_launch(const attnc_call* call, void* const* data, void* workspace,
                               size_t workspace_size, void* stream) {
  return api::guarded([&] {
    const Binding binding = placed(api::required(call, "call"), &api::required(data, "data"));
    call->executable->run(call->device, binding, workspace, workspace_size, stream);
  });
}

attnc_status attnc_call_launch_planned(const attnc_call* call, void* const* data, void* workspace,
                                       size_t workspace_size, void* stream) {
  return api::guarded([&] {
    Binding binding = placed(api::required(call, "call"), &api::required(data, "data"));
    binding.setPlanned();
    call->executable->run(call->device, binding, workspace, workspace_size, stream);
  });
}

void attnc_call_destroy(attnc_call* call) { delete call; }
