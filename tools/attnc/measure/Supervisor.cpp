#include "tools/attnc/measure/Supervisor.h"

#include "tools/attnc/report/Messages.h"

#include <llvm/Support/Errno.h>

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>

namespace attnc::cli {
namespace {

constexpr int kAgain = 75, kFailure = 1;

std::atomic<bool> interrupted = false;
std::atomic<pid_t> child = 0; ///< 0 within it

void onInterrupt(int) {
  interrupted = true;
  if (const pid_t running = child; running > 0) ::kill(running, SIGINT);
}

void catchInterrupts(int flags) {
  struct sigaction action{};
  action.sa_handler = onInterrupt;
  action.sa_flags = SA_RESTART | flags;
  ::sigaction(SIGINT, &action, nullptr);
}

} // namespace

void continueInChild() {
  std::fflush(nullptr);
  std::signal(SIGCHLD, SIG_DFL); // if it is ignored, there is no status to wait for
  catchInterrupts(SA_RESETHAND);
  const pid_t parent = ::getpid();
  int status = 0;
  do {
    const pid_t started = ::fork();
    if (started < 0) refuse("can't start a process: {}", std::strerror(errno));
    if (started == 0) {
      catchInterrupts(0); // one Ctrl-C comes twice: from the terminal, and from the parent
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (::getppid() != parent) giveUp();
      return;
    }
    child = started;
    llvm::sys::RetryAfterSignal(-1, ::waitpid, started, &status, 0);
    child = 0;
  } while (WIFEXITED(status) && WEXITSTATUS(status) == kAgain);
  if (WIFEXITED(status)) ::_exit(WEXITSTATUS(status));
  std::signal(WTERMSIG(status), SIG_DFL);
  std::raise(WTERMSIG(status));
  giveUp();
}

bool isInterrupted() { return interrupted; }

void startAgain() { ::_exit(kAgain); }

void giveUp() { ::_exit(kFailure); }

} // namespace attnc::cli
