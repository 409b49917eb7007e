// The safetensors format: an 8-byte length, a JSON header of that length, then the tensors' bytes.
#pragma once

#include "tools/attnc/inputs/HostTensor.h"

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace llvm {
class MemoryBuffer;
}

namespace attnc::cli {

inline constexpr std::size_t kMaxSafetensorsHeaderBytes = std::size_t{4} << 20;

/// A mapped file whose header has been checked.
class SafetensorsFile {
public:
  struct Entry {
    std::string type; ///< as the file spells it
    Shape shape;
    std::string_view bytes;
  };

  explicit SafetensorsFile(std::string path);
  ~SafetensorsFile();

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const std::map<std::string, Entry>& entries() const { return entries_; }

  // Each of these throws if there is no such tensor, or if its type is none of attnc's.
  [[nodiscard]] const Shape& shapeOf(const std::string& name) const { return find(name).shape; }
  [[nodiscard]] DType typeOf(const std::string& name) const;
  [[nodiscard]] HostTensor load(const std::string& name) const;

private:
  void readHeader();
  [[nodiscard]] const Entry& find(const std::string& name) const;

  std::string path_;
  std::unique_ptr<llvm::MemoryBuffer> buffer_;
  std::map<std::string, Entry> entries_;
};

void writeSafetensors(const std::string& path, std::span<const HostTensor> tensors);

} // namespace attnc::cli
