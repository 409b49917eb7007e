#include "tests/simulator/Machine.h"

#include <algorithm>

namespace sim {

bool Groups::hasWork() const {
  return !open_.empty() || !std::ranges::all_of(committed_, &std::vector<Deferred>::empty);
}

void Groups::finishOldest() {
  for (const Deferred& work : committed_.front()) work();
  committed_.pop_front();
}

std::vector<Deferred> Groups::takeAll() {
  std::vector<Deferred> all = std::exchange(open_, {});
  for (std::vector<Deferred>& group : committed_)
    std::ranges::move(std::exchange(group, {}), std::back_inserter(all));
  return all;
}

void waitForGroups(Groups Thread::* groups, u32 leaving, const char* what) {
  struct Operands {
    Groups Thread::* groups;
    u32 leaving;
    const char* what;
  } own{groups, leaving, what};
  together(
      [](Warp& warp) {
        const Operands first = warp.operands<Operands>(0);
        const auto isDone = [first](const Thread& lane) {
          return (lane.*first.groups).committed() <= first.leaving;
        };
        warp.wait = {[first] { return std::string("its ") + first.what; },
                     [&, isDone] { return std::ranges::all_of(warp.lanes, isDone); },
                     [&, first, isDone] {
                       for (Thread& lane : warp.lanes)
                         if (!isDone(lane)) (lane.*first.groups).finishOldest();
                       return true;
                     }};
      },
      &own);
}

} // namespace sim
