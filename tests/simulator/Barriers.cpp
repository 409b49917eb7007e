// Named barriers, mbarriers in shared memory, and words that a warp polls.
#include "tests/simulator/Machine.h"

#include <fmt/format.h>

#include <algorithm>

namespace sim {
namespace {

struct Arrival {
  u32 name, threads, votes;
  bool waits;
};

/// A warp that has exited is waited for no longer.
u32 threadsFor(const Block& block, u32 given) {
  return given != 0 ? given : kLanes * std::ranges::count(block.warps, false, &Warp::hasExited);
}

void passIfFull(NamedBarrier& barrier, u32 threads) {
  if (barrier.arrived >= threads)
    barrier = {.lastVotes = barrier.votes, .generation = barrier.generation + 1};
}

void arrive(Warp& warp) {
  const Arrival first = warp.operands<Arrival>(0);
  NamedBarrier& barrier = warp.block->barriers.at(first.name);
  const u64 generation = barrier.generation;
  barrier.arrived += kLanes;
  for (u32 lane = 0; lane < kLanes; ++lane) barrier.votes += warp.operands<Arrival>(lane).votes;
  passIfFull(barrier, threadsFor(*warp.block, first.threads));
  if (!first.waits) return;
  warp.wait = {[&, first] {
                 return fmt::format("barrier {}, which has {} of {} threads", first.name,
                                    barrier.arrived, threadsFor(*warp.block, first.threads));
               },
               [&, first, generation] {
                 if (barrier.generation == generation)
                   passIfFull(barrier, threadsFor(*warp.block, first.threads));
                 return barrier.generation != generation;
               }};
}

} // namespace

u32 barrierSync(u32 name, u32 threads, bool vote) {
  Arrival own{name, threads, vote ? 1U : 0, true};
  together(arrive, &own);
  return block().barriers.at(name).lastVotes;
}

void barrierArrive(u32 name, u32 threads) {
  Arrival own{name, threads, 0, false};
  together(arrive, &own);
}

void Mbarrier::settle() {
  if (pending < 0) fail("an mbarrier gets more arrivals in one phase than it counts");
  if (pending == 0 && bytes == 0) pending = count, phase ^= 1;
}

Mbarrier& Block::mbarrier(u32 address) {
  const auto found = mbarriers.find(address);
  if (found == mbarriers.end())
    fail(fmt::format("no mbarrier was set up at byte {}", address - kSharedBase));
  return found->second;
}

void mbarrierInit(u32 address, u32 count) {
  block().shared.write(address, 8);
  block().mbarriers[address] = {.count = count, .pending = count};
}

void mbarrierArrive(u32 address, u32 expectedBytes) {
  Mbarrier& barrier = block().mbarrier(address);
  barrier.bytes += expectedBytes;
  --barrier.pending;
  barrier.settle();
}

void mbarrierWait(u32 address, u32 parity) {
  std::pair own(address, parity);
  together(
      [](Warp& warp) {
        const auto [address, parity] = warp.operands<std::pair<u32, u32>>(0);
        Mbarrier& barrier = warp.block->mbarrier(address);
        warp.wait = {[&, address] {
                       return fmt::format(
                           "the mbarrier at byte {}, which lacks {} of {} arrivals and {} bytes",
                           address - kSharedBase, barrier.pending, barrier.count, barrier.bytes);
                     },
                     [&, parity] { return barrier.phase != parity; },
                     [&] {
                       if (barrier.arrivals.empty()) return false;
                       barrier.arrivals.front()();
                       barrier.arrivals.pop_front();
                       return true;
                     }};
      },
      &own);
}

int loadWatched(u64 address) {
  const auto* word = reinterpret_cast<const int*>(global(address, 4));
  if (thread().index % kLanes == 0) thread().warp->watched = {word, *word};
  return *word;
}

void sleepUntilChanged() {
  together(
      [](Warp& warp) {
        const auto [word, seen] = warp.watched;
        warp.wait = {[seen] { return fmt::format("a count to pass {}", seen); },
                     [word, seen] { return *word != seen; }};
      },
      nullptr);
}

} // namespace sim
