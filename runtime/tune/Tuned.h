// Compiles with the schedule that tuning kept. Thread-safe; throws Error.
#pragma once

#include "runtime/bundle/Request.h"
#include "runtime/cache/Compile.h"

namespace attnc {

/// The stored winner's, unless the request has a schedule of its own.
std::optional<std::string> tunedSchedule(const KernelRequest& request, const Target& target);

/// compile(), with the tuned schedule if there is one, which `compilation` then has too. One that
/// doesn't compile gives way to the default, with one notice.
Compiled compileTuned(const KernelRequest& request, CompileRequest& compilation);

/// findCompiled(), likewise.
std::optional<Compiled> findTuned(const KernelRequest& request, const CompileRequest& compilation);

} // namespace attnc
