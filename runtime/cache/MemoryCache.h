// Values by key. Threads that want the same value wait for one of them to make it.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

namespace attnc {

template <typename Value> class MemoryCache {
public:
  /// A cache that outgrows this starts again. Values in use live on.
  static constexpr std::size_t kCapacity = 512;

  /// `make` returns a Value. If it throws, nothing is kept.
  template <typename Make> std::shared_ptr<const Value> get(const std::string& key, Make make) {
    const std::shared_ptr<Slot> slot = slotFor(key);
    const std::scoped_lock lock(slot->mutex);
    if (!slot->value) slot->value = std::make_shared<const Value>(make());
    return slot->value;
  }

private:
  struct Slot {
    std::mutex mutex;
    std::shared_ptr<const Value> value;
  };

  std::shared_ptr<Slot> slotFor(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    if (slots_.size() >= kCapacity && !slots_.contains(key)) slots_.clear();
    std::shared_ptr<Slot>& slot = slots_[key];
    if (!slot) slot = std::make_shared<Slot>();
    return slot;
  }

  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<Slot>> slots_;
};

} // namespace attnc
