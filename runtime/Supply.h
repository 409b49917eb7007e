// Where an application's GPU kernels come from: a bundle, else a cache, else the compiler. The last
// two take a tuned schedule. Thread-safe; throws Error.
#pragma once

#include "runtime/bundle/Request.h"
#include "runtime/cache/Compile.h"

namespace attnc {

/// For the life of the process. It takes the place of one loaded from the same path. Touches no
/// driver.
void loadBundle(const std::string& path);

/// Overrides ATTNC_NEVER_COMPILE.
void setNeverCompile(bool enabled);

/// `compilation` is the same request as IR, for a device's target. `isGpuNamed`: only that GPU's
/// schedules will do, and not those of another with its architecture. Reports one event.
Compiled supply(const KernelRequest& request, CompileRequest compilation, bool isGpuNamed);

/// Appends the request to the list that ATTNC_RECORD names, if any, once in a process.
void record(const KernelRequest& request);

} // namespace attnc
