// The instructions that a translated kernel calls, each as the thread that is running. This header
// is compiled with every kernel, so it includes next to nothing.
#pragma once

#include <initializer_list>

#pragma GCC visibility push(default)
namespace sim {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

/// A vector operand: the addresses of 32-bit registers.
using Registers = std::initializer_list<void*>;

enum class Type : u8 { f16, bf16, tf32, e4m3, s8 };

// ---- The thread ----

struct Index {
  u32 x;
};
[[gnu::const]] Index threadIndex();
[[gnu::const]] Index blockIndex();
[[gnu::const]] Index blockSize();
[[gnu::const]] Index gridSize();
/// For reports: the role that it takes, and the kernel's statement that it is about to run.
void enterRole(const char* name);
void reach(const char* statement);
void trap();

// ---- Numbers ----

/// To nearest even. e4m3 saturates.
u32 encode(Type type, float x);
float decode(Type type, u32 bits);
u32 permute(u32 low, u32 high, u32 selector);

// ---- Memory ----

/// Where dynamic shared memory begins.
inline constexpr u32 kSharedBase = 1024;
/// The CTA's own copy of a `__shared__` variable.
void* sharedVariable(const char* name, u64 bytes);
void loadShared(Registers to, u32 address);
void storeShared(u32 address, Registers from);
u64 loadGlobal(u64 address, u32 bytes);
void loadGlobal(Registers to, u64 address);
void storeGlobal(u64 address, Registers from);
void addGlobal(u64 address, Registers floats);
void copyParameter(void* to, void* const* parameters, u32 index, u64 bytes);

// ---- Whole warps ----

u64 shuffle(u64 bits, u32 lane);
u32 ballot(bool vote);
bool elect();
void loadMatrices(Registers to, u32 address, bool transposed);
u32 transposeMatrix(u32 pair);
void storeMatrices(u32 address, Registers from);
void mma(Type type, Registers d, Registers a, Registers b, Registers c);

// ---- Barriers ----

/// With 0 threads, all that are left in the CTA. Gives how many of them voted.
u32 barrierSync(u32 name, u32 threads, bool vote = false);
void barrierArrive(u32 name, u32 threads);
void mbarrierInit(u32 address, u32 count);
void mbarrierArrive(u32 address, u32 expectedBytes);
void mbarrierWait(u32 address, u32 parity);
/// A warp that sleeps wakes when the word that it last loaded in this way has changed.
int loadWatched(u64 address);
void sleepUntilChanged();

// ---- cp.async and TMA ----

void copyAsync(u32 to, u64 from, u32 size, u32 bytesRead);
void commitCopies();
void waitForCopies(u32 leaving);
void arriveAfterCopies(u32 barrier);
void loadBox(u32 to, u64 map, std::initializer_list<u32> coordinates, u32 barrier);
void storeBox(u64 map, std::initializer_list<u32> coordinates, u32 from);
void commitBoxes();
void waitForBoxes(u32 leaving);

// ---- wgmma ----

struct WgmmaFlags {
  bool add, transposesA, transposesB;
};
void wgmmaFence();
void wgmma(Type type, Registers d, Registers a, u64 b, WgmmaFlags flags);
void wgmma(Type type, Registers d, u64 a, u64 b, WgmmaFlags flags);
void commitMatmuls();
void waitForMatmuls(u32 leaving);
/// An empty `asm` on a register. It is where a kernel first looks at a product.
void pin(void* word);

} // namespace sim
#pragma GCC visibility pop
