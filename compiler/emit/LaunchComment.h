// The comment that opens emitted CUDA: a plan, in words, for someone who launches it by hand.
#pragma once

#include "compiler/Gpu.h"
#include "compiler/Plan.h"

namespace attnc {

std::string launchComment(const Plan& plan, const Gpu& gpu);

} // namespace attnc
