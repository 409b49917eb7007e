// Marks in the default stream, timed by the GPU's own clock. Needs a current context.
#pragma once

#include "runtime/Monitor.h"
#include "runtime/cuda/Driver.h"

#include <thread>
#include <vector>

namespace attnc {

class Events {
public:
  explicit Events(std::size_t count) : events_(count) {
    for (cuda::Mark& event : events_)
      cuda::check(cuda::driver().eventCreate(&event, 0), "create an event");
  }
  Events(const Events&) = delete;
  Events& operator=(const Events&) = delete;
  ~Events() {
    for (cuda::Mark event : events_) cuda::driver().eventDestroy(event);
  }

  void record(std::size_t index) const {
    cuda::check(cuda::driver().eventRecord(events_[index], nullptr), "record an event");
  }

  /// Whether the GPU passes a recorded event within `seconds`. Throws Error if its work fails.
  [[nodiscard]] bool await(std::size_t index, double seconds) const {
    for (const Stopwatch stopwatch;; std::this_thread::sleep_for(std::chrono::microseconds(20))) {
      const bool isLate = stopwatch.seconds() > seconds; // first, in case this process is paused
      const cuda::Result result = cuda::driver().eventQuery(events_[index]);
      if (result != cuda::kNotReady) return cuda::check(result, "finish the work on the GPU"), true;
      if (isLate) return false;
    }
  }

  /// From an event to the next one. The GPU must have passed both.
  [[nodiscard]] double secondsAfter(std::size_t index) const {
    float milliseconds = 0;
    cuda::check(cuda::driver().eventElapsedTime(&milliseconds, events_[index], events_[index + 1]),
                "read an event");
    return milliseconds / 1e3;
  }

private:
  std::vector<cuda::Mark> events_;
};

} // namespace attnc
