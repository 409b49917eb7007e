#include "runtime/cuda/NvrtcSearch.h"

#include "runtime/Environment.h"
#include "runtime/cache/DiskCache.h"
#include "runtime/cuda/Device.h"
#include "runtime/cuda/SharedLibrary.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <fstream>
#include <mutex>
#include <tuple>
#include <vector>

namespace attnc {
namespace {

namespace fs = std::filesystem;

constexpr int kLastMinor = 19;

std::mutex addedMutex;
std::vector<fs::path> addedFolders;

bool isFile(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

struct Found {
  fs::path path;
  int version = 0;
};

/// Loading a library to ask it would cost a warm start more than all the rest. A toolkit links to
/// libnvrtc.so.12.8.93, and PyPI's package has libnvrtc-builtins.so.12.8 beside libnvrtc.so.12.
int versionOf(const fs::path& library, int major) {
  std::error_code ignored;
  const fs::path file = fs::canonical(library, ignored);
  const std::string name = file.filename().string();
  llvm::StringRef rest = llvm::StringRef(name).split(fmt::format(".so.{}.", major)).second;
  if (unsigned minor = 0; !rest.consumeInteger(10, minor) && minor <= kLastMinor)
    return 1000 * major + 10 * static_cast<int>(minor);
  for (int minor = kLastMinor; minor > 0; --minor)
    if (isFile(file.parent_path() / fmt::format("libnvrtc-builtins.so.{}.{}", major, minor)))
      return 1000 * major + 10 * minor;
  return 1000 * major;
}

int majorOf(llvm::StringRef name) { return std::stoi(name.rsplit('.').second.str()); }

void addThoseIn(std::vector<Found>& all, const fs::path& folder) {
  for (const char* name : kNvrtcNames)
    if (isFile(folder / name))
      all.push_back({folder / name, versionOf(folder / name, majorOf(name))});
}

void addLoaded(std::vector<Found>& all) {
  for (const char* name : kNvrtcNames) {
    void* handle = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    if (handle == nullptr) continue;
    const fs::path path = libraryHolding(dlsym(handle, "nvrtcVersion"));
    dlclose(handle);
    if (!path.empty()) all.push_back({path, versionOf(path, majorOf(name))});
  }
}

/// A cubin runs on every driver of its major version, and on newer ones.
bool suitsDriver(int version) {
  try {
    return !driverMismatch(version);
  } catch (const Error&) {
    return true; // there is none to suit
  }
}

bool knows(int version, int capability) {
  return version >= firstNvrtcFor(capability) && (capability != 101 || version < 13000);
}

std::optional<fs::path> bestOf(const std::vector<Found>& all, int capability) {
  if (all.empty()) return std::nullopt;
  // The driver is loaded only where it decides.
  const bool isMixed = std::ranges::any_of(
      all, [&](const Found& found) { return found.version / 1000 != all[0].version / 1000; });
  const auto rankOf = [&](const Found& found) {
    return std::tuple(found.version >= kOldestNvrtc, knows(found.version, capability),
                      !isMixed || suitsDriver(found.version), found.version);
  };
  return std::ranges::max_element(all, {}, rankOf)->path;
}

std::vector<fs::path> searchedFolders() {
  std::vector<fs::path> folders;
  for (const fs::path toolkit :
       {environment("CUDA_HOME"), environment("CUDA_PATH"), std::string_view("/usr/local/cuda")})
    if (!toolkit.empty()) folders.insert(folders.end(), {toolkit / "lib64", toolkit / "lib"});
  for (const llvm::StringRef folder : llvm::split(environment("LD_LIBRARY_PATH"), ':'))
    if (!folder.empty()) folders.emplace_back(folder.str());
  folders.insert(folders.end(), {"/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu",
                                 "/usr/lib64", "/usr/lib"});

  // This code lies in lib/libattnc.so, or in a program in bin/.
  std::error_code ignored;
  for (const fs::path& self : {fs::path(libraryHolding(reinterpret_cast<void*>(&findNvrtc))),
                               fs::read_symlink("/proc/self/exe", ignored)})
    if (self.has_parent_path())
      folders.insert(folders.end(),
                     {self.parent_path() / "nvrtc", self.parent_path() / "../lib/nvrtc"});

  const std::scoped_lock lock(addedMutex);
  folders.insert(folders.end(), addedFolders.begin(), addedFolders.end());
  return folders;
}

} // namespace

void addNvrtcFolder(const fs::path& folder) {
  const std::scoped_lock lock(addedMutex);
  if (std::ranges::find(addedFolders, folder) == addedFolders.end()) addedFolders.push_back(folder);
}

std::optional<fs::path> findNvrtc(int capability) {
  std::vector<Found> all;
  if (const fs::path chosen = environment("ATTNC_NVRTC"); !chosen.empty()) {
    if (isFile(chosen)) return fs::absolute(chosen);
    addThoseIn(all, chosen);
  } else {
    addLoaded(all);
    for (const fs::path& folder : searchedFolders()) addThoseIn(all, folder);
  }
  return bestOf(all, capability);
}

int firstNvrtcFor(int capability) {
  switch (capability) {
  case 100:
  case 101:
  case 120: return 12080;
  case 103:
  case 121: return 12090;
  case 88:
  case 110: return 13000;
  default: return 0;
  }
}

std::string fingerprintOf(const fs::path& library) {
  // The first page holds the sizes of the segments, and the linker's build id.
  std::string head(4096, '\0');
  std::error_code error;
  const std::uintmax_t size = fs::file_size(library, error);
  if (error) return {};
  std::ifstream(library, std::ios::binary).read(head.data(), std::ssize(head));
  return DiskCache::keyOf({std::to_string(size), head});
}

} // namespace attnc
