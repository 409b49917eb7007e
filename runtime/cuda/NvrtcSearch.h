// Finds NVRTC 12 or 13 without loading it.
#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>

namespace attnc {

inline constexpr std::array kNvrtcNames{"libnvrtc.so.13", "libnvrtc.so.12"};

/// As 1000 * major + 10 * minor. NVRTC 12.0 can't assemble the backward pass, and up to 12.3 ptxas
/// serializes its wgmma instructions, and MLA's.
inline constexpr int kOldestNvrtc = 12040;

/// Adds a folder to the end of the search.
void addNvrtcFolder(const std::filesystem::path& folder);

/// Looks at ATTNC_NVRTC (a file or a folder; if set, the only place), the libraries already loaded,
/// CUDA_HOME, CUDA_PATH, /usr/local/cuda, LD_LIBRARY_PATH, the system's folders, `nvrtc/` beside
/// libattnc.so, and the added folders. Of those that know the architecture, if one is given, it
/// takes the newest that the driver can run, and the first of equals.
std::optional<std::filesystem::path> findNvrtc(int capability = 0);

/// The first NVRTC that compiles for an architecture, as kOldestNvrtc counts, or 0 if unknown.
int firstNvrtcFor(int capability);

/// Tells one build of a library from another, wherever it lies. Empty if it can't be read.
std::string fingerprintOf(const std::filesystem::path& library);

} // namespace attnc
