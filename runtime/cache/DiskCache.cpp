// An entry is the file KEY.attnc: a line with the format and a checksum, a line that describes the
// entry, then the payload. Its modification time is the time of its last use.
#include "runtime/cache/DiskCache.h"

#include "compiler/Refuse.h"
#include "runtime/Environment.h"
#include "runtime/Notice.h"
#include "runtime/cache/Privacy.h"

#include <fmt/format.h>
#include <llvm/ADT/ScopeExit.h>
#include <llvm/ADT/SmallString.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/BLAKE3.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/raw_ostream.h>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <fstream>
#include <utility>

namespace attnc {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormat = "attnc-cache 1 ";
constexpr std::string_view kSuffix = ".attnc";
constexpr std::string_view kTemporarySuffix = ".attnc.tmp-";
constexpr std::string_view kSources = "sources";
constexpr std::string_view kSourceSuffix = ".attnc.cu";
constexpr std::size_t kKeyBytes = 16;
constexpr std::size_t kKeyLength = 2 * kKeyBytes;
constexpr std::size_t kHeaderLength = kFormat.size() + kKeyLength + 1;
/// A temporary file this old was left by a process that died.
constexpr std::chrono::minutes kAbandonedAfter{10};

struct File {
  fs::path path;
  bool isTemporary = false;
  std::uint64_t bytes = 0;
  llvm::sys::TimePoint<> modified;
};

/// attnc's own files, the newest first.
std::vector<File> scan(const fs::path& folder) {
  std::vector<File> files;
  std::error_code error;
  for (fs::directory_iterator at(folder, error), end; !error && at != end; at.increment(error)) {
    const std::string name = at->path().filename().string();
    if (name.find_first_not_of("0123456789abcdef") != kKeyLength) continue;
    const std::string_view suffix = std::string_view(name).substr(kKeyLength);
    const bool isTemporary = suffix.starts_with(kTemporarySuffix);
    llvm::sys::fs::file_status status;
    if ((suffix == kSuffix || isTemporary) && !llvm::sys::fs::status(at->path().string(), status) &&
        is_regular_file(status))
      files.push_back(
          {at->path(), isTemporary, status.getSize(), status.getLastModificationTime()});
  }
  std::ranges::sort(files, std::greater(), &File::modified);
  return files;
}

std::string headerOf(std::string_view key, std::string_view body) {
  return fmt::format("{}{}\n", kFormat, DiskCache::keyOf({key, body}));
}

std::string descriptionOf(const fs::path& path) {
  std::array<char, 512> head{};
  std::ifstream(path, std::ios::binary).read(head.data(), head.size() - 1);
  const llvm::StringRef text(head.data());
  if (!text.starts_with(kFormat)) return "damaged";
  return text.substr(kHeaderLength).take_while(llvm::isPrint).str();
}

/// The checks are on the open file, so it doesn't matter who can rename the folders above it.
std::optional<std::string> readPrivate(const fs::path& path) {
  const int file = ::open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  if (file < 0) return std::nullopt;
  const llvm::scope_exit cleanup([&] { ::close(file); });
  struct stat status{};
  if (::fstat(file, &status) != 0 || !S_ISREG(status.st_mode) || otherWriters(path, status))
    return std::nullopt;
  // A volatile file is read rather than mapped, so truncating it can't fault.
  const auto contents = llvm::MemoryBuffer::getOpenFile(file, path.string(), status.st_size,
                                                        /*RequiresNullTerminator=*/true,
                                                        /*IsVolatile=*/true);
  return contents ? std::optional((*contents)->getBuffer().str()) : std::nullopt;
}

std::optional<std::string> trustProblemOf(const fs::path& folder) {
  struct stat status{};
  if (::stat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode)) return std::nullopt;
  const std::optional<std::string> writers = otherWriters(folder, status);
  if (!writers) return std::nullopt;
  // A sticky folder, such as /tmp, is meant to be shared.
  const bool isOurs = status.st_uid == ::geteuid() && (status.st_mode & S_ISVTX) == 0;
  return fmt::format("the cache holds code, and {} isn't used since {}; {}set ATTNC_CACHE_DIR to a "
                     "folder of your own",
                     folder.string(), *writers,
                     isOurs ? fmt::format("run `chmod 700 {}`, or ", folder.string()) : "");
}

/// Writes a temporary file, and then renames it to `name`, or with no name removes it.
std::error_code publish(const fs::path& folder, const std::optional<std::string>& name,
                        std::string_view contents) {
  std::error_code error = createPrivateFolders(folder);
  if (error) return error;
  if (trustProblemOf(folder)) return std::make_error_code(std::errc::operation_not_permitted);
  const std::string key = name ? name->substr(0, kKeyLength) : std::string(kKeyLength, '0');
  llvm::SmallString<16> unique;
  llvm::sys::fs::createUniquePath("%%%%%%%%%%%%", unique, /*MakeAbsolute=*/false);
  const fs::path temporary = folder / (key + std::string(kTemporarySuffix) + unique.c_str());
  const int file = ::open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kPrivateFile);
  if (file < 0) return {errno, std::generic_category()};
  ::fchmod(file, kPrivateFile); // a umask may take the owner's rights too
  llvm::raw_fd_ostream stream(file, /*shouldClose=*/true);
  stream << contents;
  stream.close();
  error = stream.error();
  stream.clear_error(); // else its destructor aborts
  if (!error && name) fs::rename(temporary, folder / *name, error);
  std::error_code ignored;
  fs::remove(temporary, ignored);
  return error;
}

std::optional<std::string> problemOf(const fs::path& folder, const std::optional<std::string>& name,
                                     std::string_view contents) {
  if (folder.empty()) return "none of ATTNC_CACHE_DIR, XDG_CACHE_HOME and HOME is set";
  if (const std::error_code error = publish(folder, name, contents))
    return fmt::format("{}: {}", folder.string(), error.message());
  return std::nullopt;
}

fs::path folderFromEnvironment() {
  if (fs::path chosen = environment("ATTNC_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const fs::path xdg = environment("XDG_CACHE_HOME"); xdg.is_absolute()) return xdg / "attnc";
  if (const fs::path home = environment("HOME"); !home.empty()) return home / ".cache" / "attnc";
  return {};
}

std::uint64_t capacityFromEnvironment() {
  const std::string_view variable = environment("ATTNC_CACHE_SIZE");
  if (variable.empty()) return DiskCache::kDefaultCapacity;
  llvm::StringRef text = llvm::StringRef(variable).trim();
  std::uint64_t count = 0;
  const bool isNumber = !text.consumeInteger(10, count);
  text = text.ltrim();
  int shift = 0;
  for (const auto& [unit, bits] : {std::pair("k", 10), std::pair("m", 20), std::pair("g", 30)})
    if (shift == 0 && text.consume_front_insensitive(unit)) shift = bits;
  const bool isUnit =
      text.empty() || text.equals_insensitive("b") || (shift != 0 && text.equals_insensitive("ib"));
  if (!isNumber || !isUnit || count > (UINT64_MAX >> shift))
    refuse("ATTNC_CACHE_SIZE is '{}'; use a whole number of bytes, or one with K, "
           "M or G, such as 500M",
           variable);
  return count << shift;
}

} // namespace

DiskCache::DiskCache(fs::path folder, std::uint64_t capacity)
    : folder_(std::move(folder)), capacity_(capacity) {}

DiskCache DiskCache::fromEnvironment() {
  return {folderFromEnvironment(), capacityFromEnvironment()};
}

std::string DiskCache::keyOf(std::initializer_list<std::string_view> parts) {
  llvm::BLAKE3 hash;
  for (const std::string_view part : parts) {
    hash.update(fmt::format("{}:", part.size()));
    hash.update(llvm::StringRef(part));
  }
  return llvm::toHex(hash.final<kKeyBytes>(), /*LowerCase=*/true);
}

std::optional<std::string> DiskCache::load(const std::string& key) const {
  const std::string path = (folder_ / key).string() + std::string(kSuffix);
  const std::optional<std::string> file =
      folder_.empty() || !isTrusted() ? std::nullopt : readPrivate(path);
  if (!file) return std::nullopt;
  const llvm::StringRef contents = *file;
  const llvm::StringRef body = contents.substr(kHeaderLength);
  if (!contents.starts_with(headerOf(key, body))) return std::nullopt;
  utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  return body.split('\n').second.str();
}

void DiskCache::store(const std::string& key, std::string_view description,
                      std::string_view payload) const {
  if (capacity_ == 0 || !isTrusted()) return;
  const std::string body =
      fmt::format("{}\n{}", llvm::StringRef(description).take_while(llvm::isPrint).str(), payload);
  const std::optional<std::string> problem =
      problemOf(folder_, key + std::string(kSuffix), headerOf(key, body) + body);
  evict();
  static std::atomic_flag reported;
  if (problem && !reported.test_and_set())
    notice(fmt::format("the cache isn't writable ({}), so kernels run from memory and are compiled "
                       "again in each process; set ATTNC_CACHE_DIR to a writable folder",
                       *problem));
}

std::string DiskCache::storeSource(std::string_view cuda) const {
  std::string name = keyOf({cuda}) + std::string(kSourceSuffix);
  const fs::path path = folder_ / kSources / name;
  if (folder_.empty() || !isTrusted() ||
      (readPrivate(path) != cuda && publish(path.parent_path(), name, cuda)))
    notice(fmt::format("can't write {}, so a profiler will show lines but no source; set "
                       "ATTNC_CACHE_DIR to a writable folder",
                       path.string()));
  return name;
}

void DiskCache::evict() const {
  const auto abandoned = std::chrono::system_clock::now() - kAbandonedAfter;
  std::uint64_t total = 0;
  for (const File& file : scan(folder_)) {
    if (!file.isTemporary && file.bytes <= capacity_) total += file.bytes;
    const bool goes =
        file.isTemporary ? file.modified < abandoned : std::max(total, file.bytes) > capacity_;
    std::error_code ignored;
    if (goes) fs::remove(file.path, ignored);
  }
}

std::vector<DiskCache::Entry> DiskCache::list() const {
  std::vector<Entry> entries;
  for (const File& file : scan(folder_))
    if (!file.isTemporary)
      entries.push_back({file.path.stem().string(), descriptionOf(file.path), file.bytes,
                         llvm::sys::toTimeT(file.modified)});
  return entries;
}

std::size_t DiskCache::clear() const {
  std::size_t count = 0;
  for (const File& file : scan(folder_)) {
    std::error_code error;
    if (fs::remove(file.path, error) && !file.isTemporary) ++count;
    if (error)
      throw Error(Error::Kind::Unavailable,
                  fmt::format("can't remove {}: {}; check the folder's permissions",
                              file.path.string(), error.message()));
  }
  std::error_code error;
  for (fs::directory_iterator at(folder_ / kSources, error), end; !error && at != end;
       at.increment(error))
    if (at->path().string().ends_with(kSourceSuffix)) fs::remove(at->path(), error);
  return count;
}

std::optional<std::string> DiskCache::trustProblem() const { return trustProblemOf(folder_); }

bool DiskCache::isTrusted() const {
  const std::optional<std::string> problem = trustProblem();
  if (problem)
    noticeOnce(
        *problem +
        ". Until then, each process compiles its kernels anew, and ignores a tuning file there");
  return !problem;
}

std::optional<std::string> DiskCache::writeProblem() const {
  return problemOf(folder_, std::nullopt, kFormat);
}

} // namespace attnc
