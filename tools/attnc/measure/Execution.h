// Runs a problem on the interpreter or on the GPU, and refuses one that is too large for them.
#pragma once

#include "runtime/cache/Compile.h"
#include "tools/attnc/inputs/Problem.h"

namespace attnc::cli {

/// The arithmetic that the interpreter takes on without --no-work-limit.
inline constexpr double kMaxInterpretedFlops = 2e11;

/// Needs no tensor to be allocated yet.
void refuseIfTooLarge(const Problem& problem, const RunOptions& options, bool onGpu);

// Each returns the outputs, and updates the inputs that the graph does.
std::vector<HostTensor> interpret(const Program& program, const Problem& problem,
                                  std::vector<HostTensor>& inputs);
std::vector<HostTensor> launch(Compiled compiled, const Problem& problem,
                               std::vector<HostTensor>& inputs);

} // namespace attnc::cli
