// What the C API's kernels hold, and how their arguments are read.
#pragma once

#include "runtime/api/Boundary.h"
#include "runtime/launch/Executable.h"

struct attnc_kernel {
  std::shared_ptr<const attnc::Executable> executable;
  // What it was compiled from, for attnc_tune.
  attnc_graph graph;
  std::string gpu;
};

namespace attnc::api {

/// Gives the tensors' CUDA device in `device`.
Binding bindArguments(const Executable& executable, const attnc_arguments* given, int& device);

} // namespace attnc::api
