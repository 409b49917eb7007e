// Marks in the default stream, timed by the GPU's own clock. Needs a current context.
#pragma once

#include "runtime/Driver.h"
#include "runtime/SharedLibrary.h"

#include <vector>

namespace attnc::cli {

class Events {
public:
  /// Only timing needs these, so the library's own table of the driver's functions lacks them.
  explicit Events(std::size_t count) : events_(count) {
    const SharedLibrary library("libcuda.so.1", "update NVIDIA's driver");
    cuda::Result (*create)(Handle* event, unsigned flags) = nullptr;
    library.find("cuEventCreate", create);
    library.find("cuEventRecord", record_);
    library.find("cuEventElapsedTime", elapsed_);
    library.find("cuEventDestroy_v2", destroy_);
    for (Handle& event : events_) cuda::check(create(&event, 0), "create an event");
  }
  Events(const Events&) = delete;
  Events& operator=(const Events&) = delete;
  ~Events() {
    for (Handle event : events_) destroy_(event);
  }

  void record(std::size_t index) const {
    cuda::check(record_(events_[index], nullptr), "record an event");
  }

  /// From an event to the next one. The GPU must have passed both.
  [[nodiscard]] double secondsAfter(std::size_t index) const {
    float milliseconds = 0;
    cuda::check(elapsed_(&milliseconds, events_[index], events_[index + 1]), "read an event");
    return milliseconds / 1e3;
  }

private:
  using Handle = void*;

  std::vector<Handle> events_;
  cuda::Result (*record_)(Handle event, cuda::Stream stream) = nullptr;
  cuda::Result (*elapsed_)(float* milliseconds, Handle start, Handle end) = nullptr;
  cuda::Result (*destroy_)(Handle event) = nullptr;
};

} // namespace attnc::cli
