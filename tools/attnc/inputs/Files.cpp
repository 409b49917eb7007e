#include "tools/attnc/inputs/Files.h"

#include "tools/attnc/report/Messages.h"

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/ScopeExit.h>
#include <llvm/Support/ConvertUTF.h>
#include <llvm/Support/FileSystem.h>

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <list>
#include <set>

namespace attnc::cli {
namespace {

namespace fs = std::filesystem;

std::string asUtf8(std::string bytes, const std::string& path) {
  const llvm::ArrayRef<char> raw(bytes.data(), bytes.size());
  if (llvm::hasUTF16ByteOrderMark(raw)) {
    std::string converted;
    if (bytes.size() % 2 != 0 || !llvm::convertUTF16ToUTF8String(raw, converted))
      refuse("{} is broken UTF-16; save it as UTF-8", displayName(path));
    bytes = std::move(converted);
  }
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  while (bytes.starts_with(kMark)) bytes.erase(0, kMark.size());
  return bytes;
}

std::string withUnixLineEnds(std::string_view text) {
  std::string result;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text.substr(at, 2) != "\r\n") result += text[at] == '\r' ? '\n' : text[at];
  }
  return result;
}

[[noreturn]] void refuseToWrite(const std::string& path, std::string_view reason) {
  if (path == "-") refuse("can't write to standard output: {}", reason);
  refuse("can't write {}: {}; choose another path", path, reason);
}

/// Returns errno, or 0.
int writeAll(int file, std::span<const std::string_view> pieces) {
  for (std::string_view rest : pieces) {
    while (!rest.empty()) {
      const ssize_t count = ::write(file, rest.data(), rest.size());
      if (count < 0 && errno != EINTR) return errno;
      if (count > 0) rest.remove_prefix(count);
    }
  }
  return 0;
}

struct Destination {
  fs::path path; ///< with links followed, so that a rename replaces the file and not the link
  bool inPlace = false; ///< a device, a pipe, or a file that is open already, as /dev/stdout is
};

Destination destinationOf(const std::string& name) {
  constexpr int kMaxLinks = 40;
  std::error_code error;
  fs::path path = name;
  for (int links = 0; fs::is_symlink(path, error); ++links) {
    if (links == kMaxLinks) refuseToWrite(name, std::strerror(ELOOP));
    if (fs::canonical(path.parent_path(), error).string().starts_with("/proc/"))
      return {path, true};
    path = path.parent_path() / fs::read_symlink(path, error);
  }
  if (fs::is_directory(path, error)) refuseToWrite(name, "it is a folder");
  return {path, fs::is_other(path, error)};
}

fs::path folderOf(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

/// A file's new contents, which are removed unless they take its place.
class Replacement {
public:
  Replacement(std::string name, fs::path path)
      : name_(std::move(name)), path_(std::move(path)), file_(create()) {}
  ~Replacement() { llvm::consumeError(isInPlace_ ? file_.keep() : file_.discard()); }

  void write(std::span<const std::string_view> pieces) const {
    if (const auto permissions = llvm::sys::fs::getPermissions(path_.string()))
      std::ignore = llvm::sys::fs::setPermissions(file_.FD, *permissions);
    int failure = writeAll(file_.FD, pieces);
    if (failure == 0 && ::fsync(file_.FD) != 0 && errno != EINVAL) failure = errno;
    if (failure != 0) refuseToWrite(name_, std::strerror(failure));
  }

  void putInPlace() {
    isInPlace_ = ::rename(file_.TmpName.c_str(), path_.c_str()) == 0;
    if (!isInPlace_) refuseToWrite(name_, std::strerror(errno));
  }

private:
  /// A TempFile is also removed when a signal ends the process.
  [[nodiscard]] llvm::sys::fs::TempFile create() const {
    auto file = llvm::sys::fs::TempFile::create((folderOf(path_) / ".attnc-%%%%%%%%%%").string());
    if (!file) refuseToWrite(name_, llvm::toString(file.takeError()));
    return std::move(*file);
  }

  std::string name_;
  fs::path path_;
  llvm::sys::fs::TempFile file_;
  bool isInPlace_ = false;
};

} // namespace

std::string displayName(const std::string& path) { return path == "-" ? "<stdin>" : path; }

std::string readText(const std::string& path, std::size_t limit, std::string_view what) {
  const int file = path == "-" ? ::dup(STDIN_FILENO) : ::open(path.c_str(), O_RDONLY);
  const auto fail = [&] {
    refuse("can't read {}: {}; give the path of {}", displayName(path), std::strerror(errno), what);
  };
  if (file < 0) fail();
  const llvm::scope_exit closer([&] { ::close(file); });

  std::string bytes(limit + 1, '\0');
  std::size_t size = 0;
  while (const ssize_t count = ::read(file, &bytes[size], bytes.size() - size)) {
    if (count < 0 && errno != EINTR) fail();
    if (count > 0) size += count;
    if (size > limit)
      refuse("{} is larger than the limit of {} for {}; is it the right file?", displayName(path),
             formatBytes(limit), what);
  }
  bytes.resize(size);

  std::string text = withUnixLineEnds(asUtf8(std::move(bytes), path));
  if (text.find('\0') != std::string::npos)
    refuse("{} is not text; give {}, saved as UTF-8", displayName(path), what);
  if (text.find_first_not_of(" \t\n") == std::string::npos)
    refuse("{} is empty; give {}", displayName(path), what);
  return text;
}

bool isStandardOutput(const std::string& path) {
  llvm::sys::fs::file_status named;
  llvm::sys::fs::file_status standard;
  return path == "-" ||
         (!llvm::sys::fs::status(path, named) && !llvm::sys::fs::status(STDOUT_FILENO, standard) &&
          llvm::sys::fs::equivalent(named, standard));
}

void checkOutput(const std::string& path, bool binary) {
  if (path.empty()) refuse("the output's name is empty; give a path, or - for standard output");
  if (binary && isStandardOutput(path) && ::isatty(STDOUT_FILENO) != 0)
    refuse("binary output isn't written to a terminal; add -o FILE, or redirect it");
  if (path == "-") return;
  const Destination destination = destinationOf(path);
  if (::access(destination.path.c_str(), W_OK) != 0 && errno != ENOENT)
    refuseToWrite(path, std::strerror(errno));
  if (!destination.inPlace && ::access(folderOf(destination.path).c_str(), W_OK) != 0)
    refuseToWrite(path, errno == ENOENT ? "its folder doesn't exist" : std::strerror(errno));
}

void writeOutput(const std::string& path, std::span<const std::string_view> pieces) {
  int failure = 0;
  if (path == "-") {
    failure = writeAll(STDOUT_FILENO, pieces);
  } else if (const Destination destination = destinationOf(path); destination.inPlace) {
    const int file = ::open(path.c_str(), O_WRONLY | O_APPEND);
    failure = file < 0 ? errno : writeAll(file, pieces);
    if (file >= 0) ::close(file);
  } else {
    Replacement replacement(path, destination.path);
    replacement.write(pieces);
    replacement.putInPlace();
  }
  if (failure != 0) refuseToWrite(path, std::strerror(failure));
}

void writeTogether(std::span<const OutputFile> files) {
  std::list<Replacement> replacements;
  std::set<fs::path> places;
  for (const auto& [path, contents] : files) {
    const Destination destination = destinationOf(path);
    if (destination.inPlace) refuseToWrite(path, "it is no regular file");
    std::error_code error;
    const fs::path place = fs::weakly_canonical(fs::absolute(destination.path, error), error);
    if (error) refuseToWrite(path, error.message());
    if (!places.insert(place).second) refuseToWrite(path, "two of the outputs would be this file");
    const std::string_view piece = contents;
    replacements.emplace_back(path, destination.path).write({&piece, 1});
  }
  for (Replacement& replacement : replacements) replacement.putInPlace();
}

} // namespace attnc::cli
