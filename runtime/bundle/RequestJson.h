// A request as one line of JSON, as recorded lists and bundles store it.
#pragma once

#include "runtime/bundle/Request.h"

namespace attnc {

/// With no line end. Equal requests give equal lines.
std::string lineOf(const KernelRequest& request);

/// Throws Error with the reason alone, also for options that no graph can have.
KernelRequest parseRequest(std::string_view line);

} // namespace attnc
