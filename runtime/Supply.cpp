#include "runtime/Supply.h"

#include "compiler/Refuse.h"
#include "runtime/Environment.h"
#include "runtime/Monitor.h"
#include "runtime/bundle/Bundle.h"
#include "runtime/bundle/RequestJson.h"
#include "runtime/cuda/Device.h"
#include "runtime/tune/Tuned.h"

#include <fmt/ranges.h>
#include <llvm/ADT/StringExtras.h>

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <mutex>
#include <set>

namespace attnc {
namespace {

using Bundles = std::vector<std::shared_ptr<const Bundle>>;

struct State {
  std::mutex mutex;
  Bundles bundles; ///< the latest first
  std::optional<bool> neverCompiles;
  std::set<std::string> recorded;
};

/// Never destroyed, since a thread may still be compiling when the process exits.
State& state() {
  static auto* state = new State;
  return *state;
}

Bundles loaded() {
  const std::scoped_lock lock(state().mutex);
  return state().bundles;
}

Bundles loadedWithEnvironment() {
  for (const llvm::StringRef path : llvm::split(environment("ATTNC_BUNDLE"), ':')) {
    if (path.empty() || std::ranges::count(loaded(), path.str(), &Bundle::name) != 0) continue;
    try {
      loadBundle(path.str());
    } catch (const Error& error) {
      throw Error(error.kind(), fmt::format("ATTNC_BUNDLE: {}", error.what()));
    }
  }
  return loaded();
}

bool neverCompiles() {
  const std::scoped_lock lock(state().mutex);
  return state().neverCompiles ? *state().neverCompiles : isSwitchedOn("ATTNC_NEVER_COMPILE");
}

std::string contentsOf(const Bundles& bundles) {
  std::vector<std::string> parts;
  for (const auto& bundle : bundles) {
    std::set<std::string> gpus;
    for (const Bundle::Kernel& kernel : bundle->kernels())
      gpus.insert(fmt::format("{} (sm_{})", kernel.gpu, kernel.capability));
    parts.push_back(fmt::format("{} is for {}", bundle->name(), fmt::join(gpus, ", ")));
  }
  return parts.empty() ? "no bundle is loaded"
                       : fmt::format("the bundle {}", fmt::join(parts, ", and "));
}

/// Compiling in their place would hide a wrong deployment. One of a machine's GPUs is enough.
void refuseBundlesForOtherGpus(const Bundles& bundles, const Target& target) {
  if (bundles.empty()) return;
  for (int device = 0; device < deviceCount(); ++device)
    for (const auto& bundle : bundles)
      if (std::ranges::count(bundle->kernels(), deviceInfo(device).capability,
                             &Bundle::Kernel::capability) != 0)
        return;
  refuse("{0}, but this machine's GPU is {1} (sm_{2}); make one with `attnc bundle --gpu {1}`, "
         "where --from takes the old bundle",
         contentsOf(bundles), target.gpu->name, target.capability);
}

std::optional<Compiled> fromBundles(const Bundles& bundles, const KernelRequest& request,
                                    const CompileRequest& wanted, bool isGpuNamed) {
  if (bundles.empty()) return std::nullopt;
  const std::string key = keyOf(request);
  const auto rankOf = [&](const Bundle::Kernel& kernel) {
    return std::tuple(kernel.gpu != wanted.target.gpu->name, hintDistance(kernel.request, request));
  };
  const Bundle* holder = nullptr;
  const Bundle::Kernel* best = nullptr;
  for (const auto& bundle : bundles)
    for (const Bundle::Kernel& kernel : bundle->kernels()) {
      if (kernel.key != key || kernel.capability != wanted.target.capability ||
          (isGpuNamed && kernel.gpu != wanted.target.gpu->name) ||
          (wanted.lineInfo && !kernel.hasLineInfo))
        continue;
      if (best != nullptr && rankOf(*best) <= rankOf(kernel)) continue;
      holder = bundle.get();
      best = &kernel;
    }
  if (best == nullptr) return std::nullopt;

  EmittedCode code{.plan = holder->planOf(*best)};
  setDefaults(code.plan.signature, request);
  Binary binary{.cubin = std::string(best->cubin), .version = best->nvrtcVersion};
  return Compiled{wanted.target, std::make_shared<const EmittedCode>(std::move(code)),
                  std::make_shared<const Binary>(std::move(binary)), Event::Kind::BundleHit};
}

[[noreturn]] void refuseMiss(const Bundles& bundles, const KernelRequest& request,
                             const CompileRequest& wanted, std::string_view why) {
  constexpr std::size_t kLongestLine = 1000;
  const std::string line = lineOf(request);
  throw Error(
      Error::Kind::Unavailable,
      fmt::format(
          "no bundle or cache holds the kernel '{0}' for {1} (sm_{2}); {3}; and {4}. To add "
          "it, run the application with ATTNC_RECORD=kernels.jsonl, then `attnc bundle "
          "--from kernels.jsonl --gpu {1}{5} -o FILE`{6}",
          describe(request), wanted.target.gpu->name, wanted.target.capability, contentsOf(bundles),
          why, wanted.lineInfo ? " --line-info" : "",
          line.size() <= kLongestLine ? ". Its line in that list is\n" + line : ""));
}

Compiled find(const KernelRequest& request, const CompileRequest& wanted, bool isGpuNamed,
              const Bundles& bundles) {
  const bool mayCompile = !neverCompiles();
  if (auto bundled = fromBundles(bundles, request, wanted, isGpuNamed)) return *bundled;
  refuseBundlesForOtherGpus(bundles, wanted.target);
  if (!mayCompile) {
    if (auto cached = findTuned(request, wanted)) return *cached;
    refuseMiss(bundles, request, wanted, "compiling is turned off");
  }
  try {
    CompileRequest tuned = wanted;
    return compileTuned(request, tuned);
  } catch (const Error& error) {
    if (bundles.empty() || error.kind() != Error::Kind::Unavailable) throw;
    refuseMiss(bundles, request, wanted, error.what());
  }
}

} // namespace

void loadBundle(const std::string& path) {
  const Stopwatch stopwatch;
  std::shared_ptr<const Bundle> bundle = Bundle::read(path);
  {
    const std::scoped_lock lock(state().mutex);
    std::erase_if(state().bundles, [&](const auto& other) { return other->name() == path; });
    state().bundles.insert(state().bundles.begin(), std::move(bundle));
  }
  report({Event::Kind::BundleLoad, path, stopwatch.seconds()});
}

void setNeverCompile(bool enabled) {
  const std::scoped_lock lock(state().mutex);
  state().neverCompiles = enabled;
}

Compiled supply(const KernelRequest& request, CompileRequest compilation, bool isGpuNamed) {
  Stopwatch stopwatch;
  Compiled compiled;
  try {
    compilation.lineInfo = compilation.lineInfo || isSwitchedOn("ATTNC_LINE_INFO");
    const Bundles bundles = loadedWithEnvironment();
    stopwatch = {}; // loading is an event of its own
    compiled = find(request, compilation, isGpuNamed, bundles);
  } catch (const Error& error) {
    report({Event::Kind::Failure, describe(request), stopwatch.seconds()});
    if (error.kind() == Error::Kind::Unavailable) record(request); // another machine can compile it
    throw;
  }
  report({compiled.origin, describe(request), stopwatch.seconds()});
  record(request);
  return compiled;
}

void record(const KernelRequest& request) {
  const std::string path(environment("ATTNC_RECORD"));
  if (path.empty()) return;
  const std::string line = lineOf(request) + '\n';
  const std::scoped_lock lock(state().mutex);
  if (state().recorded.contains(path + line)) return;
  // One appending write, so that the lines of several processes don't mix.
  const int file = ::open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  const ssize_t written = file < 0 ? -1 : ::write(file, line.data(), line.size());
  const int failure = written < 0 ? errno : ENOSPC;
  if (file >= 0) ::close(file);
  if (written != std::ssize(line))
    refuse("ATTNC_RECORD: can't write {}: {}; name a file in a writable folder, or unset it", path,
           std::strerror(failure));
  state().recorded.insert(path + line);
}

} // namespace attnc
