// Child processes, for tests of a cache that outlives them.
#pragma once

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <exception>
#include <functional>

namespace attnc::test {

/// Runs `body` in a copy of this process, which exits with 0 if it returns true.
inline pid_t startChild(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child != 0) return child;
  try {
    _exit(body() ? 0 : 1);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "child process: %s\n", error.what());
    _exit(2);
  }
}

/// As waitpid gives it: 0 for success.
inline int statusOf(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

inline int runChild(const std::function<bool()>& body) { return statusOf(startChild(body)); }

/// A write past `bytes` then kills this process, or fails if it ignores SIGXFSZ.
inline void limitFileSize(rlim_t bytes) {
  const rlimit size{bytes, bytes};
  const rlimit none{0, 0};
  setrlimit(RLIMIT_FSIZE, &size);
  setrlimit(RLIMIT_CORE, &none);
}

} // namespace attnc::test
