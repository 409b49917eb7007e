#include "runtime/tune/LockedFile.h"

#include "compiler/Refuse.h"
#include "runtime/cache/Privacy.h"

#include <llvm/ADT/ScopeExit.h>
#include <llvm/Support/Errno.h>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

namespace attnc {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuseWithErrno() { refuse("{}", std::strerror(errno)); }

} // namespace

LockedFile::LockedFile(const fs::path& path, bool isPrivate) : isPrivate_(isPrivate) {
  std::error_code error;
  path_ = fs::absolute(path, error);
  if (!error) path_ = fs::weakly_canonical(path_, error);
  if (!error && isPrivate) error = createPrivateFolders(path_.parent_path());
  if (!error) fs::create_directories(path_.parent_path(), error);
  if (error) refuse("{}", error.message());
  const std::string name = path_.string() + ".lock";
  lock_ = ::open(name.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, isPrivate ? kPrivateFile : 0666);
  if (lock_ < 0 && errno == EACCES && ::access(name.c_str(), F_OK) == 0) // another user's
    lock_ = ::open(name.c_str(), O_RDONLY | O_CLOEXEC);
  if (lock_ < 0) refuse("{}: {}", name, std::strerror(errno == ENOENT ? EACCES : errno));
  if (isPrivate) ::fchmod(lock_, kPrivateFile);
  if (llvm::sys::RetryAfterSignal(-1, ::flock, lock_, LOCK_EX) == 0) return;
  const int failure = errno;
  ::close(lock_);
  refuse("{}: {}", name, std::strerror(failure));
}

LockedFile::~LockedFile() {
  ::flock(lock_, LOCK_UN); // a forked child may hold the descriptor too
  ::close(lock_);
}

void LockedFile::checkReplaceable() const {
  if (::access(path_.parent_path().c_str(), W_OK) != 0) refuseWithErrno();
  if (::access(path_.c_str(), W_OK) != 0 && errno != ENOENT) refuseWithErrno();
}

void LockedFile::replace(std::string_view contents) const {
  checkReplaceable();
  const std::string temporary = path_.string() + ".attnc-new";
  ::unlink(temporary.c_str()); // of a writer that died
  const int file = ::open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                          isPrivate_ ? kPrivateFile : 0666);
  if (file < 0) refuseWithErrno();
  const llvm::scope_exit cleanup([&] {
    ::close(file);
    ::unlink(temporary.c_str());
  });
  if (struct stat old{}; ::stat(path_.c_str(), &old) == 0)
    ::fchmod(file, old.st_mode & (isPrivate_ ? 0755 : 0777));
  else if (isPrivate_)
    ::fchmod(file, kPrivateFile);
  while (!contents.empty()) {
    const ssize_t written =
        llvm::sys::RetryAfterSignal(-1, ::write, file, contents.data(), contents.size());
    if (written < 0) refuseWithErrno();
    contents.remove_prefix(written);
  }
  if (::fsync(file) != 0 || ::rename(temporary.c_str(), path_.c_str()) != 0) refuseWithErrno();
}

fs::path LockedFile::moveAside(std::string_view suffix) const {
  for (int number = 1;; ++number) {
    const fs::path aside = fmt::format("{}{}-{}", path_.string(), suffix, number);
    if (std::error_code ignored; fs::exists(fs::symlink_status(aside, ignored))) continue;
    if (::rename(path_.c_str(), aside.c_str()) != 0) refuseWithErrno();
    return aside;
  }
}

} // namespace attnc
