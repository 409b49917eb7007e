// A folder of checksummed entries, which any number of threads and processes may share. They
// hold code, so what it writes is private, and it reads nothing that another user could have
// written.
#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace attnc {

class DiskCache {
public:
  static constexpr std::uint64_t kDefaultCapacity = std::uint64_t{1} << 30;

  struct Entry {
    std::string key;
    std::string description; ///< one line; "damaged" if it can't be read
    std::uint64_t bytes = 0;
    std::int64_t lastUsed = 0; ///< seconds since 1970
  };

  DiskCache(std::filesystem::path folder, std::uint64_t capacity);

  /// In ATTNC_CACHE_DIR, else the XDG cache folder, and capped at ATTNC_CACHE_SIZE (bytes, or with
  /// K, M or G). Throws Error for a size that can't be read.
  static DiskCache fromEnvironment();

  /// A key that differs wherever a part does.
  static std::string keyOf(std::initializer_list<std::string_view> parts);

  /// Empty where the environment names no home.
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::uint64_t capacity() const { return capacity_; }

  /// Nothing, for an entry that is missing, damaged or not private.
  [[nodiscard]] std::optional<std::string> load(const std::string& key) const;

  /// Publishes an entry by rename, then evicts the least recently used down to the capacity. A
  /// folder that can't be written is no error: it gets one notice in a process.
  void store(const std::string& key, std::string_view description, std::string_view payload) const;

  /// Keeps CUDA as a plain file in `sources`, where a profiler can read it, and gives its name.
  [[nodiscard]] std::string storeSource(std::string_view cuda) const;

  /// Most recently used first.
  [[nodiscard]] std::vector<Entry> list() const;

  /// Removes attnc's own files and no others. Returns the number of entries. Throws Error.
  std::size_t clear() const; // NOLINT(modernize-use-nodiscard)

  /// Why the folder isn't used, and the way out, if another user owns it or can write in it.
  [[nodiscard]] std::optional<std::string> trustProblem() const;

  /// Whether there is no such problem. One gets one notice in a process.
  [[nodiscard]] bool isTrusted() const;

  /// Why a file can't be written there, if it can't. Creates the folder.
  [[nodiscard]] std::optional<std::string> writeProblem() const;

private:
  void evict() const;

  std::filesystem::path folder_;
  std::uint64_t capacity_;
};

} // namespace attnc
