// Spreads independent steps over the CPU's cores. Free of MLIR.
#pragma once

#include <cstdint>
#include <functional>

namespace attnc::interpreter {

using Worker = std::function<void(std::int64_t step)>;

/// Does steps `0` to `count - 1`. Each thread makes one worker, and gives it steps in rising order.
/// If steps throw, the earliest one's exception is rethrown once all the threads have ended.
void runInParallel(std::int64_t count, const std::function<Worker()>& makeWorker);

} // namespace attnc::interpreter
