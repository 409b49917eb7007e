// Compiles CUDA with NVRTC, which is loaded when first needed.
#pragma once

#include <string>
#include <vector>

namespace attnc {

struct Binary {
  std::string ptx;
  std::string cubin;
  std::string log;   ///< NVRTC's, with `ptxas -v`
  std::string maker; ///< the fingerprint of the NVRTC that made it
  int version = 0;   ///< of that NVRTC, as 1000 * major + 10 * minor
};

struct NvrtcInfo {
  std::string path;
  int major = 0;
  int minor = 0;

  [[nodiscard]] int version() const { return 1000 * major + 10 * minor; }
};

/// Loads the NVRTC that serves an architecture, or any. Throws Error (Unavailable), saying how to
/// get it, if there is none.
NvrtcInfo nvrtcInfo(int capability = 0);

/// The lines of a Binary's log in which ptxas gives up speed, as by serializing wgmma: C75xx.
std::vector<std::string> slowdownsIn(const std::string& log);

/// One run of NVRTC, with no cache. With a `sourceName`, the cubin says from which line of that
/// file each instruction came. Throws Error.
Binary runNvrtc(const std::string& cuda, int capability, const std::string& sourceName = {});

} // namespace attnc
