// Counts what the application waited for, and tells it of each event. Thread-safe.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>

namespace attnc {

struct Event {
  /// Numbered as in attnc.h.
  enum class Kind : std::uint8_t { Compile, MemoryHit, DiskHit, BundleHit, Failure, BundleLoad };
  static constexpr int kKinds = static_cast<int>(Kind::BundleLoad) + 1;

  Kind kind;
  std::string name;
  double seconds;
};

struct Tally {
  std::uint64_t count = 0;
  double seconds = 0;
};

using EventHandler = std::function<void(const Event& event)>;

void setEventHandler(EventHandler handler);

/// Counts the event, then calls the handler with no lock held.
void report(const Event& event);

Tally tallyOf(Event::Kind kind);

class Stopwatch {
public:
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

} // namespace attnc
