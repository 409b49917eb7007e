// The Ampere family's schedules: warps that copy in lockstep, and multiply with mma.sync.
#pragma once

#include "compiler/choose/Spec.h"

namespace attnc {

const FamilySpec& ampereSpec();

/// Slots in the ring. Codes that are converted wait in registers, and need no more than two.
int lockstepSlots(const Schedule& schedule, int streams, bool converts);

/// Of each of the two slots for a block's row statistics. A kernel has them where there is room
/// beside what the spec counts.
inline constexpr int kLockstepStatisticsBytes = 1024;

/// Of P and dS, how many pass through shared memory.
int exchangedTiles(const Schedule& schedule);

} // namespace attnc
