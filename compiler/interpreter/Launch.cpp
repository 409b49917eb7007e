#include "compiler/interpreter/Launch.h"

#include "compiler/interpreter/Instance.h"

using namespace mlir;

namespace attnc::interpreter {
namespace {

/// Checks the areas of shared memory that have been given offsets.
void checkSharedMemory(tile::KernelOp kernel) {
  struct Area {
    Operation* op;
    uint64_t begin, end;
  };
  SmallVector<Area> areas;
  auto add = [&](Operation* op, std::optional<uint64_t> offset, uint64_t bytes) {
    if (!offset || bytes == 0) return;
    const Area area{op, *offset, *offset + bytes};
    const std::string takes =
        fmt::format("takes bytes {} to {} of shared memory", area.begin, area.end);
    if (area.end > kernel.getSharedBytes().value_or(area.end))
      throw errorAt(op, fmt::format("{}, but the kernel has {}", takes, *kernel.getSharedBytes()));
    for (const Area& other : areas)
      if (area.begin < other.end && other.begin < area.end)
        throw errorAt(op, fmt::format("{}, which overlap bytes {} to {}, taken at {}", takes,
                                      other.begin, other.end, placeOf(other.op)));
    areas.push_back(area);
  };
  for (tile::RingOp ring : kernel.getOps<tile::RingOp>()) {
    add(ring, ring.getOffset(), ring.getBufferBytes());
    add(ring, ring.getControlOffset(), ring.getControlBytes());
  }
  for (tile::ScratchOp scratch : kernel.getOps<tile::ScratchOp>())
    add(scratch, scratch.getOffset(), scratch.getBytes() * scratch.getBanks());
}

void runBlock(tile::KernelOp kernel, BlockState block, const Scope& host) {
  Instance together(kernel, block, host);
  together.run();
  for (tile::RoleOp role : kernel.getOps<tile::RoleOp>())
    for (int64_t number = 0; number < static_cast<int64_t>(role.getCount()); ++number)
      block.instances.push_back(std::make_unique<Instance>(role, number, block, together.scope()));

  // Arriving at a barrier isn't an advance, but the last instance to arrive goes straight through.
  for (bool advanced = true; advanced;) {
    advanced = false;
    for (const auto& instance : block.instances) advanced |= instance->run();
  }

  std::string waits;
  for (const auto& instance : block.instances)
    if (Operation* op = instance->next())
      waits +=
          fmt::format("\n{}: note: '{}' in {} {}", placeOf(op), op->getName().getStringRef().str(),
                      instance->who(), instance->describeWait());
  if (!waits.empty()) throw errorAt(kernel, "reaches a deadlock" + waits);
  for (const auto& instance : block.instances) instance->checkEnd();
}

} // namespace

void launch(tile::KernelOp kernel, const Scope& host) {
  if (!kernel.getGrid()) {
    TileTask(*kernel.getBody(), host).run();
    return;
  }
  checkSharedMemory(kernel);
  const int64_t grid = host.integer(kernel.getGrid());
  if (grid < 0) throw Fault("has a grid of {} blocks", grid);
  DenseMap<Value, Tickets> counters;
  for (int64_t index = 0; index < grid; ++index) runBlock(kernel, {index, counters}, host);
  for (const auto& [counter, tickets] : counters)
    if (tickets.claimed != tickets.total)
      throw errorAt(tickets.claim,
                    fmt::format("claims {} of {} tickets; a launch must claim all or none",
                                tickets.claimed, tickets.total));
}

} // namespace attnc::interpreter
