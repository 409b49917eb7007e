// Global memory is the host's. Every access to it is checked against what has been allowed.
#include "tests/simulator/Machine.h"
#include "tests/simulator/Simulator.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <mutex>

namespace sim {
namespace {

struct Range {
  u64 begin, end;
};

std::mutex mutex;
std::vector<Range> allowed;

bool isAllowed(u64 address, u64 bytes) {
  const std::scoped_lock lock(mutex);
  return std::ranges::any_of(
      allowed, [&](Range range) { return address >= range.begin && address + bytes <= range.end; });
}

void checkPlain(const void* pointer, u64 bytes) {
  const auto address = reinterpret_cast<u64>(pointer);
  if (!isLocal(address)) global(address, bytes);
}

} // namespace

char* global(u64 address, u64 bytes, u64 alignment) {
  if (!isAllowed(address, bytes) && !isLocal(address))
    fail(fmt::format("the {} bytes at {:#x} are outside every tensor", bytes, address));
  if (alignment == 0) alignment = bytes;
  if (address % alignment != 0) fail(fmt::format("{:#x} isn't aligned to {}", address, alignment));
  return reinterpret_cast<char*>(address);
}

u64 loadGlobal(u64 address, u32 bytes) {
  u64 value = 0;
  std::memcpy(&value, global(address, bytes), bytes);
  return value;
}

void loadGlobal(Registers to, u64 address) {
  const char* from = global(address, 4 * to.size());
  for (void* word : to) std::memcpy(word, std::exchange(from, from + 4), 4);
}

void storeGlobal(u64 address, Registers from) {
  char* to = global(address, 4 * from.size());
  for (const void* word : from) std::memcpy(std::exchange(to, to + 4), word, 4);
}

void addGlobal(u64 address, Registers floats) {
  auto* sum = reinterpret_cast<float*>(global(address, 4 * floats.size()));
  for (const void* term : floats) *sum++ += *static_cast<const float*>(term);
}

void copyParameter(void* to, void* const* parameters, u32 index, u64 bytes) {
  std::memcpy(to, parameters[index], bytes);
}

} // namespace sim

#pragma GCC visibility push(default)
extern "C" {

void simulatorAllow(const void* start, std::size_t bytes) {
  const auto begin = reinterpret_cast<sim::u64>(start);
  const std::scoped_lock lock(sim::mutex);
  sim::allowed.push_back({begin, begin + bytes});
}

void simulatorForbid(const void* start) {
  const std::scoped_lock lock(sim::mutex);
  std::erase_if(sim::allowed,
                [&](sim::Range range) { return range.begin == reinterpret_cast<sim::u64>(start); });
}

// Clang calls these before each plain load and store of a kernel.
#define CHECK_ACCESSES_OF(bytes)                                                                   \
  void __sanitizer_cov_load##bytes(void* pointer) { sim::checkPlain(pointer, bytes); }             \
  void __sanitizer_cov_store##bytes(void* pointer) { sim::checkPlain(pointer, bytes); }
CHECK_ACCESSES_OF(1)
CHECK_ACCESSES_OF(2)
CHECK_ACCESSES_OF(4)
CHECK_ACCESSES_OF(8)
CHECK_ACCESSES_OF(16)
}
#pragma GCC visibility pop
