// The right to change a file, which one thread or process has at a time. Readers need no lock.
#pragma once

#include <filesystem>
#include <string_view>

namespace attnc {

/// Throws Error with the reason alone.
class LockedFile {
public:
  /// Creates the folder and PATH.lock, and waits for its turn. A link is followed. What is
  /// created gets the umask's permissions, unless it is to be private.
  LockedFile(const std::filesystem::path& path, bool isPrivate);
  LockedFile(const LockedFile&) = delete;
  LockedFile& operator=(const LockedFile&) = delete;
  ~LockedFile();

  void checkReplaceable() const;

  /// The file is whole at every moment, through a crash too, and keeps its permissions,
  /// but that no one else may write a private one.
  void replace(std::string_view contents) const;

  /// Renames it to a name that is free, and gives that.
  [[nodiscard]] std::filesystem::path moveAside(std::string_view suffix) const;

private:
  std::filesystem::path path_;
  bool isPrivate_;
  int lock_ = -1;
};

} // namespace attnc
