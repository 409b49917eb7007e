// A CTA's dynamic shared memory. It starts as NaN, and knows what asynchronous work is using it.
#pragma once

#include "tests/simulator/Instructions.h"

#include <vector>

namespace sim {

class SharedMemory {
public:
  static constexpr u32 kUnit = 16; ///< bytes that asynchronous work takes together

  explicit SharedMemory(u32 bytes) : bytes_(bytes, '\xff'), users_(bytes / kUnit + 1) {}

  /// Of at most a unit, aligned to their size.
  const char* read(u32 address, u32 bytes);
  char* write(u32 address, u32 bytes);

  /// Of a unit, or a word of it. Between a start and its end, nothing may write it; nor read one
  /// that is written.
  const char* startReading(u32 address);
  const char* endReading(u32 address);
  void startWriting(u32 address, u32 bytes = kUnit);
  char* endWriting(u32 address, u32 bytes = kUnit);

private:
  struct Users {
    u32 readers = 0;
    u32 written = 0; ///< a bit for each byte
  };
  static u32 bitsOf(u32 address, u32 bytes) { return ((1U << bytes) - 1) << address % kUnit; }
  Users& usersOf(u32 address) { return users_[(address - kSharedBase) / kUnit]; }
  char* at(u32 address) { return &bytes_[address - kSharedBase]; }

  std::vector<char> bytes_;
  std::vector<Users> users_;
};

/// Where the 128-byte swizzle puts an address.
inline u32 swizzled(u32 address) { return address ^ (address >> 3 & 0x70); }

} // namespace sim
