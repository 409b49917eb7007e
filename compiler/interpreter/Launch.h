// Runs one kernel.
#pragma once

#include "compiler/interpreter/Scope.h"

namespace attnc::interpreter {

/// At stage 4 the blocks run one after another. In each, one instance at a time runs until it must
/// wait, so every run of a program takes the same course.
void launch(tile::KernelOp kernel, const Scope& host);

} // namespace attnc::interpreter
