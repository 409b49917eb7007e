// Loads kernels, and runs a launch: which warp goes next, and what is said when none can.
#include "tests/simulator/Machine.h"
#include "tests/simulator/Simulator.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <boost/context/fiber.hpp>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <mutex>
#include <numeric>
#include <random>

namespace sim {

struct Module {
  void* library;
  u64 begin, end; ///< of its code and its variables
  std::list<Kernel> kernels;
};

struct Kernel {
  const Module* module;
  std::string name;
  void (*entry)(void* const* parameters);
};

namespace {

namespace context = boost::context;

constexpr u32 kBlocksAtOnce = 3, kMostThreads = 1024, kMostSteps = 64;
constexpr u64 kStackBytes = (192 << 10) + 192; // not a power of two, for the caches' sake

struct Fault {
  std::string report;
};

/// A slice of the launch's stacks, for Boost.
struct Stack {
  char* top;

  [[nodiscard]] context::stack_context allocate() const {
    context::stack_context stack;
    stack.sp = top, stack.size = kStackBytes;
    return stack;
  }
  void deallocate(context::stack_context&) const {}
};

/// It is never unwound, since a kernel's destructors wait at barriers.
union Fiber {
  Fiber() : context() {}
  ~Fiber() {}
  context::fiber context;
};

std::string placeOf(const Thread& thread) {
  return thread.statement != nullptr ? fmt::format("\n      at {}", thread.statement) : "";
}

std::string roleOf(const Thread& thread) {
  return thread.role != nullptr ? fmt::format(" ({})", thread.role) : "";
}

class Launch {
public:
  Launch(const Kernel& kernel, Grid grid, void* const* parameters)
      : kernel(kernel), grid(grid), parameters_(parameters), order_(grid.blocks),
        fibers_(kBlocksAtOnce * grid.threads) {
    const char* seed = std::getenv("SIMULATOR_SEED");
    random_.seed(seed != nullptr ? std::stoul(seed) : 0);
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::shuffle(order_, random_);
  }

  void run() {
    if (grid.threads % kLanes != 0) throw Fault{"a block with part of a warp isn't modelled"};
    for (std::vector<Warp*> warps; !(warps = liveWarps()).empty();) {
      std::ranges::shuffle(warps, random_);
      bool hasRun = false;
      for (Warp* warp : warps)
        for (u32 steps = 1 + random_() % kMostSteps; steps > 0 && canRun(*warp); --steps)
          step(*warp), hasRun = true;
      if (!hasRun && std::ranges::none_of(warps, [&](Warp* warp) { return hasten(*warp); }))
        throw Fault{deadlock()};
    }
  }

  /// From a fiber.
  void suspend() { scheduler_.context = std::move(scheduler_.context).resume(); }

  [[noreturn]] void fail(const std::string& reason) {
    fault_ = fmt::format("{}\n  in block {}, thread {}{}{}", reason, running->warp->block->index,
                         running->index, roleOf(*running), placeOf(*running));
    if (isInFiber_) suspend();
    throw Fault{fault_};
  }

  static char* stacks() {
    static void* const all = mmap(nullptr, kAllStacks, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return static_cast<char*>(all);
  }
  static constexpr u64 kAllStacks = kStackBytes * kBlocksAtOnce * kMostThreads;

  const Kernel& kernel;
  const Grid grid;
  Thread* running = nullptr;

private:
  /// Starts further CTAs where others have ended.
  std::vector<Warp*> liveWarps() {
    std::vector<Warp*> warps;
    for (u32 slot = 0; slot < kBlocksAtOnce; ++slot) {
      std::unique_ptr<Block>& block = blocks_[slot];
      if (block && std::ranges::all_of(block->warps, &Warp::hasExited))
        finish(*std::exchange(block, {}));
      if (!block && !order_.empty()) start(slot);
      if (!block) continue;
      for (Warp& warp : block->warps)
        if (!warp.hasExited()) warps.push_back(&warp);
    }
    return warps;
  }

  void start(u32 slot) {
    Block& block = *(blocks_[slot] = std::make_unique<Block>(order_.back(), grid.sharedBytes));
    order_.pop_back();
    for (u32 index = 0; index < grid.threads; ++index) {
      if (index % kLanes == 0) block.warps.push_back({.block = &block, .index = index / kLanes});
      Thread& thread = block.warps.back().lanes[index % kLanes];
      thread.warp = &block.warps.back(), thread.index = index;
      thread.fiber = slot * grid.threads + index;
      const Stack stack{stacks() + (thread.fiber + 1) * kStackBytes};
      fibers_[thread.fiber].context =
          context::fiber(std::allocator_arg, stack, [&](context::fiber&& scheduler) {
            scheduler_.context = std::move(scheduler);
            kernel.entry(parameters_);
            thread.hasExited = true;
            return std::move(scheduler_.context);
          });
    }
  }

  /// Its shared memory goes to the next CTA.
  void finish(Block& block) {
    for (Warp& warp : block.warps)
      for (Thread& lane : warp.lanes) {
        running = &lane;
        if (lane.boxes.hasWork() || warp.matmuls.hasWork())
          fail("a block exits before a store or a matmul is awaited");
      }
    for (const auto& [address, barrier] : block.mbarriers)
      if (!barrier.arrivals.empty()) fail("a block exits before a copy is awaited");
  }

  static bool canRun(Warp& warp) {
    if (warp.wait && warp.wait->isOver()) warp.wait.reset();
    return !warp.wait && !warp.hasExited();
  }

  bool hasten(Warp& warp) {
    running = warp.lanes.data();
    return warp.wait->hasten();
  }

  /// Runs each lane up to the warp's next joint instruction, and then that.
  void step(Warp& warp) {
    const u32 flipped = random_() % kLanes;
    for (u32 lane = 0; lane < kLanes; ++lane) {
      running = &warp.lanes[lane ^ flipped];
      running->action = nullptr;
      context::fiber& fiber = fibers_[running->fiber].context;
      isInFiber_ = true;
      fiber = std::move(fiber).resume();
      isInFiber_ = false;
      if (!fault_.empty()) throw Fault{fault_};
    }
    const Action action = warp.lanes[0].action;
    for (Thread& lane : warp.lanes) {
      running = &lane;
      if (lane.action != action) fail("the lanes of a warp part ways at an instruction for all");
    }
    running = warp.lanes.data();
    if (action != nullptr) action(warp);
  }

  std::string deadlock() {
    std::string report = "deadlock";
    for (const std::unique_ptr<Block>& block : blocks_) {
      if (!block) continue;
      const auto stateOf = [](const Warp& warp) {
        return roleOf(warp.lanes[0]) +
               (warp.hasExited()
                    ? ": exited"
                    : ": waiting for " + warp.wait->describe() + placeOf(warp.lanes[0]));
      };
      for (size_t first = 0, end = 0; first < block->warps.size(); first = end) {
        const std::string state = stateOf(block->warps[first]);
        while (end < block->warps.size() && stateOf(block->warps[end]) == state) ++end;
        report +=
            fmt::format("\n  block {}, warps {} to {}{}", block->index, first, end - 1, state);
      }
    }
    return report;
  }

  void* const* parameters_;
  std::minstd_rand random_;
  std::vector<u32> order_; ///< of the CTAs that haven't started
  std::array<std::unique_ptr<Block>, kBlocksAtOnce> blocks_;
  std::vector<Fiber> fibers_;
  Fiber scheduler_;
  bool isInFiber_ = false;
  std::string fault_;
};

std::mutex mutex;
Launch* current = nullptr;

} // namespace

bool Warp::hasExited() const { return lanes[0].hasExited; }

Thread& thread() { return *current->running; }
Index threadIndex() { return {thread().index}; }
Index blockIndex() { return {block().index}; }
Index blockSize() { return {current->grid.threads}; }
Index gridSize() { return {current->grid.blocks}; }
void enterRole(const char* name) { thread().role = name; }
void reach(const char* statement) { thread().statement = statement; }
void fail(const std::string& reason) { current->fail(reason); }
void trap() { fail("the kernel traps"); }

void together(Action action, void* operands) {
  thread().action = action, thread().operands = operands;
  current->suspend();
}

bool isLocal(u64 address) {
  const auto isIn = [&](const void* begin, u64 bytes) {
    return address - reinterpret_cast<u64>(begin) < bytes;
  };
  const Module& module = *current->kernel.module;
  return isIn(Launch::stacks(), Launch::kAllStacks) ||
         (address >= module.begin && address < module.end) ||
         std::ranges::any_of(block().variables, [&](const auto& variable) {
           return isIn(variable.second.data(), 8 * variable.second.size());
         });
}

Module* load(const void* image) {
  const auto* bytes = static_cast<const char*>(image);
  if (std::strncmp(bytes, kImageMark.data(), kImageMark.size()) != 0) return nullptr;
  long size = 0;
  std::memcpy(&size, bytes + kImageMark.size(), sizeof size);
  const int file = memfd_create("kernels", MFD_CLOEXEC); // it stays open, so its path stays its own
  if (write(file, bytes + kImageMark.size() + sizeof size, size) != size) std::abort();
  void* library = dlopen(fmt::format("/proc/self/fd/{}", file).c_str(), RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  const auto* extent = static_cast<const u64*>(dlsym(library, "simulatedExtent"));
  return new Module{library, extent[0], extent[1]};
}

const Kernel* findKernel(Module& module, const char* name) {
  void* entry = dlsym(module.library, fmt::format("simulated_{}", name).c_str());
  if (entry == nullptr) return nullptr;
  return &module.kernels.emplace_back(
      Kernel{&module, name, reinterpret_cast<decltype(Kernel::entry)>(entry)});
}

std::string launch(const Kernel& kernel, Grid grid, void* const* parameters) {
  const std::scoped_lock lock(mutex);
  Launch own(kernel, grid, parameters);
  current = &own;
  try {
    own.run();
  } catch (const Fault& fault) {
    return fmt::format("{}: {}", kernel.name, fault.report);
  }
  return {};
}

} // namespace sim
