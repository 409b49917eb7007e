#include "runtime/cache/Privacy.h"

#include <fmt/format.h>

#include <grp.h>
#include <pwd.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string_view>

namespace attnc {
namespace {

namespace fs = std::filesystem;

/// Many systems give each user a group of the same name and no other member, and then a umask of
/// 002. Root's group is no such one: containers put all their users in it.
bool isOwnGroup(gid_t id) {
  std::array<char, 4096> userText{}, groupText{};
  passwd user{}, *foundUser = nullptr;
  group members{}, *foundGroup = nullptr;
  ::getpwuid_r(::geteuid(), &user, userText.data(), userText.size(), &foundUser);
  ::getgrgid_r(id, &members, groupText.data(), groupText.size(), &foundGroup);
  if (id == 0 || foundUser == nullptr || foundGroup == nullptr || user.pw_gid != id) return false;
  const std::string_view name = user.pw_name;
  for (char** member = members.gr_mem; *member != nullptr; ++member)
    if (name != *member) return false;
  return name == members.gr_name;
}

/// The group's bits are then the most that any user in that list may do.
bool hasAccessList(const fs::path& path) {
  return ::getxattr(path.c_str(), "system.posix_acl_access", nullptr, 0) > 0;
}

} // namespace

std::error_code createPrivateFolders(const fs::path& folder) {
  std::error_code error;
  if (folder.empty() || fs::is_directory(folder, error)) return {};
  if (folder.has_relative_path())
    if ((error = createPrivateFolders(folder.parent_path()))) return error;
  if (::mkdir(folder.c_str(), kPrivateFolder) == 0) {
    ::chmod(folder.c_str(), kPrivateFolder); // a umask may take the owner's rights too
    return {};
  }
  const int failure = errno == EEXIST ? ENOTDIR : errno;
  return fs::is_directory(folder, error) ? std::error_code()
                                         : std::error_code(failure, std::generic_category());
}

std::optional<std::string> otherWriters(const fs::path& path, const struct stat& status) {
  if (status.st_uid != ::geteuid() && status.st_uid != 0)
    return fmt::format("another user ({}) owns it", status.st_uid);
  if ((status.st_mode & S_IWOTH) != 0) return "every user can write in it";
  if ((status.st_mode & S_IWGRP) != 0 && (!isOwnGroup(status.st_gid) || hasAccessList(path)))
    return fmt::format("its group ({}) can write in it", status.st_gid);
  return std::nullopt;
}

} // namespace attnc
