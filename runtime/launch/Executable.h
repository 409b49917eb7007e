// A graph that is ready to run, on GPUs or on the interpreter.
#pragma once

#include "runtime/bundle/Request.h"
#include "runtime/launch/Binding.h"

#include <memory>
#include <string>
#include <string_view>

namespace attnc {

/// Any number of threads may use one at once. Throws Error.
class Executable {
public:
  struct Source {
    KernelRequest request;
    std::string_view text; ///< the request's IR
    std::string_view fileName;
    std::string_view gpu; ///< as requestedGpu takes it
    bool lineInfo = false;
  };

  /// Touches neither the driver nor NVRTC.
  static std::shared_ptr<const Executable> forCpu(const Source& source);
  static std::shared_ptr<const Executable> forDevice(const Source& source, int device);

  virtual ~Executable() = default;

  [[nodiscard]] virtual bool runsOnCpu() const = 0;
  [[nodiscard]] virtual const Signature& signature() const = 0;
  [[nodiscard]] virtual std::size_t workspaceBytes(const Binding& binding) const = 0;
  virtual void run(int device, const Binding& binding, void* workspace, std::size_t workspaceBytes,
                   void* stream) const = 0;
};

} // namespace attnc
