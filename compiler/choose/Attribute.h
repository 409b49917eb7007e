// Schedules and problems as the IR holds them.
#pragma once

#include "compiler/choose/Spec.h"
#include "dialect/tile/Tile.h"

namespace attnc {

struct ChosenSchedule {
  Schedule schedule;
  const Gpu* gpu = nullptr;
};

/// Reads `attribute`, which must be a #tile.schedule with every field, or reports why not. The
/// kernel's widest output has `columns`.
std::optional<ChosenSchedule> readSchedule(mlir::Operation* op, mlir::Attribute attribute,
                                           int64_t columns, int64_t dvColumns = 0);

/// The GPU that a kernel is scheduled for, or null after a report.
const Gpu* gpuOf(tile::KernelOp kernel);

/// Reports, against `op`, a schedule whose instruction family isn't the target's.
mlir::LogicalResult verifyTarget(mlir::Operation* op, const Gpu& scheduled, const Gpu& target);

/// Reports an attention whose types no schedule can take.
std::optional<Problem> problemOf(attn::AttentionOp op);

} // namespace attnc
