// Reading and writing the user's files. `-` is standard input or output.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace attnc::cli {

/// What to call a file in a message.
std::string displayName(const std::string& path);

/// Reads a text file or a pipe, as UTF-8 with no byte-order mark and `\n` line ends; UTF-16 with a
/// mark is converted. Stops as soon as it has seen more than `limit` bytes. `what` names the kind
/// of file, as in "a graph".
std::string readText(const std::string& path, std::size_t limit, std::string_view what);

/// Whether `path` is `-`, or another name for standard output.
bool isStandardOutput(const std::string& path);

/// Refuses a path that writeOutput can't write, so that no work is spent first.
void checkOutput(const std::string& path, bool binary);

/// Writes `pieces` one after another. A regular file appears whole, by rename, or is left as it
/// was. A device or a pipe is written in place.
void writeOutput(const std::string& path, std::span<const std::string_view> pieces);

inline void writeOutput(const std::string& path, std::string_view contents) {
  writeOutput(path, std::span(&contents, 1));
}

struct OutputFile {
  std::string path;
  std::string contents;
};

/// Writes regular files that belong together. None is replaced until all are written.
void writeTogether(std::span<const OutputFile> files);

} // namespace attnc::cli
