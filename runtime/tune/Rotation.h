// Copies of a call's tensors, on which launches take turns so that they miss the L2 cache.
// Overwriting that cache instead would leave it dirty, and charge the next call for writing it
// back.
#pragma once

#include "runtime/launch/Binding.h"
#include "runtime/launch/Launcher.h"

#include <vector>

namespace attnc {

/// Works on the default stream, and needs the device's context to be current. Throws Error.
class Rotation {
public:
  /// It never writes to `given`, whose inputs must outlive it. Of the outputs, only the layout and
  /// alignment count. The first copy reads the caller's own inputs, but for those that are updated.
  Rotation(int device, const Signature& signature, const Binding& given);

  /// Of one copy.
  [[nodiscard]] double bytes() const;
  [[nodiscard]] std::size_t copies() const { return bindings_.size(); }

  /// Adds copies for calls that each touch so many bytes. False if there is no room for enough.
  bool growToMissL2(const Gpu& card, double touchedBytes);

  /// Loads the kernels, and makes room for their workspace.
  void prepare(const Launcher& launcher);

  /// Gives the turn to the first copy, with its updated inputs as they were given, and NaN in its
  /// outputs and the workspace.
  void reset();

  void launch(const Launcher& launcher);

  /// From the lowest element of the first copy's tensor to the highest.
  void download(std::size_t tensor, std::vector<char>& bytes) const;

private:
  void addCopy();
  void initialize(const Binding& copy, std::size_t tensor) const;
  [[nodiscard]] std::size_t bytesOf(std::size_t tensor) const;

  int device_;
  const Signature& signature_;
  Binding given_;
  std::vector<DeviceBuffer> buffers_;
  std::vector<Binding> bindings_;
  DeviceBuffer workspace_;
  std::size_t calls_ = 0;
};

} // namespace attnc
