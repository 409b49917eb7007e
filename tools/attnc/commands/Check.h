// `attnc run --check`: holds a run's results against the unfused graph's.
#pragma once

#include "tools/attnc/inputs/Problem.h"

namespace attnc::cli {

/// Copies of the inputs that the graph updates.
std::vector<HostTensor> updatedAmong(const std::vector<HostTensor>& inputs,
                                     const Signature& signature);

/// Runs `reference` on `inputs`, with the updated ones as they were `before`. `results` has the
/// outputs and then those. Appends a line for each, and the verdict.
bool check(const Program& reference, const Problem& problem, std::vector<HostTensor> inputs,
           const std::vector<HostTensor>& before, const std::vector<HostTensor>& results,
           std::optional<double> tolerance, std::string& report);

} // namespace attnc::cli
