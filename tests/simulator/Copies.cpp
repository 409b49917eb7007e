// Asynchronous copies: cp.async, and TMA's boxes.
#include "runtime/cuda/Driver.h"
#include "tests/simulator/Machine.h"
#include "tests/simulator/Simulator.h"

#include <algorithm>
#include <cstring>

namespace sim {
namespace {

constexpr u32 kUnit = SharedMemory::kUnit, kRowBytes = 128;

/// A unit or a word of shared memory, and as much of it as exists in global memory.
struct Transfer {
  u32 shared;
  char* global;
  u32 bytes, size = kUnit;

  void load(SharedMemory& memory) const {
    char* unit = memory.endWriting(shared, size);
    std::fill(std::copy_n(global, bytes, unit), unit + size, 0);
  }
};

std::vector<Transfer> unitsOfBox(u64 address, std::initializer_list<u32> coordinates, u32 shared) {
  const auto& map = *reinterpret_cast<const TensorMap*>(address);
  const long element = map.type == attnc::cuda::kMapBytes ? 1 : 2;
  if (map.box[0] * element != kRowBytes || map.box[2] * map.box[3] != 1)
    fail("a TMA box other than rows of 128 bytes isn't modelled");
  if (shared % kRowBytes != 0) fail("a TMA box isn't aligned to 128 bytes in shared memory");
  std::array<long, 5> at{};
  const auto rank = static_cast<size_t>(std::ranges::count_if(map.sizes, std::identity()));
  if (coordinates.size() != rank) fail("a TMA box has another rank than its tensor map");
  std::ranges::transform(coordinates, at.begin(), [](u32 x) { return static_cast<int>(x); });
  if (at[0] * element % kUnit != 0) fail("a TMA box isn't aligned to 16 bytes in global memory");

  std::vector<Transfer> units;
  for (u32 r = 0; r < map.box[1]; ++r, ++at[1]) {
    auto row = reinterpret_cast<u64>(map.data);
    long width = static_cast<long>(map.sizes[0]) * element;
    for (size_t axis = 1; axis < rank; ++axis) {
      row += at[axis] * map.byteStrides[axis - 1];
      if (static_cast<u64>(at[axis]) >= map.sizes[axis]) width = 0;
    }
    for (u32 offset = 0; offset < kRowBytes; offset += kUnit) {
      const long column = at[0] * element + offset;
      const u32 bytes = column < 0 ? 0 : std::clamp<long>(width - column, 0, kUnit);
      units.push_back({swizzled(shared + r * kRowBytes + offset),
                       bytes == 0 ? nullptr : global(row + column, bytes, kUnit), bytes});
    }
  }
  return units;
}

} // namespace

void copyAsync(u32 to, u64 from, u32 size, u32 bytesRead) {
  if ((size != kUnit && size != 8 && size != 4) || bytesRead > size)
    fail("a cp.async moves 4, 8 or 16 bytes");
  SharedMemory& memory = block().shared;
  memory.startWriting(to, size);
  const Transfer unit{to, bytesRead == 0 ? nullptr : global(from, bytesRead, size), bytesRead,
                      size};
  thread().copies.add([unit, &memory] { unit.load(memory); });
}

void commitCopies() { thread().copies.commit(); }

void waitForCopies(u32 leaving) { waitForGroups(&Thread::copies, leaving, "cp.async"); }

void arriveAfterCopies(u32 barrier) {
  Mbarrier& target = block().mbarrier(barrier);
  ++target.pending;
  target.arrivals.emplace_back([copies = thread().copies.takeAll(), &target] {
    for (const Deferred& copy : copies) copy();
    --target.pending;
    target.settle();
  });
}

void loadBox(u32 to, u64 map, std::initializer_list<u32> coordinates, u32 barrier) {
  SharedMemory& memory = block().shared;
  Mbarrier& target = block().mbarrier(barrier);
  std::vector<Transfer> units = unitsOfBox(map, coordinates, to);
  for (const Transfer& unit : units) memory.startWriting(unit.shared);
  target.arrivals.emplace_back([units = std::move(units), &memory, &target] {
    for (const Transfer& unit : units) unit.load(memory);
    target.bytes -= kUnit * std::ssize(units);
    target.settle();
  });
}

void storeBox(u64 map, std::initializer_list<u32> coordinates, u32 from) {
  SharedMemory& memory = block().shared;
  std::vector<Transfer> units = unitsOfBox(map, coordinates, from);
  for (const Transfer& unit : units) memory.startReading(unit.shared);
  thread().boxes.add([units = std::move(units), &memory] {
    for (const Transfer& unit : units)
      std::copy_n(memory.endReading(unit.shared), unit.bytes, unit.global);
  });
}

void commitBoxes() { thread().boxes.commit(); }

void waitForBoxes(u32 leaving) { waitForGroups(&Thread::boxes, leaving, "TMA stores"); }

} // namespace sim
