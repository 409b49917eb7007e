// The ways to run a stage 3 kernel. Each builds a stage 4 kernel before it.
#pragma once

#include "compiler/choose/Schedule.h"
#include "compiler/schedule/WorkOrder.h"

namespace attnc {

/// `b` stands in the graph's body, just before the stage 3 kernel.
mlir::LogicalResult scheduleForHopper(Builder& b, const KernelParts& parts,
                                      const Schedule& schedule, const WorkOrder& order);
void scheduleForAmpere(Builder& b, const KernelParts& parts, const Schedule& schedule,
                       const WorkOrder& order, const Gpu& gpu);

/// A kernel with no loop: a CTA takes one work item, and its warps keep to themselves.
void schedulePointwise(Builder& b, const KernelParts& parts, const Schedule& schedule,
                       const WorkOrder& order);

/// Whether a kernel scores keys for a selection, or selects among such scores.
bool choosesKeys(tile::KernelOp kernel);
/// Replaces such a kernel, in either family.
mlir::LogicalResult scheduleChoosing(tile::KernelOp kernel, const Gpu& gpu);

/// Sets the attributes that choose among the ways to store, copy, look up and release.
void selectInstructions(tile::KernelOp kernel);

/// Has each tile scheduler work out what its items would look up by their request. Leaves unused
/// ops.
void listFacts(attn::GraphOp graph);

/// Gives each kernel with KV splits a tile.plan. Leaves unused ops.
void planInKernels(attn::GraphOp graph);

/// Marks the launches that may run beside those before them.
void markOverlaps(attn::GraphOp graph);

/// Has each loop count what it would divide its index for. Leaves unused ops.
void countSweeps(tile::KernelOp kernel);

} // namespace attnc
