// Compiles CUDA with NVRTC, which is loaded when first needed.
#pragma once

#include <string>

namespace attnc {

struct Binary {
  std::string ptx;
  std::string cubin;
  std::string log;   ///< NVRTC's, with `ptxas -v`
  std::string maker; ///< the fingerprint of the NVRTC that made it
};

struct NvrtcInfo {
  std::string path;
  int major = 0;
  int minor = 0;
};

/// Loads NVRTC. Throws Error (Unavailable), saying how to get it, if there is none.
NvrtcInfo nvrtcInfo();

/// One run of NVRTC, with no cache. Throws Error.
Binary runNvrtc(const std::string& cuda, int capability);

} // namespace attnc
