// The winners of tuning, as one file of JSON. docs/tuning.md has the format, which every later
// release must read. Any number of threads and processes may share a file.
#pragma once

#include "runtime/Target.h"
#include "runtime/bundle/Request.h"

#include <filesystem>

namespace attnc {

struct Winner {
  KernelRequest request; ///< with no schedule of its own
  std::string gpu;
  int capability = 0;
  std::string schedule;
  /// If it must give the default schedule's bits: the compiler under which it did.
  std::optional<std::string> compiler;
  // The rest are for people.
  std::string device, maker;
  double seconds = 0, defaultSeconds = 0;
};

class TuningFile {
public:
  static constexpr int kFormat = 2;

  explicit TuningFile(std::filesystem::path path) : path_(std::move(path)) {}

  /// ATTNC_TUNING, else tuning.json in the cache's folder, which is used only if the cache is.
  static TuningFile fromEnvironment();

  /// Empty where tuning is off.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// The winner with the request's key and the nearest hints. A file or an entry that can't be read
  /// has none, after one notice. Where there is no file, this costs two system calls.
  [[nodiscard]] std::optional<Winner> find(const KernelRequest& request,
                                           const Target& target) const;

  /// Throws Error if store() would, so that no work is spent first.
  void checkWritable() const;

  /// Replaces the entry for the same request and GPU, and keeps all others as they are. A damaged
  /// file is first moved aside. Throws Error, as for a file from a newer release.
  void store(const Winner& winner) const;

private:
  /// Calls `change` with the file locked and read.
  template <typename Change> void withContents(const Change& change) const;

  std::filesystem::path path_;
  bool isDefault_ = false;
};

} // namespace attnc
