#include "runtime/Monitor.h"

#include <array>
#include <mutex>
#include <utility>

namespace attnc {
namespace {

std::mutex monitorMutex;
EventHandler currentHandler;
std::array<Tally, Event::kKinds> tallies;

} // namespace

void setEventHandler(EventHandler handler) {
  const std::scoped_lock lock(monitorMutex);
  currentHandler = std::move(handler);
}

void report(const Event& event) {
  std::unique_lock lock(monitorMutex);
  Tally& tally = tallies[static_cast<int>(event.kind)];
  ++tally.count;
  tally.seconds += event.seconds;
  const EventHandler handler = currentHandler;
  lock.unlock(); // the handler may call attnc
  if (handler) handler(event);
}

Tally tallyOf(Event::Kind kind) {
  const std::scoped_lock lock(monitorMutex);
  return tallies[static_cast<int>(kind)];
}

} // namespace attnc
