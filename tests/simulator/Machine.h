// The simulated GPU. Each thread is a fiber, which runs until its warp must act as one.
// Asynchronous work advances only when no warp can, and then only as far as one of them needs.
#pragma once

#include "tests/simulator/Instructions.h"
#include "tests/simulator/SharedMemory.h"

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace sim {

inline constexpr u32 kLanes = 32;

/// Asynchronous work that hasn't taken effect yet.
using Deferred = std::function<void()>;

/// Work that is committed in groups, and waited for by their count.
class Groups {
public:
  void add(Deferred work) { open_.push_back(std::move(work)); }
  void commit() { committed_.push_back(std::exchange(open_, {})); }
  [[nodiscard]] size_t committed() const { return committed_.size(); }
  [[nodiscard]] bool hasWork() const;
  void finishOldest();
  /// What has been added so far, for the caller to finish.
  std::vector<Deferred> takeAll();

private:
  std::vector<Deferred> open_;
  std::deque<std::vector<Deferred>> committed_;
};

struct Warp;
using Action = void (*)(Warp&);

struct Thread {
  Warp* warp = nullptr;
  u32 index = 0, fiber = 0;
  bool hasExited = false;
  const char *role = nullptr, *statement = nullptr;
  Action action = nullptr; ///< that it has stopped at
  void* operands = nullptr;
  Groups copies, boxes;
};

struct Wait {
  std::function<std::string()> describe;
  std::function<bool()> isOver;
  /// Finishes some asynchronous work that it depends on, if there is any.
  std::function<bool()> hasten = [] { return false; };
};

/// A warp's rows of what `wgmma` has computed, by lane. The registers hold tokens meanwhile.
struct Product {
  std::vector<u32> words;
  u32 inFlight = 0; ///< instructions
};

struct Block;
struct Warp {
  Block* block = nullptr;
  u32 index = 0;
  std::array<Thread, kLanes> lanes;
  std::optional<Wait> wait;
  Groups matmuls;
  std::array<Product, 64> products;
  u32 productCount = 0;
  bool isFenced = false;
  std::pair<const int*, int> watched; ///< a word, and what it held

  [[nodiscard]] bool hasExited() const;
  /// A lane's, in an Action.
  template <typename Operands> Operands& operands(u32 lane) {
    return *static_cast<Operands*>(lanes[lane].operands);
  }
};

struct NamedBarrier {
  u32 arrived = 0, votes = 0, lastVotes = 0;
  u64 generation = 0;
};

struct Mbarrier {
  u32 count = 0, phase = 0;
  long pending = 0, bytes = 0;
  std::deque<Deferred> arrivals; ///< of asynchronous copies

  /// After a change in `pending` or `bytes`.
  void settle();
};

struct Block {
  Block(u32 index, u32 sharedBytes) : index(index), shared(sharedBytes) {}

  u32 index;
  SharedMemory shared;
  std::map<std::string, std::vector<u64>> variables;
  std::deque<Warp> warps;
  std::array<NamedBarrier, 16> barriers;
  std::map<u32, Mbarrier> mbarriers;

  Mbarrier& mbarrier(u32 address);
};

/// The one that is running; in an Action, the warp's first.
Thread& thread();
inline Block& block() { return *thread().warp->block; }

/// Stops until all of the warp's lanes are here and `action` has run, and until any wait that it
/// leaves is over.
void together(Action action, void* operands);
/// Until each lane has at most `leaving` of these groups left.
void waitForGroups(Groups Thread::* groups, u32 leaving, const char* what);

/// Ends the launch.
[[noreturn]] void fail(const std::string& reason);

/// Whether it is a variable of the kernel's own, as opposed to global memory.
bool isLocal(u64 address);
/// Checks its bounds and its alignment, which is its size unless given.
char* global(u64 address, u64 bytes, u64 alignment = 0);

} // namespace sim
