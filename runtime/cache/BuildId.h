#pragma once

namespace attnc {

/// A hash of the sources that decide what a request compiles to.
const char* compilerBuildId();

/// A hash of the sources that decide how NVRTC is run and how its results are stored.
const char* nvrtcBuildId();

} // namespace attnc
