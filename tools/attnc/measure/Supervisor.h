// Runs work in a child process, which can be replaced when a kernel has cost it the GPU.
#pragma once

namespace attnc::cli {

/// Returns only in a child. This process, which must not have touched the driver or started a
/// thread, exits as its last child does. The first Ctrl-C sets isInterrupted(), and the second ends
/// both.
void continueInChild();

bool isInterrupted();

/// Each ends the child at once, since its destructors might wait for a kernel that hangs.
[[noreturn]] void startAgain();
[[noreturn]] void giveUp();

} // namespace attnc::cli
