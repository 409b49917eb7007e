// The Hopper family's schedules: a producer that copies by TMA, and warpgroups that multiply.
#pragma once

#include "compiler/choose/Spec.h"

namespace attnc {

const FamilySpec& hopperSpec();

/// The LSE, delta and the like, which a gradient's producer works out for each column of a block.
inline constexpr int kMostRowStatistics = 4;
/// The depth of the rings for those, and for the dS that dQ is made from.
inline constexpr int kStatisticsSlots = 2, kDsSlots = 2;
/// Of its stationary operand, that each consumer of Loop::DkDvSplit keeps in registers.
inline constexpr int kHeldColumns = 64;
/// Beside more columns of e4m3 values, two consumers take all the registers that they can.
inline constexpr int kMostWithRoom = 192;

/// What a gradient's schedule leaves for its ring of row statistics. How many there are is known
/// only once it is tiled.
int rowStatisticsBytes(const Schedule& schedule);

/// Registers for each thread of a role; 0 where the roles needn't trade.
struct RoleRegisters {
  int consumer = 0, producer = 0, dq = 0;
};
enum class Needs : std::uint8_t { Usual, ForProducer, ForCodes, ForConsumers };
RoleRegisters roleRegisters(const Schedule& schedule, Needs needs);

} // namespace attnc
