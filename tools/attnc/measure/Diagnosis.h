// What bounds a measured call, and what to try. A pure function.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace attnc::cli {

struct Evidence {
  double seconds = 0;     ///< of a call on the GPU
  double hostSeconds = 0; ///< to queue it
  int kernels = 0;
  double arithmetic = 0, bandwidth = 0, sharedMemory = 0; ///< shares of their peaks
  double busy = 1;                                        ///< as busyShare gives it
  bool hasCache = false;
};

struct Diagnosis {
  std::string_view bound; ///< bandwidth, arithmetic, shared memory, imbalance or launches
  std::string reason;
  std::vector<std::string> advice;
};

Diagnosis diagnose(const Evidence& evidence);

} // namespace attnc::cli
