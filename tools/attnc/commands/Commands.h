// The commands. Each throws Error for what it can't do.
#pragma once

#include "tools/attnc/flags/Options.h"

namespace attnc::cli {

void emitCommand(const EmitOptions& options);
void graphCommand(const GraphOptions& options, const std::string& output);
void explainCommand(const ExplainOptions& options);
void benchCommand(const BenchOptions& options);
/// False if it was interrupted.
bool tuneCommand(const TuneOptions& options);
void bundleCommand(const BundleOptions& options);
void bundleListCommand(const std::string& path);

/// False if --check found the result wrong.
bool runCommand(const RunOptions& options);

void gpusCommand();
void doctorCommand();
void cacheListCommand();
void cacheClearCommand();
void cachePathCommand();

} // namespace attnc::cli
