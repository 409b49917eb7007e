// Each step of a plan as a function: its parameters, and its roles.
#pragma once

#include "compiler/emit/Planner.h"
#include "compiler/emit/Source.h"

namespace attnc {

/// The warps that share each tile of a kernel.
uint64_t roleWarps(tile::KernelOp kernel);

/// For a tile.kernel, tile.scheduler or tile.merge. Reports what can't run on `gpu`.
mlir::LogicalResult emitKernel(Source& out, Planner& planner, mlir::Operation* op,
                               const std::string& name, const Gpu& gpu);

void emitSummaryKernel(Source& out, Planner& planner, tile::SummaryOp summary,
                       const std::string& name, const Gpu& gpu);

void emitCopyKernels(Source& out, const Plan& plan);

} // namespace attnc
