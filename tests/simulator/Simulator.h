// Runs emitted CUDA on the CPU, behind the mock driver. docs/testing.md describes it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#pragma GCC visibility push(default)
namespace sim {

/// What the mock writes for a CUtensorMap. Each has the 128-byte swizzle, and zeros outside.
struct TensorMap {
  void* data;
  std::array<std::uint64_t, 5> sizes; ///< zero past its rank
  std::array<std::uint64_t, 4> byteStrides;
  std::array<std::uint32_t, 5> box;
  int type;
};

/// The stand-in NVRTC's "cubin" is this, a 64-bit size, and a shared library of that size.
inline constexpr std::string_view kImageMark = "simulated";

struct Module;
struct Kernel;

/// Null for an image that isn't the simulator's.
Module* load(const void* image);
const Kernel* findKernel(Module& module, const char* name);

struct Grid {
  unsigned blocks, threads, sharedBytes;
};
/// Runs to the end, and gives the report of any fault.
std::string launch(const Kernel& kernel, Grid grid, void* const* parameters);

} // namespace sim

/// Kernels may touch only the global memory that these name. Ranges may overlap.
extern "C" void simulatorAllow(const void* start, std::size_t bytes);
extern "C" void simulatorForbid(const void* start);
#pragma GCC visibility pop
