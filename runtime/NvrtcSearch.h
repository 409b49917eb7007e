// Finds NVRTC 12 or 13 without loading it.
#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>

namespace attnc {

inline constexpr std::array kNvrtcNames{"libnvrtc.so.13", "libnvrtc.so.12"};

/// Adds a folder to the end of the search.
void addNvrtcFolder(const std::filesystem::path& folder);

/// Looks at ATTNC_NVRTC (a file or a folder; if set, the only place), the libraries already loaded,
/// CUDA_HOME, CUDA_PATH, /usr/local/cuda, LD_LIBRARY_PATH, the system's folders, `nvrtc/` beside
/// libattnc.so, and the added folders.
std::optional<std::filesystem::path> findNvrtc();

/// Tells one build of a library from another, wherever it lies. Empty if it can't be read.
std::string fingerprintOf(const std::filesystem::path& library);

} // namespace attnc
