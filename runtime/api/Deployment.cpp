#include "runtime/Monitor.h"
#include "runtime/Supply.h"
#include "runtime/api/Boundary.h"

using namespace attnc;

static_assert(ATTNC_EVENT_BUNDLE_LOAD + 1 == Event::kKinds);

attnc_status attnc_load_bundle(const char* path) {
  return api::guarded([&] { loadBundle(&api::required(path, "path")); });
}

void attnc_set_never_compile(int enabled) { setNeverCompile(enabled != 0); }

void attnc_set_event_callback(attnc_event_callback callback, void* user_data) {
  if (callback == nullptr) return setEventHandler(nullptr);
  setEventHandler([=](const Event& event) {
    const attnc_event given{sizeof given, static_cast<std::int32_t>(event.kind), event.name.c_str(),
                            event.seconds};
    callback(&given, user_data);
  });
}

attnc_status attnc_read_counter(int32_t kind, attnc_counter* counter) {
  return api::guarded([&] {
    api::readVersioned(counter, ATTNC_END_OF(attnc_counter, seconds), "counter");
    if (kind < 0 || kind >= Event::kKinds)
      refuse("kind is {}; use one of the ATTNC_EVENT_* values", kind);
    const Tally tally = tallyOf(static_cast<Event::Kind>(kind));
    counter->count = tally.count;
    counter->seconds = tally.seconds;
  });
}
