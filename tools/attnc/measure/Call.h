// The call that `attnc bench` and `attnc tune` time.
#pragma once

#include "runtime/Target.h"
#include "runtime/cuda/Device.h"
#include "tools/attnc/inputs/Problem.h"

namespace attnc::cli {

/// The problem's own graph, or its backward pass.
struct Call {
  GraphSource source;
  KernelRequest request;           ///< as an application would ask for it
  std::vector<HostTensor> tensors; ///< inputs, then outputs
  std::vector<double> scalars;
};

void refuseWithoutGpu(std::string_view command);
void checkBackward(const BackwardOptions& backward);

Call callOf(const Problem& problem, const RunOptions& run, const BackwardOptions& backward,
            const Target& target);

/// Puts the inputs into `buffers`, on the first GPU. The outputs get no memory.
Binding upload(Call& call, const Signature& signature, std::vector<DeviceBuffer>& buffers);

} // namespace attnc::cli
