// Files that hold code: made for their owner alone, and trusted only if no one else can write them.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <optional>
#include <string>

namespace attnc {

inline constexpr mode_t kPrivateFile = 0600, kPrivateFolder = 0700;

/// Creates the folder and its missing parents with kPrivateFolder, whatever the umask.
std::error_code createPrivateFolders(const std::filesystem::path& folder);

/// Who else, but for root, can change what has this status: "user 1001 owns it". Else nothing.
std::optional<std::string> otherWriters(const std::filesystem::path& path,
                                        const struct stat& status);

} // namespace attnc
