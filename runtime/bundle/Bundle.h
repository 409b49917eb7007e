// Precompiled kernels in one file. docs/deployment.md has the format, which every later release
// must read.
#pragma once

#include "runtime/bundle/Request.h"
#include "runtime/cache/Compile.h"

#include <span>

namespace attnc {

/// Never changes, so any number of threads may use one at once. Throws Error, naming the file.
class Bundle {
public:
  static constexpr std::uint64_t kFormat = 1;

  struct Kernel {
    KernelRequest request;
    std::string key; ///< the request's, as this release works it out
    std::string gpu;
    int capability = 0;
    int nvrtcVersion = 0; ///< as in Binary
    bool hasLineInfo = false;
    std::string_view plan, cubin;
  };

  static std::shared_ptr<const Bundle> read(const std::string& path);

  /// Checks the whole file's checksum and reads its index. `name` is for messages.
  Bundle(std::string bytes, std::string name);
  Bundle(const Bundle&) = delete;
  Bundle& operator=(const Bundle&) = delete;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::string& maker() const { return maker_; } ///< attnc's version
  [[nodiscard]] std::uint64_t format() const;
  [[nodiscard]] std::size_t size() const { return bytes_.size(); }
  [[nodiscard]] const std::vector<Kernel>& kernels() const { return kernels_; }

  /// Plans are read only when wanted, so that a large bundle opens quickly.
  [[nodiscard]] Plan planOf(const Kernel& kernel) const;

private:
  void readIndex();

  std::string bytes_;
  std::string name_;
  std::string maker_;
  std::vector<Kernel> kernels_;
};

struct BundledKernel {
  KernelRequest request;
  Compiled compiled;
  bool hasLineInfo = false;
};

/// The file's bytes, which don't depend on the order of `kernels` or on repeats among them.
std::string writeBundle(std::span<const BundledKernel> kernels, std::string_view maker);

/// A whole file from its body: the index, a line end, and the blobs.
std::string sealBundle(std::string_view body);

/// Whether the file starts as a bundle does.
bool isBundle(const std::string& path);

} // namespace attnc
