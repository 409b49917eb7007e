#include "tests/simulator/Machine.h"

#include <fmt/format.h>

#include <cstring>

namespace sim {

const char* SharedMemory::read(u32 address, u32 bytes) {
  const long offset = long{address} - kSharedBase;
  if (offset < 0 || offset + bytes > std::ssize(bytes_))
    fail(fmt::format("byte {} is outside the {} of shared memory", offset, bytes_.size()));
  if (address % bytes != 0)
    fail(fmt::format("byte {} of shared memory isn't aligned to {}", offset, bytes));
  if ((usersOf(address).written & bitsOf(address, bytes)) != 0)
    fail(fmt::format("byte {} of shared memory is used before a copy into it is awaited", offset));
  return at(address);
}

char* SharedMemory::write(u32 address, u32 bytes) {
  read(address, bytes);
  if (usersOf(address).readers != 0)
    fail(fmt::format("byte {} of shared memory is overwritten before a matmul or a store that "
                     "reads it is awaited",
                     address - kSharedBase));
  return at(address);
}

const char* SharedMemory::startReading(u32 address) {
  read(address, kUnit);
  ++usersOf(address).readers;
  return at(address);
}

const char* SharedMemory::endReading(u32 address) {
  --usersOf(address).readers;
  return at(address);
}

void SharedMemory::startWriting(u32 address, u32 bytes) {
  write(address, bytes);
  usersOf(address).written |= bitsOf(address, bytes);
}

char* SharedMemory::endWriting(u32 address, u32 bytes) {
  usersOf(address).written &= ~bitsOf(address, bytes);
  return at(address);
}

void* sharedVariable(const char* name, u64 bytes) {
  return block().variables.try_emplace(name, (bytes + 7) / 8, ~0ULL).first->second.data();
}

void loadShared(Registers to, u32 address) {
  const char* from = block().shared.read(address, 4 * to.size());
  for (void* word : to) std::memcpy(word, std::exchange(from, from + 4), 4);
}

void storeShared(u32 address, Registers from) {
  char* to = block().shared.write(address, 4 * from.size());
  for (const void* word : from) std::memcpy(std::exchange(to, to + 4), word, 4);
}

} // namespace sim
