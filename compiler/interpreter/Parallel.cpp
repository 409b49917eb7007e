#include "compiler/interpreter/Parallel.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace attnc::interpreter {

// The threads live for one call, so a process may fork between calls. LLVM's pool wouldn't allow
// that, nor pass exceptions on.
void runInParallel(int64_t count, const std::function<Worker()>& makeWorker) {
  constexpr int64_t kMaxThreads = 32;
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  int64_t failedStep = count;
  auto work = [&] {
    int64_t step = -1;
    try {
      const Worker worker = makeWorker();
      while ((step = next++) < count) worker(step);
    } catch (...) {
      next = count;
      const std::scoped_lock lock(mutex);
      if (step < failedStep) failure = std::current_exception();
      failedStep = std::min(step, failedStep);
    }
  };

  const int64_t threads =
      std::min({count, kMaxThreads, int64_t{std::thread::hardware_concurrency()}});
  std::vector<std::jthread> helpers;
  helpers.reserve(kMaxThreads);
  for (int64_t n = 1; n < threads; ++n) {
    try {
      helpers.emplace_back(work);
    } catch (const std::system_error&) {
      break; // The threads that did start do all the steps.
    }
  }
  work();
  helpers.clear();
  if (failure) std::rethrow_exception(failure);
}

} // namespace attnc::interpreter
