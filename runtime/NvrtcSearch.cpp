#include "runtime/NvrtcSearch.h"

#include "runtime/DiskCache.h"
#include "runtime/Environment.h"
#include "runtime/SharedLibrary.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <fstream>
#include <mutex>
#include <vector>

namespace attnc {
namespace {

namespace fs = std::filesystem;

std::mutex addedMutex;
std::vector<fs::path> addedFolders;

bool isFile(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

std::optional<fs::path> findIn(const fs::path& folder) {
  for (const char* name : kNvrtcNames)
    if (isFile(folder / name)) return folder / name;
  return std::nullopt;
}

std::optional<fs::path> findLoaded() {
  for (const char* name : kNvrtcNames) {
    void* handle = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    if (handle == nullptr) continue;
    fs::path path = libraryHolding(dlsym(handle, "nvrtcVersion"));
    dlclose(handle);
    if (!path.empty()) return path;
  }
  return std::nullopt;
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

std::optional<fs::path> findNvrtc() {
  if (const fs::path chosen = environment("ATTNC_NVRTC"); !chosen.empty())
    return isFile(chosen) ? fs::absolute(chosen) : findIn(chosen);
  if (auto loaded = findLoaded()) return loaded;
  for (const fs::path& folder : searchedFolders())
    if (auto found = findIn(folder)) return found;
  return std::nullopt;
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
